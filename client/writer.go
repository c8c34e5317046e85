package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/remotedram/remotedram/internal/compound"
	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/transport/device"
	"github.com/remotedram/remotedram/kvstore"
)

// Writer streams a value of unknown length. Nobody can read any of it before
// Commit. It has no Close, so that a deferred call cannot store half a value:
// defer Abort instead. It is not safe for concurrent use.
//
// While the memory that it needs is taken by other transfers, it waits, and keeps
// up to 256 MiB of the value in the client's own memory.
//
// A value that grows long is striped from then on, through up to 64 MiB of buffers.
type Writer struct {
	ctx context.Context
	// The value's first sent bytes are in remote, and buffer has those that follow. A value that never outgrows the
	// buffer needs no reservation, and is stored by a plain put.
	remote nodeReservation
	sent   int64
	buffer []byte
	// threshold is the length above which the value is striped, or 0 until that has been looked up.
	threshold int64
	// If the value is striped, stream has all its bytes, which sent then counts.
	striped *compound.Put
	stream  *compound.Stream
	// spool has all the bytes instead if the client is on the fallback.
	spool *spool
	// err is the first failure. Every later call returns it.
	err error
}

// writerBuffer gathers small writes into fewer transfers.
const writerBuffer = 256 << 10

// NewWriter starts a value for key. ctx bounds all of the writer's calls.
func (c *Client) NewWriter(ctx context.Context, key string, opts ...kvstore.WriteOption) (*Writer, error) {
	r, err := c.newReservation(key, opts)
	if err != nil {
		return nil, err
	}
	w := &Writer{ctx: ctx, remote: r}
	if size := request.ExpectedSize(opts); size > writerBuffer {
		err = w.expect(size)
		if c.fallback.takes(err) {
			w.spool, err = new(spool), r.checkEarly(ctx, size)
		}
	}
	if err != nil {
		return nil, err
	}
	return w, nil
}

// expect prepares for a value of a known size, and fails if that cannot be stored.
func (w *Writer) expect(size int64) error {
	stripes, err := w.remote.client.stripes(w.ctx, w.remote.key, size, &w.remote.options)
	if err != nil {
		return err
	} else if stripes {
		return w.beginStriping(size)
	}
	w.threshold = size
	return w.remote.reserve(w.ctx, size)
}

// stripeIfLong changes over to stripes if the value is too long to stay whole at a length.
func (w *Writer) stripeIfLong(length int64) error {
	c := w.remote.client
	if w.striped != nil || !c.mayStripe(length, &w.remote.options) {
		return nil
	}
	if w.threshold == 0 {
		sizes, err := c.stripeSizesOf(w.ctx, w.remote.key)
		if err != nil {
			return err
		}
		w.threshold = sizes.streamThreshold
	}
	if length <= w.threshold {
		return nil
	}
	return w.beginStriping(length)
}

// beginStriping moves what has been written so far into pieces. The value will have at least size bytes.
func (w *Writer) beginStriping(size int64) (err error) {
	defer w.remote.Release(w.ctx)
	if w.remote.Session == nil {
		w.remote.began = w.remote.client.observer.begin()
	}
	w.striped, err = w.remote.beginStriped(w.ctx, size)
	if err != nil {
		return err
	}
	w.stream = w.striped.NewStream(w.ctx)
	err = w.stream.Append(w.sent, func(dst []byte, offset int64) error {
		return w.remote.Transfer(w.ctx, nodeconn.FromNode, offset, dst, nil)
	})
	if err == nil {
		_, err = w.stream.Write(w.buffer)
	}
	w.sent, w.buffer = w.sent+int64(len(w.buffer)), nil
	return err
}

// Write implements [io.Writer]. An error aborts the value.
func (w *Writer) Write(p []byte) (int, error) {
	d, err := w.remote.client.dialer.Locate(p, w.remote.memory)
	w.err = cmp.Or(w.err, err)
	if w.err == nil && w.spool == nil {
		buffer, sent := w.buffer, w.sent
		w.appendRemote(p, d)
		w.spoolIfOutOfRange(buffer, sent)
	}
	if w.spool != nil {
		w.appendSpooled(p, d)
	}
	if w.err != nil {
		w.release()
		return 0, w.err
	}
	return len(p), nil
}

// appendRemote adds p to a value whose bytes go to the nodes. A failure is left in w.err.
func (w *Writer) appendRemote(p []byte, d *device.Device) {
	w.err = w.stripeIfLong(w.sent + int64(len(w.buffer)+len(p)))
	if w.err == nil && w.striped != nil {
		w.sent += int64(len(p))
		w.err = w.stream.Append(int64(len(p)), func(dst []byte, offset int64) error { return deviceMemory{d}.Drain(dst, p[offset:]) })
	} else {
		w.appendWhole(p, d)
	}
}

