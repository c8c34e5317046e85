package compare

import (
	"net/http"
	"testing"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/cli/load"
	"github.com/remotedram/remotedram/internal/testutil"
)

func (s site) credentials() client.Credentials {
	if s.secrets == nil {
		return client.Credentials{}
	}
	credentials := s.secrets.Admin()
	credentials.RequireEncryption = true
	return credentials
}

// nodeFlags returns the flags of a node that is measured.
func nodeFlags(flags ...string) []string {
	if *profiles != "" {
		return append(flags, "--pprof")
	}
	return flags
}

// serve starts a node at the site, which offers every path. Later flags override earlier ones.
func (s site) serve(b *testing.B, flags ...string) server {
	all := nodeFlags("--memory=1GiB", "--listen="+s.ip()+":0")
	if s.secrets != nil {
		all = append(all, "--secrets", s.secrets.Dir)
	} else if s.line != nil {
		all = append(all, "--insecure")
	}
	return s.serverOf(b, testutil.Ready(s.spawn(b, testutil.Shm.ServeCommand(b, append(all, flags...)...))))
}

// serve starts a node on loopback.
func serve(b *testing.B, flags ...string) server { return site{}.serve(b, flags...) }

func (s site) serverOf(b *testing.B, nodes ...testutil.Node) server {
	all := server{address: nodes[0].Addr}
	for _, node := range nodes {
		all.pids = append(all.pids, node.PID())
		all.pages = append(all.pages, func(path string) string {
			code, body := testutil.Page(b, nil, s.credentials(), node.Addr, path)
			if code != http.StatusOK {
				b.Errorf("%s: status %d: %s", path, code, body)
			}
			return body
		})
	}
	return all
}

func nodeStore(at site, entrants ...entrant) store {
	return store{func(b *testing.B) server { return at.serve(b) }, entrants}
}

// ours is remotedram's client on one path, after which it is named.
func ours(at site, path testutil.Path) entrant {
	return entrant{name: path.Transport, connect: func(b *testing.B, s server) func() load.Store {
		c, err := client.Dial(b.Context(), s.address,
			client.WithTransport(path.Transport), client.WithDevices(path.Devices), client.WithCredentials(at.credentials()))
		must(b, err)
		b.Cleanup(func() { must(b, c.Close()) })
		if c.Path().Name != path.Transport {
			b.Fatalf("the client's path is %v, want %s", c.Path(), path.Transport)
		}
		return func() load.Store { return load.Of(c) }
	}}
}

// fill stores a set in a node on loopback.
func fill(b *testing.B, node server, set *load.Set, size int) {
	must(b, set.Fill(b.Context(), ours(site{}, testutil.Shm).bulkCaller(b, node, size)))
}

// verify compares every byte of a set in a node on loopback.
func verify(b *testing.B, node server, set *load.Set, size int) {
	must(b, set.Verify(b.Context(), ours(site{}, testutil.Shm).bulkCaller(b, node, size)))
}
