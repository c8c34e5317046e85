package client

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/transport/device"
	"github.com/remotedram/remotedram/kvstore"
)

// Writer streams a value of unknown length. Nobody can read any of it before
// Commit. It has no Close, so that a deferred call cannot store half a value:
// defer Abort instead. It is not safe for concurrent use.
//
// While the room that it needs is taken by other transfers, it waits, and keeps
// up to 256 MiB of the value in the client's own memory.
type Writer struct {
	ctx    context.Context
	client *Client
	key    string
	plan   request.WriteOptions
	memory kvstore.MemoryType

	// The first sent bytes are in room, and buffer follows them.
	room   room
	sent   int64
	buffer []byte
	err    error
}

// writerBuffer gathers small writes into fewer transfers.
const writerBuffer = 256 << 10

// NewWriter starts a value for key. ctx bounds all of the writer's calls.
func (c *Client) NewWriter(ctx context.Context, key string, opts ...kvstore.WriteOption) (*Writer, error) {
	w := &Writer{ctx: ctx, client: c, key: key, plan: request.NewWriteOptions(opts...), memory: request.SrcMemory(opts)}
	if err := request.CheckWrite(key, &w.plan); err != nil {
		return nil, err
	}
	w.plan.Meta = bytes.Clone(w.plan.Meta)
	return w, nil
}

// Write implements [io.Writer]. An error aborts the value.
func (w *Writer) Write(p []byte) (int, error) {
	d, err := w.client.dialer.Locate(p, w.memory)
	if err != nil && w.err == nil {
		w.err = err
		w.room.abort(w.ctx)
	}
	if len(w.buffer)+len(p) > writerBuffer || d != nil {
		w.flush()
	}
	if len(p) >= writerBuffer || d != nil {
		w.send(p, d)
	} else if w.err == nil {
		w.buffer = append(w.buffer, p...)
	}
	if w.err != nil {
		return 0, w.err
	}
	return len(p), nil
}

func (w *Writer) flush() {
	w.send(w.buffer, nil)
	w.buffer = w.buffer[:0]
}

func (w *Writer) send(p []byte, d *device.Device) {
	if w.err != nil || len(p) == 0 {
		return
	}
	end := w.sent + int64(len(p))
	w.err = w.enlarge(end)
	if isBusy(w.err) && w.room.session != nil {
		w.err = w.enlargeLater(end, w.err)
	}
	if w.err == nil {
		w.err = w.room.write(w.ctx, p, d, w.sent)
	}
	if w.sent = end; w.err != nil {
		w.room.abort(w.ctx)
	}
}

// enlarge makes room for the first end bytes. Growing by half keeps the node's copying in
// proportion. Near the end of its memory, it asks for less and less, down to what is needed.
func (w *Writer) enlarge(end int64) error {
	for spare := end / 2; end > w.room.size; spare /= 4 {
		if spare < writerBuffer {
			spare = 0
		}
		err := w.grow(end + spare)
		if spare == 0 || !errors.Is(err, kvstore.ErrFull) && !errors.Is(err, kvstore.ErrTooLarge) {
			return err
		}
	}
	return nil
}

func (w *Writer) grow(size int64) (err error) {
	if w.room.session == nil {
		w.room, err = w.client.reserve(w.ctx, w.key, size, w.plan)
		return err
	}
	reply, err := w.room.session.Do(w.ctx, &request.Grow{Handle: w.room.Handle, Size: uint64(size)}, w.room.Handle)
	if err == nil {
		w.room.Addr, w.room.size = reply.Addr, size
	}
	return err
}

// ReadAt implements [io.ReaderAt] on what has been written so far. p must be the host's memory. An error from the node aborts the value.
func (w *Writer) ReadAt(p []byte, offset int64) (int, error) {
	if offset < 0 {
		return 0, fmt.Errorf("read at offset %d: %w", offset, kvstore.ErrOutOfRange)
	} else if len(p) > 0 {
		if err := device.CheckHost(p); err != nil {
			return 0, err
		}
	}
	w.flush()
	n := int(min(int64(len(p)), max(w.sent-offset, 0)))
	if w.err == nil && n > 0 {
		w.err = w.room.session.Transfer(w.ctx, nodeconn.FromNode, []nodeconn.Extent{{RemoteBuffer: w.room.RemoteBuffer, Offset: uint64(offset), Buf: p[:n]}})
	}
	if w.err != nil {
		w.room.abort(w.ctx)
		return 0, w.err
	} else if n < len(p) {
		return n, io.EOF
	}
	return n, nil
}

// Commit stores what was written and returns its generation. The writer is over,
// whatever the result.
func (w *Writer) Commit() (kvstore.Generation, error) {
	defer w.Abort()
	if w.err == nil && w.room.session == nil {
		return w.client.writeOne(w.ctx, newPut(w.key, w.plan, w.buffer))
	}
	if w.flush(); w.err != nil {
		return kvstore.Generation{}, w.err
	}
	return w.room.commit(w.ctx, w.sent)
}

// Abort drops what was written. After Commit or Abort it does nothing.
func (w *Writer) Abort() {
	w.room.abort(context.WithoutCancel(w.ctx))
	w.buffer, w.err = nil, kvstore.ErrClosed
}
