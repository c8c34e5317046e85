package main

// #include "rdram.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/remotedram/remotedram/client"
)

// onHandle adapts a method of what an op's handle names.
func onHandle[T any](kind string, method func(T, context.Context, *op) error) func(context.Context, *client.Client, *op) error {
	return func(ctx context.Context, _ *client.Client, o *op) error {
		object, err := lookUp[T](uint64(o.raw.handle), kind)
		if err != nil {
			return err
		}
		return method(object, ctx, o)
	}
}

// lend gives C the address of bytes, which may be on Go's heap, until pinner lets go.
func (o *op) lend(pinner *runtime.Pinner, bytes []byte) {
	if len(bytes) > 0 {
		pinner.Pin(&bytes[0])
		o.raw.result.data, o.raw.result.count = unsafe.Pointer(&bytes[0]), C.uint64_t(len(bytes))
	}
}

func view(ctx context.Context, c *client.Client, o *op) error {
	v, info, err := c.View(ctx, o.key, o.readOptions()...)
	if o.setRead(0, info); err != nil {
		return err
	}
	pinner := new(runtime.Pinner)
	o.lend(pinner, v.Bytes())
	o.setHandle(v, func() {
		pinner.Unpin()
		v.Release()
	})
	return nil
}

// lifetime is the context of a stream. It outlasts the call that opened the
// stream, and ends with any call on it that is cut short.
type lifetime struct {
	alive context.Context
	end   context.CancelFunc
}

func newLifetime() lifetime {
	alive, end := context.WithCancel(context.Background())
	return lifetime{alive, end}
}

func (l lifetime) during(call context.Context, work func() error) error {
	if err := call.Err(); err != nil {
		l.end()
		return err
	}
	defer context.AfterFunc(call, l.end)()
	err := work()
	if statusOf(err) == C.RDRAM_CANCELLED && call.Err() != nil {
		return call.Err()
	}
	return err
}

type reader struct {
	lifetime
	stream *client.Reader
}

func openReader(ctx context.Context, c *client.Client, o *op) error {
	r := &reader{lifetime: newLifetime()}
	return r.during(ctx, func() error {
		stream, info, err := c.NewReader(r.alive, o.key, o.readOptions()...)
		if err != nil {
			o.setRead(0, info)
			return err
		}
		r.stream = stream
		o.setRead(stream.Size(), info)
		o.setHandle(r, func() {
			r.end()
			_ = stream.Close()
		})
		return nil
	})
}

// readStream is a stream that RDRAM_READ takes.
type readStream interface {
	read(context.Context, *op) error
}

func (o *op) readFrom(stream io.ReaderAt) error {
	n, err := stream.ReadAt(o.data, int64(o.raw.offset))
	o.raw.result.count = C.uint64_t(n)
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

func (r *reader) read(ctx context.Context, o *op) error {
	return r.during(ctx, func() error { return o.readFrom(r.stream) })
}

// committer is a value that is being built.
type committer interface {
	// spoil follows a failed op, so that no commit stores the value without that piece.
	spoil()
	commit(context.Context, *op) error
}

type writer struct {
	lifetime
	mu     sync.Mutex
	stream *client.Writer
}

func openWriter(_ context.Context, c *client.Client, o *op) (err error) {
	w := &writer{lifetime: newLifetime()}
	if w.stream, err = c.NewWriter(w.alive, o.key, o.writeOptions()...); err != nil {
		return err
	}
	o.setHandle(w, func() {
		w.end()
		w.mu.Lock()
		defer w.mu.Unlock()
		w.stream.Abort()
	})
	return nil
}

func (w *writer) append(ctx context.Context, o *op) error {
	return w.during(ctx, func() error {
		w.mu.Lock()
		defer w.mu.Unlock()
		_, err := w.stream.Write(o.data)
		return err
	})
}

func (w *writer) read(ctx context.Context, o *op) error {
	return w.during(ctx, func() error {
		w.mu.Lock()
		defer w.mu.Unlock()
		return o.readFrom(w.stream)
	})
}

func (w *writer) spoil() { w.end() }

func (w *writer) commit(ctx context.Context, o *op) error {
	return w.during(ctx, func() error {
		w.mu.Lock()
		defer w.mu.Unlock()
		return o.setWritten(w.stream.Commit())
	})
}

type reservation struct {
	room            *client.Reservation
	filled, spoiled atomic.Bool
	// mu guards pinner.
	mu     sync.Mutex
	pinner runtime.Pinner
}

func reserve(ctx context.Context, c *client.Client, o *op) (err error) {
	r := new(reservation)
	if r.room, err = c.Reserve(ctx, o.key, int64(o.raw.length), o.writeOptions()...); err != nil {
		return err
	}
	o.setHandle(r, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.room.Abort()
		r.pinner.Unpin()
	})
	return nil
}

func (r *reservation) fill(ctx context.Context, o *op) error {
	r.filled.Store(true)
	return r.room.Fill(ctx, o.data, int64(o.raw.offset))
}

func (r *reservation) lend(_ context.Context, o *op) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.filled.Load() {
		return invalid("a reservation cannot be mapped after a fill")
	}
	bytes, err := r.room.Bytes()
	o.lend(&r.pinner, bytes)
	return err
}

func (r *reservation) spoil() { r.spoiled.Store(true) }

func (r *reservation) commit(ctx context.Context, o *op) error {
	if r.spoiled.Load() {
		return fmt.Errorf("an earlier operation on the reservation failed: %w", context.Canceled)
	}
	return o.setWritten(r.room.Commit(ctx))
}
