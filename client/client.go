// Package client reads and writes a remotedram store.
//
// A [Client] is safe for concurrent use. It goes straight to each key's node, and
// follows failovers and moves by itself. Its calls keep these rules:
//
//   - Operations on one key are linearizable, and a read returns the bytes of one
//     write or an error.
//   - When a call returns, cancelled or not, nothing touches the caller's buffers
//     any more, and the client keeps none of them.
//   - A write is applied once, through any failover. If the call ends before the cluster can say
//     whether it was, it returns [kvstore.ErrOutcomeUnknown]; after any other error it was not applied.
//   - The buffers of values may be an accelerator's. Work on them must have finished before the call.
//
// Package kvstore has the options and errors.
package client

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/transport/ucx"
	"github.com/remotedram/remotedram/kvstore"
)

// Client is a connection to a cluster.
type Client struct {
	observer observer
	seeds    []string
	dialer   *nodeconn.Dialer
	// path is that of the latest session with home, the node that answered at Dial, or with its heir at that address.
	home clustermap.NodeID
	path atomic.Pointer[nodeconn.Path]

	// alive ends at Close.
	alive     context.Context
	stop      context.CancelFunc
	following sync.WaitGroup

	routes atomic.Pointer[routes]
	// aliases has the addresses at which seeds were reached, which may not be those that they advertise.
	aliases map[clustermap.NodeID]string
	// asking has the connections over which the map has lately been fetched. In an outage
	// that happens all the time, and a handshake for each would keep the nodes from recovering.
	asking control.Channels
	// refreshed is closed by the next refresh, which wake asks for.
	refreshed atomic.Pointer[chan struct{}]
	wake      chan struct{}

	// leasedAt is when a node last answered that it has a lease, by [clock.Now].
	leasedAt atomic.Int64

	lanes   lanes
	backlog backlog

	// unflushed is the version of the map at the first write since the last flush began, or 0.
	unflushed atomic.Uint64
	// flushing has what each flush under way has taken from unflushed.
	flushMu  sync.Mutex
	flushing []uint64
}

// Option changes how [Dial] connects.
type Option func(*options)

type options struct {
	transport   string
	ucx         ucx.Preference
	credentials Credentials
	observer    observer
}

// WithTransport chooses the path to every node: "shm", "ucx" or "grpc". The default, "auto",
// takes the first of those that works.
func WithTransport(name string) Option {
	return func(o *options) { o.transport = name }
}

// WithDevices names the RDMA devices to use, as "mlx5_0" or "mlx5_0:1". UCX then
// never falls back to TCP. "none" turns RDMA off. The default is every active device.
func WithDevices(names ...string) Option {
	return func(o *options) { o.ucx.Devices = slices.Clone(names) }
}

// WithUCXTransports names UCX's transports to try, in order, such as "rc_mlx5", "rc_verbs" and "tcp". Those that this
// host lacks are left out. Without "tcp" the client never falls back to TCP. By default UCX chooses, but on a
// host with Gaudi devices the order is gaudi, rc_verbs, ud_verbs, rc_mlx5, ud_mlx5, tcp.
func WithUCXTransports(names ...string) Option {
	return func(o *options) { o.ucx.Transports = slices.Clone(names) }
}

// WithoutGaudiOrder leaves the choice of transports to UCX on a host with Gaudi devices too.
func WithoutGaudiOrder() Option {
	return func(o *options) { o.ucx.NoGaudiOrder = true }
}

// WithUCXWorkers spreads concurrent calls over up to 16 UCX workers for each node, which counts each as a session. The default is 1.
func WithUCXWorkers(count int) Option {
	return func(o *options) { o.ucx.Workers = count }
}

// WithHostMemory states that the client's buffers are the host's. It then starts no accelerator's driver, and asks about no buffer.
func WithHostMemory() Option {
	return func(o *options) { o.ucx.HostMemory = true }
}

// Dial connects to the first node that answers in a comma-separated list of
// addresses, and through it to its cluster. ctx bounds only the connecting.
func Dial(ctx context.Context, addresses string, opts ...Option) (*Client, error) {
	var o options
	for _, apply := range opts {
		apply(&o)
	}
	seeds, err := parse.Addresses(addresses)
	if err != nil {
		return nil, err
	}
	id, err := o.identity(ctx)
	if err != nil {
		return nil, err
	}
	ctx = auth.With(ctx, id)
	c := &Client{observer: o.observer, seeds: seeds, aliases: map[clustermap.NodeID]string{}, wake: make(chan struct{}, 1)}
	c.routes.Store(&routes{nodes: map[clustermap.NodeID]*nodeconn.Conn{}, replaced: make(chan struct{})})
	c.backlog.turn = make(chan struct{}, 1)
	c.refreshed.Store(new(make(chan struct{})))
	if c.dialer, err = nodeconn.NewDialer(id, o.transport, o.ucx, nodeconn.Hooks{OnConnect: c.connected, OnLease: c.heard}); err != nil {
		return nil, err
	}
	c.alive, c.stop = context.WithCancel(context.WithoutCancel(ctx))
	if err := c.enter(ctx); err != nil {
		if _ = c.Close(); errors.Is(err, kvstore.ErrDenied) {
			return nil, err
		}
		return nil, fmt.Errorf("%w: %w", kvstore.ErrUnavailable, err)
	}
	c.following.Go(c.follow)
	return c, nil
}

// Close ends the connection. Calls under way, and later ones, fail with
// [kvstore.ErrClosed]. Views and buffers stay valid until they are released.
func (c *Client) Close() error {
	c.stop()
	c.dialer.Close()
	c.following.Wait()
	c.asking.Close()
	return nil
}

// Path says how a client really reaches a node.
type Path struct {
	// Address is the node's, as HOST:PORT.
	Address string
	// Name is "shm", "ucx" or "grpc".
	Name string
	// OneSided is whether the client reads and writes the node's memory itself.
	OneSided bool
	// UCXTransports is what UCX chose, each as "transport/device".
	UCXTransports []string
	// Skipped says, for each better path that was tried, why it did not work.
	Skipped []string
	// Checked is whether the token is limited, so that the node checks each request and lends no memory.
	Checked bool
	// Encrypted is whether keys and values travel by TLS.
	Encrypted bool
}

// String returns a line such as "ucx (one-sided, rc_verbs/mlx5_0:1)".
func (p Path) String() string {
	traits := append([]string{"two-sided"}, p.UCXTransports...)
	if p.OneSided {
		traits[0] = "one-sided"
	}
	if p.Checked {
		traits = append(traits, "checked")
	}
	if p.Encrypted {
		traits = append(traits, "encrypted")
	}
	return fmt.Sprintf("%s (%s)", p.Name, strings.Join(traits, ", "))
}

// Path returns that of the latest session with the node that answered at [Dial].
// Each other node is reached by the best path to it.
func (c *Client) Path() Path {
	p := Path(*c.path.Load())
	p.UCXTransports, p.Skipped = slices.Clone(p.UCXTransports), slices.Clone(p.Skipped)
	return p
}

func (c *Client) connected(id clustermap.NodeID, path nodeconn.Path) {
	if last := c.path.Load(); id == c.home || last != nil && last.Address == path.Address {
		c.path.Store(&path)
	}
}