// appendWhole adds p to a value that is not striped. A failure is left in w.err.
func (w *Writer) appendWhole(p []byte, d *device.Device) {
	// A device's bytes, and a write that would fill the buffer by itself, go straight to the node.
	if len(w.buffer)+len(p) > writerBuffer || d != nil {
		w.flush()
	}
	if len(p) >= writerBuffer || d != nil {
		w.send(p, d)
	} else if w.err == nil {
		w.buffer = append(w.buffer, p...)
	}
}

// flush sends the buffered bytes to the node.
func (w *Writer) flush() {
	w.send(w.buffer, nil)
	w.buffer = w.buffer[:0]
}

// send appends p to the bytes on the node. A failure is left in w.err, and ends the reservation.
func (w *Writer) send(p []byte, d *device.Device) {
	if w.err != nil || len(p) == 0 {
		return
	}
	end := w.sent + int64(len(p))
	w.err = w.enlarge(end)
	if isBusy(w.err) && w.remote.Session != nil {
		w.err = w.enlargeAfterBusy(end, w.err)
	}
	if w.err == nil {
		w.err = w.remote.write(w.ctx, p, d, w.sent)
	}
	w.sent = end
	if w.err != nil {
		w.remote.Release(w.ctx)
	}
}

// enlarge makes sure that the reservation has at least end bytes. It asks for half as much again, which keeps the node's
// copying in proportion to the value. If the node is nearly full, it asks for less and less, down to what is needed.
func (w *Writer) enlarge(end int64) error {
	spare := end / 2
	if w.threshold > 0 {
		spare = min(spare, w.threshold-end)
	}
	for ; end > w.remote.size; spare /= 4 {
		if spare < writerBuffer {
			spare = 0
		}
		err := w.remote.grow(w.ctx, end+spare)
		if spare == 0 || !errors.Is(err, kvstore.ErrFull) && !errors.Is(err, kvstore.ErrTooLarge) {
			return err
		}
	}
	return nil
}

// enlargeAfterBusy finishes an enlarge that was refused as busy. It withdraws what was sent, waits for a new
// reservation and sends that again, unless too much was sent for that.
func (w *Writer) enlargeAfterBusy(end int64, refusal error) error {
	if w.sent > maxWithdrawn {
		return w.remote.client.writes.busy.repeat(w.ctx, refusal, func() error { return w.enlarge(end) })
	}
	sent, err := w.remote.withdraw(w.ctx, w.sent)
	if err != nil {
		return err
	}
	w.remote.size = 0 // so that enlarge makes a new reservation
	if err := w.enlarge(end); err != nil {
		return err
	}
	return w.remote.write(w.ctx, sent, nil, 0)
}

// ReadAt implements [io.ReaderAt] on what has been written so far. p must be the host's memory. An error from the node
// aborts the value.
func (w *Writer) ReadAt(p []byte, offset int64) (int, error) {
	if offset < 0 {
		return 0, fmt.Errorf("read at offset %d: %w", offset, kvstore.ErrOutOfRange)
	} else if len(p) > 0 {
		if err := device.CheckHost(p); err != nil {
			return 0, err
		}
	}
	if w.err == nil && w.spool == nil {
		buffer, sent := w.buffer, w.sent
		w.flush()
		w.spoolIfOutOfRange(buffer, sent)
	}
	if w.spool != nil {
		return w.spool.ReadAt(p, offset)
	}
	n := int(min(int64(len(p)), max(w.sent-offset, 0)))
	if w.err == nil && n > 0 && w.striped != nil {
		w.err = w.stream.ReadBack(p[:n], offset)
	} else if w.err == nil && n > 0 {
		w.err = w.remote.Transfer(w.ctx, nodeconn.FromNode, offset, p[:n], nil)
	}
	if w.err != nil {
		w.release()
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
	if w.spool != nil {
		return w.commitSpooled()
	} else if w.err == nil && w.striped != nil {
		return w.commitStriped()
	} else if w.err == nil && w.remote.Session == nil {
		return w.remote.client.writeOne(w.ctx, newPut(w.remote.key, w.remote.options, w.buffer))
	}
	w.flush()
	if w.err != nil {
		return kvstore.Generation{}, w.err
	}
	return w.remote.commit(w.ctx, w.sent)
}

func (w *Writer) commitStriped() (generation kvstore.Generation, _ error) {
	layout, err := w.stream.Finish()
	if err == nil {
		generation, err = w.striped.Commit(w.ctx, layout)
	}
	w.remote.report(w.sent, err)
	return generation, err
}

// release gives back the memory that the value takes on the nodes, or in the spool.
func (w *Writer) release() {
	w.spool.close()
	w.spool = nil
	w.remote.Release(w.ctx)
	if w.striped != nil {
		w.stream.Abort()
		w.striped.Abort()
	}
}

// Abort drops what was written. After Commit or Abort it does nothing.
func (w *Writer) Abort() {
	w.remote.Release(context.WithoutCancel(w.ctx))
	w.release()
	w.buffer, w.err = nil, kvstore.ErrClosed
}
