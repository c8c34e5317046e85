package client

import (
	"context"

	"github.com/remotedram/remotedram/internal/lookup"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/wire"
	"github.com/remotedram/remotedram/kvstore"
)

// readOneSided finishes the reads that it can without the node's CPU. All their
// lookups advance together, one round trip a step.
func (s *session) readOneSided(ctx context.Context, g *readGroup) error {
	for i := range g.reads {
		r := &g.reads[i]
		if r.step = lookup.Ask; !r.done {
			r.step = r.lookup.Start(s.table, r.key)
		}
	}
	for {
		g.pieces = g.pieces[:0]
		for i := range g.reads {
			g.pieces = g.reads[i].nextPieces(g.pieces)
		}
		if len(g.pieces) == 0 {
			break
		}
		err := s.memory.Read(ctx, g.pieces)
		if clear(g.pieces); err != nil {
			return s.failed(ctx, err)
		}
		for i := range g.reads {
			switch r := &g.reads[i]; r.step {
			case lookup.Read:
				r.step = r.lookup.Advance()
			case lookup.Found:
				r.step = r.lookup.Confirm()
			}
		}
	}
	// The memory of a node that was frozen or replaced stays readable. Only a
	// lease that holds after the reads shows that it was still current.
	if s.control.Leased() {
		for i := range g.reads {
			if r := &g.reads[i]; r.step == lookup.Missing {
				r.fail(kvstore.ErrNotFound)
			} else if r.step == lookup.Confirmed {
				r.done = true
			}
		}
	}
	return nil
}

// nextPieces appends what the read needs from the next round trip.
func (r *read) nextPieces(pieces []transport.Piece) []transport.Piece {
	switch r.step {
	case lookup.Read:
		return append(pieces, transport.Piece{Addr: r.lookup.Addr, Buf: r.lookup.Buf})
	case lookup.Found:
		r.resolve(r.lookup.Info())
		if value, _ := r.lookup.Value(); r.fill(value, 0) {
			r.step = lookup.Confirmed
			break
		}
		for _, span := range r.spans {
			pieces = append(pieces, transport.Piece{Addr: r.lookup.ValueAddr() + span.Addr, Buf: span.Buf})
		}
	}
	return pieces
}

// readByRequest asks the node for the reads that are not done. Short results come
// in its replies. It pins the others, so no writer can disturb their transfer.
func (s *session) readByRequest(ctx context.Context, g *readGroup) error {
	var reads []*read
	var requests []wire.Request
	for i := range g.reads {
		if r := &g.reads[i]; !r.done {
			reads, requests = append(reads, r), append(requests, r.request(s))
		}
	}
	if len(reads) == 0 {
		return nil
	}
	var pins []uint64
	var extents []extent
	answered, sent, err := s.call(ctx, requests, func(i int, reply wire.Reply) error {
		r, request := reads[i], &requests[i]
		if reply.Err != nil {
			r.fail(reply.Err)
			return nil
		}
		if uint64(reply.Info.Size) > s.control.Info.GetLayout().GetSize() {
			return wire.ErrMalformed
		}
		if r.resolve(reply.Info); reply.Addr != 0 {
			pins = append(pins, request.Handle)
			for _, span := range r.spans {
				extents = append(extents, extent{held{request.Handle, reply.Addr}, span.Addr, span.Buf})
			}
			return nil
		}
		offset, _, _ := request.Read.Select(reply.Info.Size, reply.Info.Generation)
		if r.done = r.fill(reply.Data, uint64(offset)); !r.done {
			return wire.ErrMalformed
		}
		return nil
	})
	if err == nil {
		err = s.transfer(ctx, wire.OpRead, extents)
	}
	for _, request := range requests[answered:sent] {
		pins = append(pins, request.Handle)
	}
	if s.drop(ctx, pins...); err != nil {
		return err
	}
	for _, r := range reads {
		r.done = true
	}
	return nil
}
