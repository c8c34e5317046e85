package client

import (
	"fmt"
	"sync"

	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/kvstore"
)

// Buffer is memory that RDMA transfers use in place. Any slice of it may be passed
// to the client that made it. Other memory works too, at the cost of a copy.
type Buffer struct {
	bytes []byte
	once  sync.Once
	free  func()
}

// Alloc returns size zeroed bytes of registered memory, off the Go heap.
func (c *Client) Alloc(size int) (*Buffer, error) {
	if size < 0 {
		return nil, fmt.Errorf("allocate %d bytes: %w", size, kvstore.ErrOutOfRange)
	}
	if size > memory.MaxSize {
		return nil, fmt.Errorf("%w: a buffer of %d bytes; the limit is %d", kvstore.ErrTooLarge, size, memory.MaxSize)
	}
	mapping, err := memory.Anonymous(size)
	if err != nil {
		return nil, err
	}
	unregister, err := c.dialer.Register(mapping.Bytes, true)
	if err != nil {
		_ = mapping.Close()
		return nil, err
	}
	return &Buffer{bytes: mapping.Bytes, free: func() {
		unregister()
		_ = mapping.Close()
	}}, nil
}

// Register registers the caller's own writable memory, on the Go heap, off it or on an accelerator.
// That memory must stay mapped until [Buffer.Free].
func (c *Client) Register(memory []byte) (*Buffer, error) {
	unregister, err := c.dialer.Register(memory, false)
	if err != nil {
		return nil, err
	}
	return &Buffer{bytes: memory, free: unregister}, nil
}

// Bytes returns the memory, or nil after Free.
func (b *Buffer) Bytes() []byte { return b.bytes }

// Free ends the registration and, for a buffer from [Client.Alloc], unmaps the
// memory. No call may be using any of its bytes. It may be repeated.
func (b *Buffer) Free() {
	b.once.Do(func() {
		b.free()
		b.bytes = nil
	})
}
