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

// This file has the verbs that create or use the handle of a view, a stream or a reservation.

// onHandle makes a verb's function from a method of the object that the op's handle names. kind is the object's name in
// errors.
func onHandle[T any](kind string, method func(T, context.Context, *op) error) func(context.Context, keys, *op) error {
	return func(ctx context.Context, _ keys, o *op) error {
		return useHandle(o.raw.handle, kind, func(object T) error { return method(object, ctx, o) })
	}
}

// exposeBytes puts the address of bytes into the op's result. The bytes may be on Go's heap, so they are pinned, and C
// may use them until pinner is unpinned.
func (o *op) exposeBytes(pinner *runtime.Pinner, bytes []byte) {
	if len(bytes) > 0 {
		pinner.Pin(&bytes[0])
		o.raw.result.data, o.raw.result.count = unsafe.Pointer(&bytes[0]), C.uint64_t(len(bytes))
	}
}

// view implements RDRAM_VIEW. It sets the value's info even after an error, because a failed condition or range reports
// the current size and generation.
func view(ctx context.Context, k keys, o *op) error {
	c, isClient := k.(*client.Client)
	if !isClient {
		return viewCopy(ctx, k, o)
	}
	v, info, err := c.View(ctx, o.key, o.readOptions()...)
	if errors.Is(err, errors.ErrUnsupported) && o.has(C.RDRAM_MAY_COPY) {
		return viewCopy(ctx, k, o)
	}
	o.setRead(0, info)
	if err != nil {
		return err
	}
	pinner := new(runtime.Pinner)
	o.exposeBytes(pinner, v.Bytes())
	o.setHandle(v, func() {
		pinner.Unpin()
		v.Release()
	})
	return nil
}

// viewCopy is view for a value that has no one place.
func viewCopy(ctx context.Context, k keys, o *op) error {
	value, info, err := k.Get(ctx, o.key, o.readOptions()...)
	o.setRead(0, info)
	if err == nil {
		o.setBytes(value)
	}
	return err
}

// setBytes gives the caller bytes of Go's, which stay in place until their handle is released.
func (o *op) setBytes(bytes []byte) {
	pinner := new(runtime.Pinner)
	o.exposeBytes(pinner, bytes)
	o.setHandle(nil, pinner.Unpin)
}

// streamContext is the context of a reader or writer. The client takes one context for a whole stream, but C gives a
// timeout for each call. So the stream has a context of its own, which is cancelled when any call on it times out or is
// cancelled.
type streamContext struct {
	ctx    context.Context
	cancel context.CancelFunc
}

func newStreamContext() streamContext {
	ctx, cancel := context.WithCancel(context.Background())
	return streamContext{ctx, cancel}
}

// runCall runs work, and cancels the stream if call ends first. It then returns call's error, so that a timeout is not
// reported as a cancellation.
func (s streamContext) runCall(call context.Context, work func() error) error {
	if err := call.Err(); err != nil {
		s.cancel()
		return err
	}
	defer context.AfterFunc(call, s.cancel)()
	err := work()
	if statusOf(err) == C.RDRAM_CANCELLED && call.Err() != nil {
		return call.Err()
	}
	return err
}

// reader is the object of a handle from RDRAM_OPEN_READER. It needs no mutex, because it only calls ReadAt, which keeps no
// position.
type reader struct {
	streamContext
	stream *client.Reader
}

// openReader implements RDRAM_OPEN_READER. The result's count is the length of the selected range.
func openReader(ctx context.Context, c *client.Client, o *op) error {
	r := &reader{streamContext: newStreamContext()}
	return r.runCall(ctx, func() error {
		stream, info, err := c.NewReader(r.ctx, o.key, o.readOptions()...)
		if err != nil {
			o.setRead(0, info)
			return err
		}
		r.stream = stream
		o.setRead(stream.Size(), info)
		o.setHandle(r, func() {
			r.cancel()
			_ = stream.Close()
		})
		return nil
	})
}

// readStream is what RDRAM_READ accepts: a reader or a writer.
type readStream interface {
	read(context.Context, *op) error
}

