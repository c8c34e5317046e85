package client

import (
	"context"
	"errors"
	"slices"

	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/nodeconn/lookup"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/wire"
	"github.com/remotedram/remotedram/internal/protocol/zarrkey"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/kvstore"
)

// readFrom finishes the reads that the node serves. scratch is space to reuse.
func readFrom(ctx context.Context, s *nodeconn.Session, reads []*read, scratch *[]transport.Piece) error {
	if s.Table != nil {
		if err := readOneSided(ctx, s, reads, scratch); err != nil {
			return err
		}
	}
	// The node loads only so much from its disk before the client has taken that.
	for {
		if finished, err := readByRequest(ctx, s, reads); finished == 0 || err == nil || !errors.Is(err, request.ErrRetry) {
			return err
		}
	}
}

// readOneSided finishes the reads that it can without the node's CPU. All their
// lookups advance together, one round trip a step.
func readOneSided(ctx context.Context, s *nodeconn.Session, reads []*read, scratch *[]transport.Piece) error {
	lease := s.Control.Lease()
	for _, r := range reads {
		if r.step = lookup.Ask; lease.Partitions.Has(r.partition) && !r.mustAsk {
			r.step = r.lookup.Start(s.Table, r.key)
		}
	}
	for {
		pieces, onDevices := (*scratch)[:0], []nodeconn.Extent(nil)
		for _, r := range reads {
			pieces = r.nextPieces(pieces, &onDevices)
		}
		if *scratch = pieces; len(pieces)+len(onDevices) == 0 {
			break
		}
		err := s.Memory.Read(ctx, pieces)
		if clear(pieces); err != nil {
			return s.Fail(ctx, err)
		} else if err := s.Transfer(ctx, nodeconn.FromNode, onDevices); err != nil {
			return err
		}
		for _, r := range reads {
			switch r.step {
			case lookup.Read:
				r.step = r.lookup.Advance()
			case lookup.Found:
				r.step = r.lookup.Confirm()
			}
		}
	}
	// The memory of a node that was frozen or replaced stays readable. Only a
	// lease that holds after the reads shows that it was still current.
	if s.Control.LeaseCovers(lease) {
		for _, r := range reads {
			// The key's policy may have changed since the client's map, and its chunk have been evicted.
			if r.step == lookup.Missing && !r.plan.RequireNonEvictable {
				r.fail(kvstore.ErrNotFound)
			} else if r.step == lookup.Confirmed && r.mayUse(s) {
				if r.done = true; lease.Touches && r.into != intoNothing {
					s.Touch(r.lookup.Use())
				}
			}
			r.oneSided = r.done
		}
	}
	return nil
}

// mayUse reports whether a value that was read one-sided stands without the node's word. Only the
// node may say that one has expired, or that an array may be opened although its metadata will.
func (r *read) mayUse(s *nodeconn.Session) bool {
	if r.info.Expires.IsZero() {
		return true
	} else if r.plan.RequireNonEvictable && zarrkey.OpensArrays(r.key) {
		return false
	}
	return s.Control.NodeClockBefore(r.info.Expires)
}

// nextPieces appends what the read needs from the next round trip.
func (r *read) nextPieces(pieces []transport.Piece, onDevices *[]nodeconn.Extent) []transport.Piece {
	switch r.step {
	case lookup.Read:
		return append(pieces, transport.Piece{Addr: r.lookup.Addr, Buf: r.lookup.Buf})
	case lookup.Found:
		r.resolve(r.lookup.Info())
		if value, _ := r.lookup.Value(); r.devices.canCopy() && r.fill(value, 0) || len(r.spans) == 0 {
			r.step = lookup.Confirmed
			break
		}
		for _, span := range r.spans {
			if span.Addr = r.lookup.ValueAddr(); span.Device != nil {
				*onDevices = append(*onDevices, span)
			} else {
				pieces = append(pieces, transport.Piece{Addr: span.Addr + span.Offset, Buf: span.Buf})
			}
		}
	}
	return pieces
}

// readByRequest asks the node for the reads that are not done. Short results come
// in its replies, or a lone one as cargo. It pins the others, so no writer can disturb their transfer, and it returns how many those were.
func readByRequest(ctx context.Context, s *nodeconn.Session, all []*read) (finished int, moved error) {
	if !slices.ContainsFunc(all, func(r *read) bool { return !r.done }) {
		return 0, nil
	}
	reads, list := make([]*read, 0, len(all)), newRequestList()
	defer list.recycle()
	for _, r := range all {
		if !r.done {
			reads, list.requests = append(reads, r), append(list.requests, r.request(s))
		}
	}
	requests := list.requests
	var cargo *transport.BulkPayload
	if len(reads) == 1 && s.SupportsBulk && reads[0].devices == nil && len(reads[0].dst) > nodeconn.OneSidedInline {
		cargo, reads[0].get.Bulk = &transport.BulkPayload{Bytes: reads[0].dst}, true
	}
	var fetching []*read
	var pins []uint64
	var extents []nodeconn.Extent
	answered, sent, err := s.CallBulk(ctx, cargo, requests, func(i int, reply request.Reply) error {
		r, req := reads[i], &reads[i].get
		if nodeconn.IsRetryable(reply.Err) {
			moved = reply.Err
			return nil
		} else if reply.Err != nil {
			r.fail(reply.Err)
			return nil
		}
		// A value on the disk may be larger than the node's memory, but what is read of it is not.
		offset, length, _ := req.Options.Select(reply.Info.Size, reply.Info.Generation)
		if r.into == intoNew && uint64(length) > s.Control.Info.GetLayout().GetSize() {
			return wire.ErrMalformed
		}
		if r.resolve(reply.Info); reply.Addr != 0 {
			pins, fetching = append(pins, req.Handle), append(fetching, r)
			for _, span := range r.spans {
				span.RemoteBuffer = nodeconn.RemoteBuffer{Handle: req.Handle, Addr: reply.Addr - uint64(offset)}
				extents = append(extents, span)
			}
			return nil
		}
		if r.done = cargo != nil && cargo.Received == len(r.value) || r.fill(reply.Data, uint64(offset)); !r.done {
			return wire.ErrMalformed
		}
		return nil
	})
	if err == nil {
		err = s.Transfer(ctx, nodeconn.FromNode, extents)
	}
	for _, r := range reads[answered:sent] {
		pins = append(pins, r.get.Handle)
	}
	if s.ReleaseHandles(ctx, pins...); err != nil {
		return 0, err
	}
	for _, r := range fetching {
		r.done = true
	}
	return len(fetching), moved
}
