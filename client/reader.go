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
// meanwhile. It has no buffer, so read in large pieces. Only ReadAt may be
// called concurrently.
type Reader struct {
	section *io.SectionReader
	source  *pinnedValue
}

// NewReader opens key's value, or a range of it. The node keeps the value in
// place until the reader is closed, as for a [View]. ctx bounds all of the reader's calls.
func (c *Client) NewReader(ctx context.Context, key string, opts ...kvstore.ReadOption) (*Reader, kvstore.Info, error) {
	v, began := &pinnedValue{ctx: ctx, client: c, key: key, memory: request.DstMemory(opts)}, c.observer.begin()
	err := c.withSession(ctx, key, func(s *nodeconn.Session) (err error) {
		v.pin, err = pinOn(ctx, s, key, request.NewReadOptions(opts...), request.WantPin)
		return err
	})
	if c.observer.tell(began, Event{Op: "get", Key: key, Bytes: v.pin.length, Err: err}); err != nil {
		return nil, v.pin.info, err
	}
	return &Reader{io.NewSectionReader(v, v.pin.offset, v.pin.length), v}, v.pin.info, nil
}

// Read implements [io.Reader].
func (r *Reader) Read(p []byte) (int, error) { return r.section.Read(p) }

// ReadAt implements [io.ReaderAt]. Offsets count from the start of the range.
func (r *Reader) ReadAt(p []byte, offset int64) (int, error) {
	if offset < 0 {
		return 0, fmt.Errorf("%w: offset %d", kvstore.ErrOutOfRange, offset)
	}
	return r.section.ReadAt(p, offset)
}

// Seek implements [io.Seeker].
func (r *Reader) Seek(offset int64, whence int) (int64, error) { return r.section.Seek(offset, whence) }

// Size returns the length of the range that was opened.
func (r *Reader) Size() int64 { return r.section.Size() }

// Close gives the value back to the node. It may be repeated.
func (r *Reader) Close() error {
	r.source.mu.Lock()
	defer r.source.mu.Unlock()
	r.source.pin.release()
	return nil
}

// pinnedValue reads its range of a value, at offsets that count from the value's start.
type pinnedValue struct {
	ctx    context.Context
	client *Client
	key    string
	memory kvstore.MemoryType

	mu  sync.RWMutex
	pin pin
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

func (v *pinnedValue) read(p []byte, offset int64) (*nodeconn.Session, error) {
	v.mu.RLock()
	defer v.mu.RUnlock()
	s := v.pin.session
	if s == nil || v.client.alive.Err() != nil {
		return nil, kvstore.ErrClosed
	}
	if err := v.ctx.Err(); err != nil {
		return nil, err
	}
	d, err := v.client.dialer.Locate(p, v.memory)
	if err != nil {
		return nil, err
	}
	return s, s.Transfer(v.ctx, nodeconn.FromNode, []nodeconn.Extent{{RemoteBuffer: v.pin.RemoteBuffer, Offset: uint64(offset), Buf: p, Device: d}})
}

// pinAgain carries the stream over to a new session, if its value is still current.
func (v *pinnedValue) pinAgain(lost *nodeconn.Session) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.pin.session != lost {
		return nil
	}
	err := v.client.withSession(v.ctx, v.key, func(s *nodeconn.Session) error {
		again, err := pinOn(v.ctx, s, v.key, request.NewReadOptions(kvstore.IfMatch(v.pin.info.Generation), kvstore.Range(v.pin.offset, v.pin.length)), request.WantPin)
		if err == nil {
			v.pin.release()
			v.pin = again
		}
		return err
	})
	if errors.Is(err, kvstore.ErrConflict) || errors.Is(err, kvstore.ErrNotFound) {
		return fmt.Errorf("%w: the connection was lost, and the value being read is gone", kvstore.ErrUnavailable)
	}
	return err
}