// readFrom fills the op's data from its offset in stream. The end of the stream gives a short count, and no error.
func (o *op) readFrom(stream io.ReaderAt) error {
	n, err := stream.ReadAt(o.data, int64(o.raw.offset))
	o.raw.result.count = C.uint64_t(n)
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

func (r *reader) read(ctx context.Context, o *op) error {
	return r.runCall(ctx, func() error { return o.readFrom(r.stream) })
}

// committer is what RDRAM_COMMIT accepts: a writer or a reservation.
type committer interface {
	// markFailed is called after any op on the handle has failed, and makes the commit fail too. A batch goes on after
	// a failed op, so otherwise its commit would store a value with a piece missing.
	markFailed()
	commit(context.Context, *op) error
}

// writer is the object of a handle from RDRAM_OPEN_WRITER. Once its context is cancelled the stream cannot commit, so that
// is all that markFailed has to do.
type writer struct {
	streamContext
	// mu guards stream. C may use a handle from several threads, and a client.Writer is not safe for that.
	mu     sync.Mutex
	stream *client.Writer
}

// openWriter implements RDRAM_OPEN_WRITER. Releasing the handle aborts the write, unless it has been committed.
func openWriter(_ context.Context, c *client.Client, o *op) (err error) {
	w := &writer{streamContext: newStreamContext()}
	w.stream, err = c.NewWriter(w.ctx, o.key, o.writeOptions()...)
	if err != nil {
		return err
	}
	o.setHandle(w, func() {
		// Cancel first, so that a call that holds the mutex returns.
		w.cancel()
		w.mu.Lock()
		defer w.mu.Unlock()
		w.stream.Abort()
	})
	return nil
}

// runExclusive is runCall with w.mu held.
func (w *writer) runExclusive(call context.Context, work func() error) error {
	return w.runCall(call, func() error {
		w.mu.Lock()
		defer w.mu.Unlock()
		return work()
	})
}

func (w *writer) append(ctx context.Context, o *op) error {
	return w.runExclusive(ctx, func() error {
		_, err := w.stream.Write(o.data)
		return err
	})
}

func (w *writer) read(ctx context.Context, o *op) error {
	return w.runExclusive(ctx, func() error { return o.readFrom(w.stream) })
}

func (w *writer) markFailed() { w.cancel() }

func (w *writer) commit(ctx context.Context, o *op) error {
	return w.runExclusive(ctx, func() error { return o.setWritten(w.stream.Commit()) })
}

// reservation is the object of a handle from RDRAM_RESERVE. C writes the value with RDRAM_FILL, or through the address
// that RDRAM_MAP gives.
type reservation struct {
	target *client.Reservation
	// filled is set by the first RDRAM_FILL, and failed by markFailed.
	filled, failed atomic.Bool
	// mu guards pinner.
	mu     sync.Mutex
	pinner runtime.Pinner
}

// reserve implements RDRAM_RESERVE. Releasing the handle aborts the write, unless it has been committed, and makes any
// mapped address invalid.
func reserve(ctx context.Context, c *client.Client, o *op) (err error) {
	r := new(reservation)
	r.target, err = c.Reserve(ctx, o.key, int64(o.raw.length), o.writeOptions()...)
	if err != nil {
		return err
	}
	o.setHandle(r, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.target.Abort()
		r.pinner.Unpin()
	})
	return nil
}

func (r *reservation) fill(ctx context.Context, o *op) error {
	r.filled.Store(true)
	return r.target.Fill(ctx, o.data, int64(o.raw.offset))
}

// mapBytes implements RDRAM_MAP.
func (r *reservation) mapBytes(_ context.Context, o *op) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.filled.Load() {
		return invalid("a reservation cannot be mapped after a fill")
	}
	bytes, err := r.target.Bytes()
	o.exposeBytes(&r.pinner, bytes)
	return err
}

func (r *reservation) markFailed() { r.failed.Store(true) }

func (r *reservation) commit(ctx context.Context, o *op) error {
	if r.failed.Load() {
		return fmt.Errorf("an earlier operation on the reservation failed: %w", context.Canceled)
	}
	return o.setWritten(r.target.Commit(ctx))
}
