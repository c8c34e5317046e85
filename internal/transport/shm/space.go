package shm

import (
	"context"

	"github.com/remotedram/remotedram/internal/protocol/layout"
	"github.com/remotedram/remotedram/internal/transport"
)

// space is the node's memory as the client's CPU sees it. It is mapped twice, so that a stray write through a read-only
// view faults instead of corrupting a value.
type space struct {
	readOnly, writable []byte
}

// cancelCheckBytes is the number of bytes that are copied between checks for cancellation.
const cancelCheckBytes = 32 << 20

// Slice implements [transport.Mapped].
func (s *space) Slice(addr, length uint64, writable bool) ([]byte, error) {
	b := s.readOnly
	if writable {
		b = s.writable
	}
	if addr > uint64(len(b)) || length > uint64(len(b))-addr {
		return nil, transport.ErrOutside
	}
	return b[addr:][:length:length], nil
}

// Read implements [transport.Memory].
func (s *space) Read(ctx context.Context, pieces []transport.Piece) error {
	if len(pieces) != 1 || len(pieces[0].Buf) > cancelCheckBytes {
		return s.transfer(ctx, pieces, false)
	}
	// This is the fast path for a single piece, as in every small get. After an error from is nil, so nothing is
	// copied.
	from, err := s.Slice(pieces[0].Addr, uint64(len(pieces[0].Buf)), false)
	copyOut(pieces[0].Buf, from)
	layout.Fence()
	return err
}

// transfer copies the pieces in one direction. It ends with a memory barrier, which orders these copies before the
// caller's next read or its commit request.
func (s *space) transfer(ctx context.Context, pieces []transport.Piece, write bool) error {
	defer layout.Fence()
	unchecked := 0
	for _, piece := range pieces {
		from, err := s.Slice(piece.Addr, uint64(len(piece.Buf)), write)
		if err != nil {
			return err
		}
		to := piece.Buf
		if write {
			from, to = to, from
		}
		for len(from) > 0 {
			if unchecked >= cancelCheckBytes {
				if err := ctx.Err(); err != nil {
					return err
				}
				unchecked = 0
			}
			n := min(len(from), cancelCheckBytes)
			if write {
				copyIn(to, from[:n])
			} else {
				copyOut(to, from[:n])
			}
			from, to = from[n:], to[n:]
			unchecked += n
		}
	}
	return nil
}
