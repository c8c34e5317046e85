package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/stable"
	"github.com/remotedram/remotedram/internal/transport/device"
	"github.com/remotedram/remotedram/kvstore"
)

// On the fallback a Writer or a Reservation keeps its bytes in the client, and its commit is a plain put. So it can stay open
// for any time, and outlasts the restart of every node.

// checkSize refuses a value that the whole cluster could not store, before the client sets anything aside for it.
func (f *fallback) checkSize(size int64) error {
	limit := f.router.current.Load().view().capacity()
	if limit > 0 && size > limit {
		return fmt.Errorf("%w: a value of %d bytes; the limit is the cluster's capacity of %d", kvstore.ErrTooLarge, size, limit)
	}
	return nil
}

// checkEarly fails if a value's size or its condition would fail its commit now.
func (r *nodeReservation) checkEarly(ctx context.Context, size int64) error {
	f := &r.client.fallback
	err := f.checkSize(size)
	if err != nil || r.options.Condition == request.ConditionNone {
		return err
	}
	stat := read{readRequest: readRequest{key: r.key, into: intoNothing}}
	wantsValue := r.options.Condition == request.ConditionGeneration
	stat.options.MustMatch, stat.options.Match = wantsValue, r.options.Generation
	f.read(ctx, &stat)
	isMissing := errors.Is(stat.err, kvstore.ErrNotFound)
	switch {
	case stat.err != nil && !isMissing:
		return stat.err
	case isMissing == wantsValue:
		return kvstore.ErrConflict
	default:
		return nil
	}
}

// putStaged stores the bytes that the client has kept, by whichever way it has to the cluster by now.
func (r *nodeReservation) putStaged(ctx context.Context, value []byte) (kvstore.Generation, error) {
	return r.client.writeOne(ctx, newPut(r.key, r.options, value))
}

// reserveStaged is [Client.Reserve] on the fallback.
func reserveStaged(ctx context.Context, remote nodeReservation, size int64) (*Reservation, error) {
	if err := remote.checkEarly(ctx, size); err != nil {
		return nil, err
	}
	mapping, err := memory.Anonymous(int(size))
	if err != nil {
		return nil, err
	}
	remote.size = size
	return &Reservation{remote: remote, staged: mapping, bytes: mapping.Bytes}, nil
}

// dropStaged frees the memory of a reservation on the fallback, if it has any. r.mu must be held.
func (r *Reservation) dropStaged() {
	if r.staged != nil {
		_ = r.staged.Close() // Unmapping a whole mapping does not fail.
		r.staged, r.bytes = nil, nil
	}
}

// maxSpooledInMemory is the most bytes that a spool keeps on the heap.
const maxSpooledInMemory = 64 << 20

// spool has the bytes of a Writer on the fallback. Those of a long value go to a temporary file, which has no name.
type spool struct {
	// The value's first inFile bytes are in file, and tail has those that follow.
	file   *os.File
	inFile int64
	tail   []byte
}

// spoolIfOutOfRange starts the spool if the writer has just failed because the client is out of range. buffer and sent are what the
// writer had before that step. It cannot go on if a node has some of its bytes.
func (w *Writer) spoolIfOutOfRange(buffer []byte, sent int64) {
	if sent > 0 || !w.remote.client.fallback.takes(w.err) {
		return
	}
	w.release()
	*w = Writer{ctx: w.ctx, remote: w.remote, spool: &spool{tail: buffer}}
}

// appendSpooled adds p, which is on the device d or else on the host. A failure is left in w.err.
func (w *Writer) appendSpooled(p []byte, d *device.Device) {
	if w.err == nil {
		w.err = w.remote.client.fallback.checkSize(w.spool.size() + int64(len(p)))
	}
	for part := range slices.Chunk(p, stable.PartSize) {
		if w.err == nil {
			w.err = cmp.Or(w.ctx.Err(), w.spool.append(part, d))
		}
	}
}

// commitSpooled stores the spool's bytes.
func (w *Writer) commitSpooled() (none kvstore.Generation, _ error) {
	s := w.spool
	if s.file == nil {
		return w.remote.putStaged(w.ctx, s.tail)
	}
	if err := s.spill(); err != nil {
		return none, err
	}
	value, err := unix.Mmap(int(s.file.Fd()), 0, int(s.inFile), unix.PROT_READ, unix.MAP_SHARED)
	if err != nil {
		return none, fmt.Errorf("map the writer's temporary file: %w", err)
	}
	defer func() { _ = unix.Munmap(value) }() // Unmapping a whole mapping does not fail.
	return w.remote.putStaged(w.ctx, value)
}

func (s *spool) size() int64 { return s.inFile + int64(len(s.tail)) }

func (s *spool) append(p []byte, d *device.Device) error {
	if len(s.tail)+len(p) > maxSpooledInMemory {
		if err := s.spill(); err != nil {
			return err
		}
	}
	start := len(s.tail)
	s.tail = slices.Grow(s.tail, len(p))[:start+len(p)]
	return deviceMemory{d}.Drain(s.tail[start:], p)
}

// spill moves the tail to the file.
func (s *spool) spill() (err error) {
	if s.file == nil {
		s.file, err = os.CreateTemp("", "rdram-writer-")
		if err == nil {
			err = os.Remove(s.file.Name())
		}
	}
	if err == nil {
		_, err = s.file.Write(s.tail)
	}
	if err != nil {
		return fmt.Errorf("keep a long value in a temporary file until its commit; see TMPDIR: %w", err)
	}
	s.inFile, s.tail = s.size(), s.tail[:0]
	return nil
}

// ReadAt implements [io.ReaderAt], for an offset that is not negative.
func (s *spool) ReadAt(p []byte, offset int64) (n int, err error) {
	if offset < s.inFile {
		n, err = s.file.ReadAt(p[:min(int64(len(p)), s.inFile-offset)], offset)
		if err != nil {
			return n, err
		}
	}
	n += copy(p[n:], s.tail[min(max(offset-s.inFile, 0), int64(len(s.tail))):])
	if n < len(p) {
		return n, io.EOF
	}
	return n, nil
}

// close frees the spool. It accepts nil.
func (s *spool) close() {
	if s != nil && s.file != nil {
		_ = s.file.Close() // Nothing is read from it any more.
	}
}
