package transport

import (
	"context"
	"sync"
)

// Caller shares a connection's slots among goroutines.
type Caller struct {
	conn Conn
	// tokens counts the slots in use. free is a stack, so that a lone caller
	// keeps to one slot, whose buffers are warm.
	tokens chan struct{}
	mu     sync.Mutex
	free   []int
	// abandoned counts the slots that wait for a reply nobody wants.
	abandoned sync.WaitGroup
}

// NewCaller returns a caller that owns conn.
func NewCaller(conn Conn) *Caller {
	c := &Caller{conn: conn, tokens: make(chan struct{}, Slots)}
	for slot := range Slots {
		c.free = append(c.free, slot)
	}
	return c
}

// Call sends the frame that encode appends and gives the reply to decode. Neither
// may keep the bytes. If sent is false, the node has not seen the frame. Only a [BulkConn] may be given cargo.
func (c *Caller) Call(ctx context.Context, cargo *BulkPayload, encode func([]byte) []byte, decode func([]byte) error) (sent bool, err error) {
	slot, err := c.take(ctx)
	if err != nil {
		return false, err
	}
	if n := len(encode(c.conn.Buffer(slot))); cargo != nil {
		err = c.conn.(BulkConn).SendWith(slot, n, cargo)
	} else {
		err = c.conn.Send(slot, n)
	}
	if err != nil {
		c.give(slot)
		return false, err
	}
	reply, err := c.conn.Receive(ctx, slot)
	if err != nil {
		c.abandoned.Go(func() {
			// If this fails too, so has the path, and the next Send says so.
			_, _ = c.conn.Receive(context.WithoutCancel(ctx), slot)
			c.give(slot)
		})
		return true, err
	}
	defer c.give(slot)
	return true, decode(reply)
}

func (c *Caller) take(ctx context.Context) (int, error) {
	if err := ctx.Err(); err != nil {
		return 0, err
	}
	select {
	case c.tokens <- struct{}{}:
	case <-ctx.Done():
		return 0, ctx.Err()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	slot := c.free[len(c.free)-1]
	c.free = c.free[:len(c.free)-1]
	return slot, nil
}

func (c *Caller) give(slot int) {
	c.mu.Lock()
	c.free = append(c.free, slot)
	c.mu.Unlock()
	<-c.tokens
}

// Close frees the connection, once no Call is under way.
func (c *Caller) Close() {
	c.conn.ShutDown()
	c.abandoned.Wait()
	c.conn.Close()
}
