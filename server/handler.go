package server

import (
	"errors"
	"fmt"

	"github.com/remotedram/remotedram/internal/wire"
	"github.com/remotedram/remotedram/kvstore"
)

// handler runs one session's requests, whatever their path. One goroutine uses it.
type handler struct {
	node *Node
	// mapped is whether what this session holds may come to be quarantined.
	mapped bool
	holds  map[uint64]*hold

	// The frame being answered, and space to build a listing in.
	replies []byte
	entries []byte
}

// errNoRoom leaves a request, which has had no effect, for the client's next frame.
var errNoRoom = fmt.Errorf("%w: a reply would not fit in a frame", wire.ErrMalformed)

// handle is a [transport.Handler].
func (h *handler) handle(frame, replies []byte) ([]byte, error) {
	h.replies = replies
	for len(frame) > 0 && cap(h.replies)-len(h.replies) >= wire.Overhead {
		var request wire.Request
		var err error
		if frame, err = request.Decode(frame); err == nil {
			err = h.run(&request)
		}
		if errors.Is(err, errNoRoom) && len(h.replies) > 0 {
			break
		} else if err != nil {
			return nil, err
		}
	}
	return h.replies, nil
}

// room returns the most Data that the next reply can have.
func (h *handler) room() uint64 { return uint64(cap(h.replies) - len(h.replies) - wire.Overhead) }

func (h *handler) reply(r wire.Reply) { h.replies = r.Append(h.replies) }

// run answers one request. Its error is the client's fault, not the request's result.
func (h *handler) run(r *wire.Request) error {
	e := h.node.engine
	switch r.Op {
	case wire.OpGet:
		return h.get(r)
	case wire.OpPut:
		generation, err := e.Put(r.Key, r.Data, r.Write)
		h.reply(wire.Reply{Err: err, Info: kvstore.Info{Generation: generation}})
	case wire.OpDelete:
		h.reply(wire.Reply{Err: e.Delete(r.Key, r.Write)})
	case wire.OpDeleteRange:
		h.reply(wire.Reply{Next: e.DeleteRange(r.Query.Start, r.Query.End)})
	case wire.OpList:
		return h.list(r.Query)
	case wire.OpReserve:
		return h.reserve(r)
	case wire.OpRelease:
		h.release(r.Handle)
		h.reply(wire.Reply{})
	default:
		return h.useHold(r)
	}
	return nil
}

func (h *handler) get(r *wire.Request) error {
	e := h.node.engine
	pinned, found := e.Pin(r.Key)
	if !found {
		h.reply(wire.Reply{Err: kvstore.ErrNotFound})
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
	if h.room() < wire.Overhead {
		return errNoRoom
	}
	h.entries = h.entries[:0]
	next := h.node.engine.List(q, func(entry kvstore.Entry) bool {
		fits := uint64(len(h.entries)+wire.Overhead) <= h.room()
		if fits {
			h.entries = wire.AppendEntry(h.entries, &entry)
		}
		return fits
	})
	h.reply(wire.Reply{Next: next, Data: h.entries})
	return nil
}
