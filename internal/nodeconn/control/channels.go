package control

import (
	"context"
	"net"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Channels keeps a connection to each node that has been called. It is safe for concurrent use, and its zero value is
// ready.
type Channels struct {
	mu     sync.Mutex // guards the fields below
	open   map[string]*Channel
	closed bool
}

// Call runs call on the connection to address. If a connection that was kept turns out to be dead, it runs call again on
// a new one, so call must be safe to repeat.
func (c *Channels) Call(ctx context.Context, address string, call func(*Channel) error) error {
	for {
		channel, isNew, err := c.get(ctx, address)
		if err != nil {
			return err
		}
		err = call(channel)
		code := status.Code(err)
		// After a network fault, a new connection is quicker than TCP's next retransmission on the old one.
		if code == codes.Unavailable || code == codes.DeadlineExceeded {
			// Compare the connections, because another call may have replaced this one already.
			c.Keep(func(other string) bool { return c.open[other] != channel })
		}
		// The node may have closed an old connection for being idle, so only a new one's failure counts.
		if code != codes.Unavailable || isNew {
			return err
		}
	}
}

// get returns the connection to address, and dials if there is none. Of two that are dialed at once, the first is kept.
func (c *Channels) get(ctx context.Context, address string) (channel *Channel, isNew bool, err error) {
	c.mu.Lock()
	channel = c.open[address]
	c.mu.Unlock()
	if channel != nil {
		return channel, false, nil
	}
	channel, err = Dial(ctx, address)
	if err != nil {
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
		c.open = map[string]*Channel{}
	}
	c.open[address] = channel
	return channel, true, nil
}

// Has reports whether there is a connection to address.
func (c *Channels) Has(address string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.open[address] != nil
}

// Keep closes the connections whose addresses are not wanted. It calls wanted with the lock held.
func (c *Channels) Keep(wanted func(address string) bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for address, channel := range c.open {
		if !wanted(address) {
			delete(c.open, address)
			channel.Close()
		}
	}
}

// DropAll closes every connection. Later calls make new ones.
func (c *Channels) DropAll() { c.Keep(func(string) bool { return false }) }

// Close closes every connection, and refuses later calls.
func (c *Channels) Close() {
	c.mu.Lock()
	c.closed = true
	c.mu.Unlock()
	c.DropAll()
}
