package client

import (
	"context"
	"errors"
	"fmt"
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
	nodes    nodeConns
	follower mapFollower
	writes   writeProtocol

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
	c := &Client{observer: o.observer}
	c.dialer, err = nodeconn.NewDialer(id, o.transport, o.ucx, nodeconn.Hooks{OnConnect: c.nodes.onConnect, OnLease: c.router.onLease})
	if err != nil {
		return nil, err
	}
	alive, stop := context.WithCancel(context.WithoutCancel(ctx))
	c.stop = stop
	c.router.init(alive)
	c.nodes = nodeConns{dialer: c.dialer, aliases: map[clustermap.NodeID]string{}}
	c.follower = mapFollower{router: &c.router, nodes: &c.nodes, seeds: seeds}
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
	c.stop()
	c.dialer.Close()
	c.following.Wait()
	c.follower.channels.Close()
	return nil
}
