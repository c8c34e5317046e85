package server

import (
	"github.com/remotedram/remotedram/internal/protocol/wire"
	"github.com/remotedram/remotedram/internal/store/memtable"
)

// lookahead decodes a frame several requests at a time, so that the engine can fetch the memory of
// their keys all at once. One by one, a small request spends most of its time waiting for that.
type lookahead struct {
	queue []decoded
	taken int
}

type decoded struct {
	request wire.Request
	rest    []byte
	err     error
}

func (a *lookahead) reset() { a.queue, a.taken = a.queue[:0], 0 }

// next returns the first request of a frame, and the rest, which the next call must be given. A nil lookahead only decodes.
func (a *lookahead) next(frame []byte, n *Node) (*wire.Request, []byte, error) {
	if a == nil {
		req := new(wire.Request)
		rest, err := req.Decode(frame)
		return req, rest, err
	} else if a.taken == len(a.queue) {
		a.refill(frame, n)
	}
	d := &a.queue[a.taken]
	a.taken++
	return &d.request, d.rest, d.err
}

func (a *lookahead) refill(frame []byte, n *Node) {
	keys, writes := make([]string, 0, memtable.PrefetchKeys), false
	for a.reset(); len(frame) > 0 && len(a.queue) < memtable.PrefetchKeys; {
		a.queue = append(a.queue, decoded{})
		d := &a.queue[len(a.queue)-1]
		d.rest, d.err = d.request.Decode(frame)
		frame, keys, writes = d.rest, append(keys, d.request.Key), writes || d.request.Op != wire.OpGet
	}
	if len(keys) > 1 {
		n.member.Prefetch(keys)
		n.engine.Prefetch(keys, writes)
	}
}
