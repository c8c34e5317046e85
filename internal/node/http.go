package node

import (
	"context"
	"log/slog"
	"net"
	"net/http"
	"runtime/pprof"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/remotedram/remotedram/internal/auth"
)

type originKey struct{}

const (
	maxScrapes = 8
	maxProfile = 5 * time.Minute
)

// newHTTP returns the server of metrics and profiles, which takes the same credentials as gRPC.
func (n *Node) newHTTP() *http.Server {
	pages := http.NewServeMux()
	page := func(pattern string, permit func(*auth.Grant) error, handler http.Handler) {
		pages.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			from := r.Context().Value(originKey{}).(*origin)
			done := from.seat.use()
			defer done()
			grant, err := n.authenticate(from, r.Header.Get("Authorization"))
			if err != nil {
				w.Header().Set("WWW-Authenticate", "Bearer")
				http.Error(w, n.refuse(refusedAccess, r.RemoteAddr, err).Error(), http.StatusUnauthorized)
			} else if err := permit(grant); err != nil {
				http.Error(w, n.refuse(refusedAccess, r.RemoteAddr, err).Error(), http.StatusForbidden)
			} else {
				handler.ServeHTTP(w, r)
			}
		})
	}
	page("GET /metrics", func(*auth.Grant) error { return nil },
		promhttp.HandlerFor(n.newRegistry(), promhttp.HandlerOpts{MaxRequestsInFlight: maxScrapes}))
	page("GET /debug/pprof/{name}", func(g *auth.Grant) error { return g.HasEverywhere(auth.Admin) }, http.HandlerFunc(n.profile))
	timeout := n.config.SessionTimeout
	return &http.Server{
		Handler: pages, ReadHeaderTimeout: timeout, IdleTimeout: timeout, WriteTimeout: timeout, MaxHeaderBytes: maxHeaders,
		ErrorLog: slog.NewLogLogger(n.config.Logger.Handler(), slog.LevelDebug),
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			return context.WithValue(ctx, originKey{}, conn.RemoteAddr())
		},
	}
}

// profile does without net/http/pprof, whose import would add pages to an embedding program's own server.
func (n *Node) profile(w http.ResponseWriter, r *http.Request) {
	switch name := r.PathValue("name"); {
	case !n.config.Pprof:
		http.Error(w, "profiles are off; see --pprof", http.StatusNotFound)
	case name == "profile":
		length := 30 * time.Second
		if seconds, err := strconv.Atoi(r.FormValue("seconds")); err == nil && seconds > 0 {
			length = time.Duration(min(seconds, int(maxProfile/time.Second))) * time.Second
		}
		_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(length + n.config.SessionTimeout))
		if err := pprof.StartCPUProfile(w); err != nil {
			http.Error(w, err.Error(), http.StatusConflict)
			return
		}
		defer pprof.StopCPUProfile()
		select {
		case <-time.After(length):
		case <-r.Context().Done():
		}
	case pprof.Lookup(name) != nil:
		debug, _ := strconv.Atoi(r.FormValue("debug"))
		_ = pprof.Lookup(name).WriteTo(w, debug) // only a caller that has gone makes it fail
	default:
		http.Error(w, "there is no such profile; try profile, heap, allocs or goroutine", http.StatusNotFound)
	}
}
