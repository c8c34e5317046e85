package compound

import (
	"context"
	"io"

	"github.com/remotedram/remotedram/kvstore"
)

// ReadAhead is an [io.ReaderAt] for a caller that reads a value in order, a little at a time. Each such read would use only
// one node. So once a read follows the one before, it fetches the next pieces from all nodes into buffers of its own.
//
// It is not safe for concurrent use.
type ReadAhead struct {
	// source is safe for concurrent use, and fills the host's memory. No read goes past end.
	source    io.ReaderAt
	end       int64
	pieceSize int64
	window    int

	// next is where the last read has ended, or -1. fetches are under way or done, in order, from that offset on.
	next    int64
	fetches []*fetch
	spare   [][]byte
}

// fetch is the read of the rest of one piece. Its goroutine closes done.
type fetch struct {
	offset int64
	buffer []byte
	err    error
	done   chan struct{}
}

// NewReadAhead returns a reader of the first end bytes of source, whose pieces have pieceSize bytes.
func NewReadAhead(ctx context.Context, s Store, source io.ReaderAt, pieceSize, end int64) *ReadAhead {
	return &ReadAhead{source: source, end: end, pieceSize: pieceSize, window: windowOf(ctx, s), next: -1}
}

// ReadAt fills p, which must be the host's memory and lie before the end.
func (r *ReadAhead) ReadAt(p []byte, offset int64) (int, error) {
	follows := offset == r.next
	r.next = offset + int64(len(p))
	if !follows || int64(len(p)) >= int64(r.window)*r.pieceSize {
		r.Discard()
		return r.source.ReadAt(p, offset)
	}
	for n := 0; n < len(p); {
		r.fillWindow(offset + int64(n))
		f := r.fetches[0]
		<-f.done
		if f.err != nil {
			r.Discard()
			r.next = -1
			return n, f.err
		}
		rest := f.buffer[offset+int64(n)-f.offset:]
		copied := copy(p[n:], rest)
		n += copied
		if copied == len(rest) {
			r.fetches, r.spare = r.fetches[1:], append(r.spare, f.buffer)
		}
	}
	return len(p), nil
}

// fillWindow starts fetches until a window of them is under way. If there is none, they start at offset.
func (r *ReadAhead) fillWindow(offset int64) {
	if n := len(r.fetches); n > 0 {
		offset = r.fetches[n-1].offset + int64(len(r.fetches[n-1].buffer))
	}
	for len(r.fetches) < r.window && offset < r.end {
		size := min(r.pieceSize-offset%r.pieceSize, r.end-offset)
		f := &fetch{offset: offset, buffer: r.buffer(size), done: make(chan struct{})}
		go func() {
			defer close(f.done)
			_, f.err = r.source.ReadAt(f.buffer, f.offset)
		}()
		r.fetches, offset = append(r.fetches, f), offset+size
	}
}

// buffer returns one of size bytes, and reuses a spare one if that is long enough.
func (r *ReadAhead) buffer(size int64) []byte {
	for len(r.spare) > 0 {
		last := r.spare[len(r.spare)-1]
		r.spare = r.spare[:len(r.spare)-1]
		if int64(cap(last)) >= size {
			return last[:size]
		}
	}
	return make([]byte, size)
}

// Discard waits for the fetches that are under way, and forgets them.
func (r *ReadAhead) Discard() {
	for _, f := range r.fetches {
		<-f.done
		r.spare = append(r.spare, f.buffer)
	}
	r.fetches = nil
}

// pieceReader is an [io.ReaderAt] on a layout, for reads that lie within the value.
type pieceReader struct {
	ctx    context.Context
	store  Store
	owner  string
	layout *Layout
	how    Read
}

func (r pieceReader) ReadAt(p []byte, offset int64) (int, error) {
	reads := r.layout.AppendReads(nil, r.owner, []kvstore.Part{{Offset: offset, Buf: p}}, r.how)
	if err := ReadPieces(r.ctx, r.store, reads); err != nil {
		return 0, err
	}
	return len(p), nil
}
