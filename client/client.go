package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/kvstore"
)

// Client is a connection to a cluster.
type Client struct {
	observer observer
	dialer   *nodeconn.Dialer
	router   router
	follower mapFollower
	writes   writeProtocol
	fallback fallback
	// stripeAbove is that of [WithStripesAbove], or 0. No value of up to neverStriped bytes is striped.
	stripeAbove, neverStriped int64
	// leases has, as keys, a pointer to the function that releases each open lease.
	leases sync.Map

	// stop ends router.alive, and with it the follower's goroutine, which following waits for.
	stop      context.CancelFunc
	following sync.WaitGroup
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
	c := &Client{observer: o.observer, stripeAbove: o.stripeAbove, neverStriped: cmp.Or(o.stripeAbove, neverStriped)}
	c.dialer, err = nodeconn.NewDialer(id, o.transport, o.ucx, nodeconn.Hooks{OnConnect: c.follower.onConnect, OnLease: c.router.onLease})
	if err != nil {
		return nil, err
	}
	c.dialer.CloseIdleSessions(o.idleTimeout)
	alive, stop := context.WithCancel(context.WithoutCancel(ctx))
	c.stop = stop
	c.router.init(alive)
	c.fallback = fallback{
		allowed: o.allowsFallback(), router: &c.router, dialer: c.dialer, unflushed: &c.writes.unflushed,
		links: linkPool{alive: alive, seeds: seeds, turn: make(chan struct{}, 1)},
	}
	c.follower = mapFollower{
		router: &c.router, dialer: c.dialer, fallback: &c.fallback, seeds: seeds,
		aliases: map[clustermap.NodeID]string{}, advertised: map[string]string{},
	}
	c.writes = writeProtocol{router: &c.router, busy: busyQueue{alive: alive, turn: make(chan struct{}, 1)}}

	if err := c.follower.bootstrap(ctx); err != nil {
		_ = c.Close()
		if errors.Is(err, kvstore.ErrDenied) {
			return nil, err
		}
		return nil, fmt.Errorf("%w: %w", kvstore.ErrUnavailable, err)
	}
	c.following.Go(c.follower.run)
	return c, nil
}

// Close ends the connection. Calls under way, and later ones, fail with
// [kvstore.ErrClosed]. Views and buffers stay valid until they are released.
func (c *Client) Close() error {
	(*storedKeys)(c).releaseLeases()
	c.stop()
	c.dialer.Close()
	c.following.Wait()
	c.follower.channels.Close()
	c.fallback.links.wait()
	return nil
}

// Path says how a client really reaches a node.
type Path struct {
	// Address is the node's, as HOST:PORT.
	Address string
	// Name is "shm", "ucx", "tcp" or "grpc".
	Name string
	// OneSided is whether the client reads the node's memory itself, with no help from the node's CPU.
	OneSided bool
	// Emulated is whether it follows the protocol of RDMA over UCX's emulation, which needs the node's CPU.
	Emulated bool
	// UCXTransports is what UCX chose, each as "transport/device".
	UCXTransports []string
	// Skipped says, for each better path that was tried, why it did not work.
	Skipped []string
	// Checked is whether the token is limited, so that the node checks each request and grants no read lease.
	Checked bool
	// Encrypted is whether keys and values travel by TLS.
	Encrypted bool
}

// String returns a line such as "ucx (one-sided, rc_verbs/mlx5_0:1)".
func (p Path) String() string {
	traits := append([]string{"two-sided"}, p.UCXTransports...)
	if p.OneSided {
		traits[0] = "one-sided"
	} else if p.Emulated {
		traits[0] = "emulated RDMA"
	}
	if p.Checked {
		traits = append(traits, "checked")
	}
	if p.Encrypted {
		traits = append(traits, "encrypted")
	}
	return fmt.Sprintf("%s (%s)", p.Name, strings.Join(traits, ", "))
}

// Path returns the path of the latest session with the node that answered at [Dial].
// Each other node is reached by the best path to it. While the client shares no version of the protocol with its cluster,
// the path is "grpc", and Skipped gives that reason.
func (c *Client) Path() Path {
	view := c.router.current.Load().stable
	if view != nil {
		return view.describe()
	}
	p := Path(*c.follower.homePath.Load())
	p.UCXTransports, p.Skipped = slices.Clone(p.UCXTransports), slices.Clone(p.Skipped)
	return p
}

// NIC describes an RDMA port that a client uses.
type NIC struct {
	// Name is the device and its port, such as "mlx5_0:1".
	Name string
	// NUMANode is -1 if it is not known.
	NUMANode int
	// Polled is whether the client must poll the device, because it raises no events.
	Polled bool
	// BitsPerSecond is the rate that the link reports, or 0.
	BitsPerSecond uint64
	// LockedBytes is the memory that is registered with the port. That of each port counts against `ulimit -l`.
	LockedBytes uint64
	// MovedBytes counts the bytes of one-sided gets and of large puts.
	MovedBytes uint64
	// Failures counts the times that a session has lost its connection on this port, and has gone on over others.
	Failures uint64
}

// String returns a line such as "mlx5_0:1 (200 Gb/s, NUMA node 0): 1.0 GiB locked, 3.0 TiB moved".
func (n NIC) String() string { return nodeconn.NIC(n).String() }

// NICs returns the RDMA ports that the client has opened, with their counts so far. It opens them for its first
// session over RDMA.
func (c *Client) NICs() (all []NIC) {
	for _, status := range c.dialer.NICs() {
		all = append(all, NIC(nodeconn.NICOf(status)))
	}
	return all
}
