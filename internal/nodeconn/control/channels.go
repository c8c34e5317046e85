package control

import (
	"context"
	"net"
	"sync"
	"time"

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
		c.endCall(channel)
		code := status.Code(err)
		// After a network fault, a new connection is quicker than TCP's next retransmission on the old one.
		if code == codes.Unavailable || code == codes.DeadlineExceeded {
			// Compare the connections, because another call may have replaced this one already.
			c.drop(func(other *Channel) bool { return other == channel })
		}
		// The node may have closed an old connection for being idle, so only a new one's failure counts.
		if code != codes.Unavailable || isNew {
			return err
		}
	}
}

// get returns the connection to address for one call, and dials if there is none. Of two that are dialed at once, the first is kept.
func (c *Channels) get(ctx context.Context, address string) (channel *Channel, isNew bool, err error) {
	channel = c.beginCall(address)
	if channel != nil {
		return channel, false, nil
	}
	dialed, err := dial(ctx, address, callBufferSize)
	if err != nil {
		return nil, false, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.closed:
		dialed.Close()
		return nil, false, net.ErrClosed
	case c.open[address] != nil:
		dialed.Close()
	case c.open == nil:
		c.open = map[string]*Channel{address: dialed}
	default:
		c.open[address] = dialed
	}
	c.open[address].calls++
	return c.open[address], true, nil
}

// beginCall counts a call on the connection to address, and returns that. It returns nil if there is none.
func (c *Channels) beginCall(address string) *Channel {
	c.mu.Lock()
	defer c.mu.Unlock()
	channel := c.open[address]
	if channel != nil {
		channel.calls++
	}
	return channel
}

func (c *Channels) endCall(channel *Channel) {
	c.mu.Lock()
	defer c.mu.Unlock()
	channel.calls--
	channel.lastCall = time.Now()
}

// Has reports whether there is a connection to address.
func (c *Channels) Has(address string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.open[address] != nil
}

// drop closes the connections that are chosen. It calls chosen with the lock held.
func (c *Channels) drop(chosen func(*Channel) bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for address, channel := range c.open {
		if chosen(channel) {
			delete(c.open, address)
			channel.Close()
		}
	}
}

// DropUnused closes the connections that have had no call for some time.
func (c *Channels) DropUnused(idle time.Duration) {
	c.drop(func(channel *Channel) bool { return channel.calls == 0 && time.Since(channel.lastCall) > idle })
}

// DropAll closes every connection. Later calls make new ones.
func (c *Channels) DropAll() { c.drop(func(*Channel) bool { return true }) }

// Close closes every connection, and refuses later calls.
func (c *Channels) Close() {
	c.mu.Lock()
	c.closed = true
	c.mu.Unlock()
	c.DropAll()
}
