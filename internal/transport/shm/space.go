package shm

import (
	"context"

	"github.com/remotedram/remotedram/internal/protocol/layout"
	"github.com/remotedram/remotedram/internal/transport"
)

// space is the node's memory, mapped twice so that a write through a view faults.
type space struct {
	readOnly, writable []byte
}

// cancelBytes is how much is copied between looks at the context.
const cancelBytes = 32 << 20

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
	if len(pieces) != 1 || len(pieces[0].Buf) > cancelBytes {
		return s.transfer(ctx, pieces, false)
	}
	from, err := s.Slice(pieces[0].Addr, uint64(len(pieces[0].Buf)), false)
	copyOut(pieces[0].Buf, from)
	layout.Fence()
	return err
}

// Write implements [transport.Memory].
func (s *space) Write(ctx context.Context, pieces []transport.Piece) error {
	return s.transfer(ctx, pieces, true)
}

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
			if unchecked >= cancelBytes {
				if err := ctx.Err(); err != nil {
					return err
				}
				unchecked = 0
			}
			n := min(len(from), cancelBytes)
			if write {
				copy(to, from[:n])
			} else {
				copyOut(to, from[:n])
			}
			from, to, unchecked = from[n:], to[n:], unchecked+n
		}
	}
	return nil
}
