package client

import (
	"context"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/internal/transport/ucx"
)

// Option changes how [Dial] connects.
type Option func(*options)

type options struct {
	transport   string
	ucx         ucx.Preference
	credentials Credentials
	observer    observer
	stripeAbove int64
	idleTimeout time.Duration
	noFallback  bool
}

// WithTransport chooses the path to every node: "shm", "ucx", "tcp" or "grpc". The default, "auto",
// takes the first of those that works, but "ucx" only if it is one-sided. UCX runs over TCP only if "ucx" is named.
func WithTransport(name string) Option {
	return func(o *options) { o.transport = name }
}

// WithoutFallback makes the client fail, and not fall back to the stable gRPC calls, while it shares no version of the protocol
// with its cluster. Naming a transport other than "grpc", or an RDMA device, has the same effect.
func WithoutFallback() Option {
	return func(o *options) { o.noFallback = true }
}

// allowsFallback reports whether the user accepts the slowest path.
func (o *options) allowsFallback() bool {
	transport, _ := parse.Transport(o.transport) // The dialer has checked it.
	return !o.noFallback && (transport == "grpc" || transport == "auto" && !o.ucx.DemandsRDMA())
}

// WithDevices names the RDMA devices to use, as "mlx5_0" or "mlx5_0:1". The client then
// never falls back to TCP. "none" turns RDMA off. The default is every active device.
func WithDevices(names ...string) Option {
	return func(o *options) { o.ucx.Devices = slices.Clone(names) }
}

// WithUCXTransports names UCX's transports to try, in order, such as "rc_mlx5", "rc_verbs" and "tcp". Those that this
// host lacks are left out. "tcp" allows a fallback to TCP, which is the tcp path unless [WithTransport] names "ucx". By
// default UCX chooses, but on a host with Gaudi devices the order is gaudi, rc_verbs, ud_verbs, rc_mlx5, ud_mlx5, tcp.
func WithUCXTransports(names ...string) Option {
	return func(o *options) { o.ucx.Transports = slices.Clone(names) }
}

// WithoutGaudiOrder leaves the choice of transports to UCX on a host with Gaudi devices too.
func WithoutGaudiOrder() Option {
	return func(o *options) { o.ucx.NoGaudiOrder = true }
}

// WithUCXWorkers spreads concurrent calls over up to 16 sessions with each node. The sessions with all nodes share
// that many UCX workers on each NIC. The default is 1.
func WithUCXWorkers(count int) Option {
	return func(o *options) { o.ucx.Workers = count }
}

// WithHostMemory states that the client's buffers are the host's. The client then starts no accelerator's driver, and
// does not ask one where a buffer lies.
func WithHostMemory() Option {
	return func(o *options) { o.ucx.HostMemory = true }
}

// WithStripesAbove stripes each value that is longer than size bytes, but none of up to 4 KiB. By default the client
// chooses by the number of nodes and their memory. [kvstore.Whole] exempts one value.
func WithStripesAbove(size int64) Option {
	return func(o *options) { o.stripeAbove = max(size, minPiece) }
}

// WithIdleTimeout closes the session with a node once no call, view or stream has used it for about that long. The next call to
// that node connects again. By default a session stays open, since a new one has to map or register memory afresh.
func WithIdleTimeout(timeout time.Duration) Option {
	return func(o *options) { o.idleTimeout = timeout }
}

// Credentials are what a secured cluster asks for. [Dial] takes each one that is not given from the
// variable named beside it. Files are read again for each new connection, so they can be replaced.
type Credentials struct {
	// Token (RDRAM_TOKEN) is the secret itself, and TokenFile (RDRAM_TOKEN_FILE) a file that has it.
	Token, TokenFile string
	// CAFile (RDRAM_TLS_CA) turns TLS on, and has the certificates that sign the nodes'. "none" turns it off.
	CAFile string
	// CertFile (RDRAM_CLIENT_CERT) and KeyFile (RDRAM_CLIENT_KEY) are for mutual TLS.
	CertFile, KeyFile string
	// RequireEncryption (RDRAM_REQUIRE_ENCRYPTION) allows only tcp and grpc, with TLS. Otherwise TLS
	// protects the token and the start of a session, and keys and values take the fastest path.
	RequireEncryption bool
	// PlainToken (RDRAM_PLAIN_TOKEN) lets the token leave the host without TLS.
	PlainToken bool
}

// Format keeps the token out of logs.
func (c Credentials) Format(f fmt.State, verb rune) {
	if c.Token != "" {
		c.Token = "(hidden)"
	}
	fmt.Fprintf(f, fmt.FormatString(f, verb), auth.Credentials(c))
}

// WithCredentials gives the client credentials. Fields that are not set still come from the environment.
func WithCredentials(c Credentials) Option {
	return func(o *options) { o.credentials = c }
}

// identity returns who the client is to the nodes. An identity in ctx wins over the credentials. Only this module's own
// programs can put one there.
func (o *options) identity(ctx context.Context) (*auth.Identity, error) {
	if id, given := auth.From(ctx); given {
		return id, nil
	}
	return auth.Credentials(o.credentials).Identity(os.Getenv)
}
