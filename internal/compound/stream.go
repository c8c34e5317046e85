package compound

import (
	"context"
	"io"
	"sync"

	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/kvstore"
)

// maxWindow bounds the pieces that one stream or [ReadAhead] has under way, and so its memory.
const maxWindow = 16

// windowOf returns how many pieces keep the links of all nodes busy.
func windowOf(ctx context.Context, s Store) int {
	m, err := s.Map(ctx)
	if err != nil {
		return 1 // The transfer will report the error.
	}
	return min(4*len(m.Members), maxWindow)
}

// Stream writes a value of unknown length as pieces, several at a time, from buffers of its own. It is not safe for
// concurrent use. It must be ended with [Stream.Finish] or [Stream.Abort].
type Stream struct {
	ctx    context.Context
	cancel context.CancelCauseFunc
	upload *Upload
	// buffer has the start of the next piece. idle has the other buffers, of which nil ones are yet to be allocated.
	buffer []byte
	idle   chan []byte
	size   int64
	// numbers has a place for each piece's number, which its goroutine fills. sending waits for those goroutines.
	numbers []*uint64
	sending sync.WaitGroup
}

// NewStream starts a value. ctx bounds all of the stream's calls.
func (u *Upload) NewStream(ctx context.Context) *Stream {
	s := &Stream{upload: u, idle: make(chan []byte, windowOf(ctx, u.store))}
	s.ctx, s.cancel = context.WithCancelCause(ctx)
	for range cap(s.idle) {
		s.idle <- nil
	}
	return s
}

// Write appends p, which is the host's memory.
func (s *Stream) Write(p []byte) (int, error) {
	err := s.Append(int64(len(p)), func(dst []byte, offset int64) error {
		copy(dst, p[offset:])
		return nil
	})
	if err != nil {
		return 0, err
	}
	return len(p), nil
}

// Append appends size bytes, which fill copies into the stream's buffers from an offset among them. It may return the
// error of an earlier piece. After an error the stream is of no more use.
func (s *Stream) Append(size int64, fill func(dst []byte, offset int64) error) error {
	pieceSize := s.upload.pieceSize
	for offset := int64(0); offset < size && s.ctx.Err() == nil; {
		if s.buffer == nil {
			s.takeBuffer()
		}
		n := min(size-offset, pieceSize-int64(len(s.buffer)))
		room := s.buffer[len(s.buffer):][:n]
		if err := fill(room, offset); err != nil {
			s.cancel(err)
		}
		s.buffer, s.size, offset = s.buffer[:len(s.buffer)+len(room)], s.size+n, offset+n
		if int64(len(s.buffer)) == pieceSize {
			s.send()
		}
	}
	return context.Cause(s.ctx)
}

// takeBuffer waits until fewer than a window of pieces are under way.
func (s *Stream) takeBuffer() {
	s.buffer = <-s.idle
	if s.buffer == nil {
		s.buffer = make([]byte, 0, s.upload.pieceSize)
	}
}

// send starts to store the buffer as the next piece.
func (s *Stream) send() {
	if len(s.numbers) == maxPieces {
		s.cancel(errTooManyPieces)
	}
	piece, number := s.buffer, new(uint64)
	s.buffer, s.numbers = nil, append(s.numbers, number)
	s.sending.Go(func() {
		writes := []Write{{Parts: [][]byte{piece}, Memory: kvstore.MemoryHost}}
		if err := s.upload.write(s.ctx, hidden.Piece, writes); err != nil {
			s.cancel(err)
		}
		*number = hidden.NameOf(writes[0].Key).Number
		s.idle <- piece[:0]
	})
}

// stored waits for the pieces that are under way, and returns the layout of all that have been sent.
func (s *Stream) stored() (Layout, error) {
	s.sending.Wait()
	l := Layout{Size: s.size - int64(len(s.buffer)), PieceSize: s.upload.pieceSize, ID: s.upload.id}
	for _, number := range s.numbers {
		l.Numbers = append(l.Numbers, *number)
	}
	return l, context.Cause(s.ctx)
}

// ReadBack fills p, which is the host's memory, with bytes that have been appended.
func (s *Stream) ReadBack(p []byte, offset int64) error {
	l, err := s.stored()
	if err != nil {
		return err
	}
	fromPieces := min(int64(len(p)), max(l.Size-offset, 0))
	copy(p[fromPieces:], s.buffer[max(offset-l.Size, 0):])
	parts := []kvstore.Part{{Offset: offset, Buf: p[:fromPieces]}}
	return ReadPieces(s.ctx, s.upload.store, l.AppendReads(nil, s.upload.owner, parts, Read{Memory: kvstore.MemoryHost}))
}

// Finish stores the last piece, and returns the value's layout.
func (s *Stream) Finish() (Layout, error) {
	defer s.Abort()
	if len(s.buffer) > 0 {
		s.send()
	}
	return s.stored()
}

// Abort stops the pieces that are under way. It may be repeated.
func (s *Stream) Abort() {
	s.cancel(kvstore.ErrClosed)
	s.sending.Wait()
}

// WriteFrom stores all that r has as one value.
func (u *Upload) WriteFrom(ctx context.Context, r io.Reader) (Layout, error) {
	s := u.NewStream(ctx)
	defer s.Abort()
	// The wrapper hides WriteTo, which may copy in small pieces.
	if _, err := io.CopyBuffer(s, struct{ io.Reader }{r}, make([]byte, min(u.pieceSize, 1<<20))); err != nil {
		return Layout{}, err
	}
	return s.Finish()
}
