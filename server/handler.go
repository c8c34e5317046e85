package server

import (
	"errors"
	"fmt"

	"github.com/remotedram/remotedram/internal/engine"
	"github.com/remotedram/remotedram/internal/partition"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/wire"
	"github.com/remotedram/remotedram/kvstore"
)

// handler runs one session's requests, whatever their path. One goroutine uses it.
type handler struct {
	node *Node
	// mapped is whether what this session holds may come to be quarantined.
	mapped  bool
	holds   map[uint64]*hold
	parking parking

	// The frame being answered, its writes that must wait, and space to build a listing in.
	replies []byte
	waiting []*write
	entries []byte
}

// errNoRoom leaves a request, which has had no effect, for the client's next frame.
var errNoRoom = fmt.Errorf("%w: a reply would not fit in a frame", wire.ErrMalformed)

// handle is a [transport.Handler].
func (h *handler) handle(frame, replies []byte) ([]byte, transport.Later, error) {
	h.replies, h.waiting = replies, nil
	for len(frame) > 0 && cap(h.replies)-len(h.replies)-len(h.waiting)*bareReply >= wire.Overhead {
		var request wire.Request
		var err error
		if frame, err = request.Decode(frame); err == nil && request.Op == wire.OpCollect && len(h.replies)+len(h.waiting) == 0 {
			if answer := h.parking.collect(request.Handle); answer != nil {
				return append(replies, answer...), nil, nil
			}
			err = errHandle
		} else if err == nil {
			err = h.run(&request)
		}
		if errors.Is(err, errNoRoom) && len(h.replies)+len(h.waiting) > 0 {
			break
		} else if err != nil {
			for _, w := range h.waiting {
				h.node.abandon(w)
			}
			return nil, nil, err
		}
	}
	if len(h.waiting) > 0 {
		return nil, h.later(), nil
	}
	return h.replies, nil, nil
}

// room returns the most Data that the next reply can have.
func (h *handler) room() uint64 { return uint64(cap(h.replies) - len(h.replies) - wire.Overhead) }

func (h *handler) reply(r wire.Reply) { h.replies = r.Append(h.replies) }

// run answers one request. Its error is the client's fault, not the request's result.
func (h *handler) run(r *wire.Request) error {
	switch {
	case r.Op == wire.OpPut, r.Op == wire.OpDelete, r.Op == wire.OpCommit:
		return h.write(r)
	case len(h.waiting) > 0:
		return errNoRoom
	}
	switch r.Op {
	case wire.OpGet:
		return h.get(r)
	case wire.OpList:
		return h.list(r.Query)
	case wire.OpReserve:
		return h.reserve(r)
	case wire.OpFollow:
		return h.follow(r)
	case wire.OpRelease:
		h.release(r.Handle)
		h.reply(wire.Reply{})
		return nil
	default:
		return h.useHold(r)
	}
}

func (h *handler) get(r *wire.Request) error {
	e := h.node.engine
	h.node.counts.reads.Add(1)
	pinned, err := h.node.member.Pin(r.Key)
	if err != nil {
		h.reply(wire.Reply{Err: err})
		return nil
	}
	reply := wire.Reply{Info: pinned.Info}
	// From the description alone, the client comes to the same error that Select does.
	offset, length, err := r.Read.Select(pinned.Info.Size, pinned.Info.Generation)
	switch {
	case err != nil || r.Want == wire.WantInfo || uint64(length) > r.Size:
	case r.Want == wire.WantBytes && uint64(length) <= r.Inline:
		if uint64(length) > h.room() {
			e.Unpin(pinned)
			return errNoRoom
		}
		reply.Data = pinned.Value[offset:][:length]
	case h.holds[r.Handle] != nil:
		e.Unpin(pinned)
		return errHandle
	default:
		if reply.Err = h.mayHold(r.Want == wire.WantView); reply.Err == nil {
			h.holds[r.Handle], reply.Addr = &hold{pinned: pinned}, pinned.ValueAddr
			h.reply(reply)
			return nil
		}
	}
	h.reply(reply)
	e.Unpin(pinned)
	return nil
}

func (h *handler) list(q kvstore.Query) error {
	// One more entry must fit, and the set of partitions.
	const spare = wire.Overhead + partition.MaxPartitions/8
	if h.room() < spare {
		return errNoRoom
	}
	h.entries = h.entries[:0]
	next, served, err := h.node.member.List(q, func(entry kvstore.Entry) bool {
		fits := uint64(len(h.entries)+spare) <= h.room()
		if fits {
			h.entries = wire.AppendEntry(h.entries, &entry)
		}
		return fits
	})
	h.reply(wire.Reply{Err: err, Next: next, Served: served, Data: h.entries})
	return nil
}

// follow runs a primary's update.
func (h *handler) follow(r *wire.Request) error {
	var room *engine.Reservation
	if r.Handle != 0 {
		l, err := h.filled(r)
		if err != nil {
			return err
		} else if l.key != r.Key {
			return errHandle
		}
		delete(h.holds, r.Handle)
		room = &l.reservation
	}
	h.reply(wire.Reply{Err: h.node.member.Follow(r, room)})
	return nil
}
