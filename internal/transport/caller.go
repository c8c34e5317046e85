package transport

import (
	"context"
	"sync"
)

// Caller lets any number of goroutines share a [Conn]. Each call takes one slot for its round trip, and waits if all
// slots are in use.
type Caller struct {
	conn  Conn
	slots SlotPool
	// abandoned tracks the goroutines that wait for the replies of failed or cancelled calls.
	abandoned sync.WaitGroup
}

// NewCaller returns a caller that owns conn.
func NewCaller(conn Conn) *Caller {
	c := &Caller{conn: conn}
	c.slots.Init(Slots)
	return c
}

// Call makes one round trip. encode appends the request frame to an empty buffer, and decode reads the reply. Neither
// may keep the bytes. bulk must be nil unless the connection is a [BulkConn].
//
// If sent is false, the node has not seen the frame. If sent is true and there is an error, the node may or may not
// have handled it.
func (c *Caller) Call(ctx context.Context, bulk *BulkPayload, encode func([]byte) []byte, decode func([]byte) error) (sent bool, err error) {
	slot, err := c.slots.Acquire(ctx)
	if err != nil {
		return false, err
	}
	n := len(encode(c.conn.Buffer(slot)))
	if bulk != nil {
		err = c.conn.(BulkConn).SendWith(slot, n, bulk)
	} else {
		err = c.conn.Send(slot, n)
	}
	if err != nil {
		c.slots.Release(slot)
		return false, err
	}
	reply, err := c.conn.Receive(ctx, slot)
	if err != nil {
		// The node may still reply in this slot, so the slot cannot be reused until it has.
		c.abandoned.Go(func() {
			// If this fails too, the path has failed, and the next Send reports that.
			_, _ = c.conn.Receive(context.WithoutCancel(ctx), slot)
			c.slots.Release(slot)
		})
		return true, err
	}
	defer c.slots.Release(slot)
	return true, decode(reply)
}

// Close shuts the connection down and frees it. No Call may be under way.
func (c *Caller) Close() {
	c.conn.ShutDown()
	c.abandoned.Wait()
	c.conn.Close()
}

// SlotPool hands out the numbers from 0 up to a limit, each to one goroutine at a time. Whoever has a number owns the
// buffers that go with it, so those need no lock of their own.
type SlotPool struct {
	// inUse is a semaphore with one element for each slot in use.
	inUse chan struct{}

	mu sync.Mutex // guards free
	// free is a stack, so that a lone goroutine keeps reusing one slot, whose buffers stay in the CPU's cache.
	free []int
}

// Init makes count slots free. Call it before any other method.
func (p *SlotPool) Init(count int) {
	p.inUse = make(chan struct{}, count)
	for slot := range count {
		p.free = append(p.free, slot)
	}
}

// Acquire waits for a free slot. It checks ctx first, so that a cancelled call never gets one.
func (p *SlotPool) Acquire(ctx context.Context) (int, error) {
	if err := ctx.Err(); err != nil {
		return 0, err
	}
	select {
	case p.inUse <- struct{}{}:
	case <-ctx.Done():
		return 0, ctx.Err()
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	slot := p.free[len(p.free)-1]
	p.free = p.free[:len(p.free)-1]
	return slot, nil
}

// Release frees the slot before it signals the semaphore, so whoever passes the semaphore finds a free slot.
func (p *SlotPool) Release(slot int) {
	p.mu.Lock()
	p.free = append(p.free, slot)
	p.mu.Unlock()
	<-p.inUse
}
