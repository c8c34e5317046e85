package client

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// Reader streams one generation of a value, even if its key is replaced or deleted
// meanwhile. It has no buffer, so read in large pieces; but Read fetches up to 64 MiB of a striped value ahead, from all
// nodes at once. Only ReadAt may be called concurrently.
type Reader struct {
	// inOrder serves Read and Seek, and direct serves ReadAt.
	inOrder, direct *io.SectionReader
	close           func()
}

// NewReader opens key's value, or a range of it. The node keeps the value in
// place until the reader is closed, as for a [View]. ctx bounds all of the reader's calls.
func (c *Client) NewReader(ctx context.Context, key string, opts ...kvstore.ReadOption) (*Reader, kvstore.Info, error) {
	v, began := &pinnedValue{ctx: ctx, client: c, key: key, memory: request.DstMemory(opts)}, c.observer.begin()
	err := c.router.withSession(ctx, key, func(s *nodeconn.Session) (err error) {
		v.pin, err = pinValue(ctx, s, key, request.WantPin, opts...)
		return err
	})
	section := io.NewSectionReader(v, v.pin.offset, v.pin.length)
	r, info := &Reader{inOrder: section, direct: section, close: v.close}, v.pin.info
	if errors.Is(err, errCompound) {
		r, info, err = c.newStripedReader(ctx, key, opts)
	}
	if c.fallback.takes(err) {
		r, info, err = c.fallback.newReader(ctx, key, opts)
	}
	if err != nil {
		c.observer.report(began, Event{Op: "get", Key: key, Err: err})
		return nil, info, err
	}
	c.observer.report(began, Event{Op: "get", Key: key, Bytes: r.Size()})
	return r, info, nil
}

// Read implements [io.Reader].
func (r *Reader) Read(p []byte) (int, error) { return r.inOrder.Read(p) }

// ReadAt implements [io.ReaderAt]. Offsets count from the start of the range.
func (r *Reader) ReadAt(p []byte, offset int64) (int, error) {
	if offset < 0 {
		return 0, fmt.Errorf("%w: offset %d", kvstore.ErrOutOfRange, offset)
	}
	return r.direct.ReadAt(p, offset)
}

// Seek implements [io.Seeker].
func (r *Reader) Seek(offset int64, whence int) (int64, error) { return r.inOrder.Seek(offset, whence) }

// Size returns the length of the range that was opened.
func (r *Reader) Size() int64 { return r.direct.Size() }

// Close gives the value back to the node. It may be repeated.
func (r *Reader) Close() error {
	r.close()
	return nil
}

// pinnedValue is the [io.ReaderAt] behind a Reader. Its offsets count from the start of the value, and not of the range.
// If its session is lost, it pins the same generation again on a new one.
type pinnedValue struct {
	ctx    context.Context
	client *Client
	key    string
	memory kvstore.MemoryType

	// mu guards pin. It is held for reading during a transfer, so that the pin is not released under one.
	mu  sync.RWMutex
	pin pin
}

func (v *pinnedValue) close() {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.pin.Release(context.Background())
}

// maxSessionsPerCall bounds how often a read starts over because its session was lost.
const maxSessionsPerCall = 3

func (v *pinnedValue) ReadAt(p []byte, offset int64) (int, error) {
	for tries := 1; ; tries++ {
		s, err := v.read(p, offset)
		if err == nil {
			return len(p), nil
		}
		if !nodeconn.IsRetryable(err) || tries == maxSessionsPerCall {
			return 0, err
		}
		if err := v.pinAgain(s); err != nil {
			return 0, err
		}
	}
}

// read makes one try at filling p, and returns the session that it used.
func (v *pinnedValue) read(p []byte, offset int64) (*nodeconn.Session, error) {
	v.mu.RLock()
	defer v.mu.RUnlock()
	s := v.pin.Session
	if s == nil || v.client.router.alive.Err() != nil {
		return nil, kvstore.ErrClosed
	}
	if err := v.ctx.Err(); err != nil {
		return nil, err
	}
	d, err := v.client.dialer.Locate(p, v.memory)
	if err != nil {
		return nil, err
	}
	return s, v.pin.Transfer(v.ctx, nodeconn.FromNode, offset, p, d)
}

var errReaderLost = fmt.Errorf("%w: the connection was lost, and the value being read is gone", kvstore.ErrUnavailable)

// pinAgain moves the pin from a lost session to a new one, unless another goroutine has done that already. It fails if
// the key no longer has the same generation.
func (v *pinnedValue) pinAgain(lost *nodeconn.Session) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.pin.Session != lost {
		return nil
	}
	err := v.client.router.withSession(v.ctx, v.key, func(s *nodeconn.Session) error {
		again, err := pinValue(v.ctx, s, v.key, request.WantPin,
			kvstore.IfMatch(v.pin.info.Generation), kvstore.Range(v.pin.offset, v.pin.length))
		if err == nil {
			v.pin.Release(context.Background())
			v.pin = again
		}
		return err
	})
	if errors.Is(err, kvstore.ErrConflict) || errors.Is(err, kvstore.ErrNotFound) {
		return errReaderLost
	}
	return err
}
