package client

import (
	"context"

	"github.com/remotedram/remotedram/internal/compound"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// stripedReservation is the memory of a [Reservation] that is striped: an ordinary reservation for each piece.
type stripedReservation struct {
	put    *compound.Put
	keys   []string
	pieces []*Reservation
}

// reserveStriped sets the memory of all pieces aside. whole describes the value, and has no memory itself.
func reserveStriped(ctx context.Context, whole *nodeReservation) (*stripedReservation, error) {
	c := whole.client
	whole.began = c.observer.begin()
	put, err := whole.beginStriped(ctx, whole.size)
	if err != nil {
		return nil, err
	}
	r := &stripedReservation{put: put}
	for offset := int64(0); offset < whole.size && err == nil; offset += put.PieceSize() {
		size := min(put.PieceSize(), whole.size-offset)
		err = put.ReservePiece(ctx, size, func(key string, options request.WriteOptions) error {
			piece := nodeReservation{client: c, key: key, options: options, memory: whole.memory, isPiece: true}
			err := piece.reserve(ctx, size)
			if err == nil {
				r.keys, r.pieces = append(r.keys, key), append(r.pieces, &Reservation{remote: piece})
			}
			return err
		})
	}
	if err != nil {
		r.abort()
		return nil, err
	}
	return r, nil
}

// fill sets bytes that lie within the value.
func (r *stripedReservation) fill(ctx context.Context, p []byte, offset int64) error {
	for pieceSize := r.put.PieceSize(); len(p) > 0; {
		n := min(int64(len(p)), pieceSize-offset%pieceSize)
		if err := r.pieces[offset/pieceSize].Fill(ctx, p[:n], offset%pieceSize); err != nil {
			return err
		}
		p, offset = p[n:], offset+n
	}
	return nil
}

// commit stores the pieces and then the value. local has all the value's bytes, unless it is nil.
func (r *stripedReservation) commit(ctx context.Context, whole *nodeReservation, local []byte) (generation kvstore.Generation, err error) {
	defer r.abort()
	if local != nil {
		for _, piece := range r.pieces {
			piece.remote.memory = kvstore.MemoryHost
		}
		err = r.fill(ctx, local, 0)
	}
	if err == nil {
		generation, err = r.put.CommitReserved(ctx, whole.size, r.keys, func(piece int) error {
			_, err := r.pieces[piece].Commit(ctx)
			return err
		})
	}
	whole.report(whole.size, err)
	return generation, err
}

func (r *stripedReservation) abort() {
	for _, piece := range r.pieces {
		piece.Abort()
	}
	r.put.Abort()
}
