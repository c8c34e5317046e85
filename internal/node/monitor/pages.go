package monitor

import (
	"context"
	"log/slog"
	"net"
	"net/http"
	"runtime"
	"runtime/debug"
	"runtime/pprof"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/node/port"
)

const (
	// MaxHeaderBytes bounds the headers of a call, in HTTP and in gRPC.
	MaxHeaderBytes    = 16 << 10
	maxScrapes        = 8
	maxProfileSeconds = 5 * 60
	// The mutex profile records one in mutexSampling of the waits for a lock. A lock that is free costs nothing more.
	mutexSampling = 10
)

// originKey is the context key of a request's [port.Origin].
type originKey struct{}

// NewServer returns the HTTP server of a node's metrics, and of its profiles if those are on. It takes the same credentials as
// gRPC, and must be given a [port.Queue] to serve. timeout is how long it waits for a silent caller.
func NewServer(metrics *Metrics, keyring *auth.Keyring, timeout time.Duration, profiles bool) *http.Server {
	counters, pages := metrics.Counters, http.NewServeMux()
	page := func(pattern string, authorize func(*auth.Grant) error, handle http.HandlerFunc) {
		pages.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			from := r.Context().Value(originKey{}).(*port.Origin)
			done := from.Conn.BeginCall()
			defer done()
			grant, err := from.Authenticate(keyring, r.Header.Get("Authorization"))
			if err != nil {
				w.Header().Set("WWW-Authenticate", "Bearer")
				http.Error(w, counters.Refuse(RefusedAccess, r.RemoteAddr, err).Error(), http.StatusUnauthorized)
			} else if err := authorize(grant); err != nil {
				http.Error(w, counters.Refuse(RefusedAccess, r.RemoteAddr, err).Error(), http.StatusForbidden)
			} else {
				handle(w, r)
			}
		})
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	registry.MustRegister(counters.Waits, metrics)
	scrape := promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: maxScrapes})
	page("GET /metrics", func(*auth.Grant) error { return nil }, scrape.ServeHTTP)
	page("GET /debug/pprof/{name}", func(g *auth.Grant) error { return g.HasEverywhere(auth.Admin) }, profiler(profiles, timeout))
	return &http.Server{
		Handler: pages, ReadHeaderTimeout: timeout, IdleTimeout: timeout, WriteTimeout: timeout, MaxHeaderBytes: MaxHeaderBytes,
		ErrorLog: slog.NewLogLogger(counters.logger.Handler(), slog.LevelDebug),
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			return context.WithValue(ctx, originKey{}, conn.RemoteAddr())
		},
	}
}

// profiler returns the handler of profiles. It does without net/http/pprof, because importing that would add pages to the
// default server of any program that embeds a node.
func profiler(on bool, timeout time.Duration) http.HandlerFunc {
	// The rate belongs to the process, so a program that embeds a node keeps the rate that it has chosen.
	if on && runtime.SetMutexProfileFraction(-1) == 0 {
		runtime.SetMutexProfileFraction(mutexSampling)
	}
	return func(w http.ResponseWriter, r *http.Request) {
		switch name := r.PathValue("name"); {
		case !on:
			http.Error(w, "profiles are off; see --pprof", http.StatusNotFound)
		case name == "profile":
			length := 30 * time.Second
			if seconds, err := strconv.Atoi(r.FormValue("seconds")); err == nil && seconds > 0 {
				length = time.Duration(min(seconds, maxProfileSeconds)) * time.Second
			}
			_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(length + timeout))
			if err := pprof.StartCPUProfile(w); err != nil {
				http.Error(w, err.Error(), http.StatusConflict)
				return
			}
			defer pprof.StopCPUProfile()
			_ = retry.Sleep(r.Context(), length) // A caller that leaves ends the profile early.
		case pprof.Lookup(name) != nil:
			if collect, _ := strconv.ParseBool(r.FormValue("gc")); collect {
				// It takes two collections to empty the pools of buffers. FreeOSMemory makes the second.
				runtime.GC()
				debug.FreeOSMemory()
			}
			detail, _ := strconv.Atoi(r.FormValue("debug"))
			_ = pprof.Lookup(name).WriteTo(w, detail) // It fails only if the caller has left.
		default:
			http.Error(w, "there is no such profile; try profile, heap, allocs, goroutine or mutex", http.StatusNotFound)
		}
	}
}
