package cluster

import (
	"context"
	"net"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/internal/control"
	"github.com/remotedram/remotedram/proto/peer"
)

// channels keeps a connection to each node that has been called.
type channels struct {
	mu     sync.Mutex
	open   map[string]*control.Channel
	closed bool
}

// call makes a call that is safe to repeat.
func call[Request, Response any](ctx context.Context, all *channels, address string,
	method func(peer.PeerClient, context.Context, Request, ...grpc.CallOption) (Response, error), request Request,
) (response Response, err error) {
	for {
		channel, isNew, err := all.get(ctx, address)
		if err != nil {
			return response, err
		}
		response, err = method(peer.NewPeerClient(channel), ctx, request)
		code := status.Code(err)
		// After a cut, a new connection is quicker than TCP's next try on the old one.
		if code == codes.Unavailable || code == codes.DeadlineExceeded {
			all.drop(address, channel)
		}
		// The node may have closed an old one for being idle.
		if code != codes.Unavailable || isNew {
			return response, err
		}
	}
}

func (c *channels) get(ctx context.Context, address string) (channel *control.Channel, isNew bool, err error) {
	c.mu.Lock()
	channel = c.open[address]
	c.mu.Unlock()
	if channel != nil {
		return channel, false, nil
	}
	if channel, err = control.Dial(ctx, address); err != nil {
		return nil, false, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	switch other := c.open[address]; {
	case c.closed:
		channel.Close()
		return nil, false, net.ErrClosed
	case other != nil:
		channel.Close()
		return other, true, nil
	case c.open == nil:
		c.open = map[string]*control.Channel{}
	}
	c.open[address] = channel
	return channel, true, nil
}

func (c *channels) drop(address string, channel *control.Channel) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.open[address] == channel {
		delete(c.open, address)
		channel.Close()
	}
}

// keep closes the connections to all other addresses.
func (c *channels) keep(wanted func(address string) bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for address, channel := range c.open {
		if !wanted(address) {
			delete(c.open, address)
			channel.Close()
		}
	}
}

func (c *channels) close() {
	c.mu.Lock()
	c.closed = true
	c.mu.Unlock()
	c.keep(func(string) bool { return false })
}
