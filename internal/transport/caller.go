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
	c.slots.Init(conn.Slots())
	return c
}

// Call makes one round trip. encode appends the request frame to a buffer, and decode reads the reply. Neither may keep
// the bytes.
//
// If sent is false, the node has not seen the frame. If sent is true and there is an error, the node may or may not
// have handled it.
func (c *Caller) Call(ctx context.Context, encode func([]byte) []byte, decode func([]byte) error) (sent bool, err error) {
	slot, err := c.slots.Acquire(ctx)
	if err == nil {
		err = c.send(slot, encode)
	}
	if err != nil {
		return false, err
	}
	return true, c.Finish(ctx, slot, decode)
}

// Start is the first half of Call, and waits for nothing. It sends no frame if all slots are in use or the path has failed.
// If it has sent one, the caller must pass the slot to Finish.
func (c *Caller) Start(encode func([]byte) []byte) (slot int, sent bool) {
	slot, free := c.slots.TryAcquire()
	if !free {
		return 0, false
	}
	err := c.send(slot, encode)
	return slot, err == nil
}

// send sends a frame in a slot, and frees the slot if that fails.
func (c *Caller) send(slot int, encode func([]byte) []byte) error {
	BeginCall()
	err := c.conn.Send(slot, encode(c.conn.Buffer(slot)))
	if err != nil {
		EndCall()
		c.free(slot)
	}
	return err
}

// Finish is the second half of Call: it waits for the slot's reply, and decodes it.
func (c *Caller) Finish(ctx context.Context, slot int, decode func([]byte) error) error {
	reply, err := c.conn.Receive(ctx, slot)
	EndCall()
	if err != nil {
		// The node may still reply in this slot, so the slot cannot be reused until it has.
		c.abandoned.Go(func() {
			// If this fails too, the path has failed, and the next Send reports that.
			_, _ = c.conn.Receive(context.WithoutCancel(ctx), slot)
			c.free(slot)
		})
		return err
	}
	defer c.free(slot)
	return decode(reply)
}

func (c *Caller) free(slot int) {
	c.conn.Discard(slot)
	c.slots.Release(slot)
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
	if slot, free := p.TryAcquire(); free {
		return slot, nil
	}
	select {
	case p.inUse <- struct{}{}:
		return p.pop(), nil
	case <-ctx.Done():
		return 0, ctx.Err()
	}
}

// TryAcquire takes a slot if one is free.
func (p *SlotPool) TryAcquire() (slot int, free bool) {
	select {
	case p.inUse <- struct{}{}:
		return p.pop(), true
	default:
		return 0, false
	}
}

// pop takes a slot, for a caller that has passed the semaphore.
func (p *SlotPool) pop() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	slot := p.free[len(p.free)-1]
	p.free = p.free[:len(p.free)-1]
	return slot
}

// Release frees the slot before it signals the semaphore, so whoever passes the semaphore finds a free slot.
func (p *SlotPool) Release(slot int) {
	p.mu.Lock()
	p.free = append(p.free, slot)
	p.mu.Unlock()
	<-p.inUse
}
