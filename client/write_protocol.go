package client

import (
	"context"
	"errors"

	"github.com/remotedram/remotedram/internal/plan"
	"github.com/remotedram/remotedram/internal/wire"
	"github.com/remotedram/remotedram/kvstore"
)

// write is one put or delete.
type write struct {
	op   wire.Op
	key  string
	plan plan.Write
	// A put's size bytes are in parts if there are any, and otherwise in value.
	value []byte
	parts [][]byte
	size  int

	// reserved is the room that the node has given the value, if any.
	reserved   held
	done       bool
	generation kvstore.Generation
	err        error
}

func newWrite(op wire.Op, key string, value []byte, opts []kvstore.WriteOption) write {
	w := write{op: op, key: key, plan: plan.ForWrite(opts...), value: value, size: len(value)}
	if op == wire.OpDelete {
		w.plan.Meta, w.value, w.size = nil, nil, 0
	}
	if err := (&wire.Request{Key: key, Write: w.plan}).Check(); err != nil {
		w.fail(err)
	}
	return w
}

func (w *write) fail(err error) { w.done, w.err = true, err }

// write gives every write its result. It returns an error that cut them short,
// and given one from earlier writes, tries none.
func (c *Client) write(ctx context.Context, writes []write, failure error) error {
	if failure == nil {
		failure = c.withSession(ctx, func(s *session) error {
			for rest := writes; len(rest) > 0; {
				n, err := s.writeSome(ctx, rest)
				if err != nil {
					return err
				}
				rest = rest[n:]
			}
			return nil
		})
	}
	for i := range writes {
		if !writes[i].done {
			writes[i].fail(failure)
		}
	}
	return failure
}

// writeSome runs the first writes and returns how many. Large values are reserved
// and filled first. Then small values, deletes and commits all go in order.
func (s *session) writeSome(ctx context.Context, writes []write) (int, error) {
	n, err := s.reserve(ctx, writes)
	if err == nil {
		err = s.transfer(ctx, wire.OpWrite, extentsOf(writes[:n]))
	}
	if err == nil {
		err = s.apply(ctx, writes[:n])
	}
	var unused []uint64
	for i := range writes {
		if w := &writes[i]; w.reserved.handle != 0 {
			unused, w.reserved = append(unused, w.reserved.handle), held{}
		}
	}
	s.drop(ctx, unused...)
	return n, err
}

// reserveBytes bounds the room that a batch takes ahead of its commits.
const reserveBytes = 64 << 20

// reserve gets room for the large values among the first writes, and returns how many writes those are.
func (s *session) reserve(ctx context.Context, writes []write) (n int, err error) {
	var requests []wire.Request
	var indexes []int
	for total := 0; n < len(writes) && total < reserveBytes; n++ {
		if w := &writes[n]; !w.done && (w.size > s.inline || w.parts != nil) {
			requests = append(requests, wire.Request{Op: wire.OpReserve, Key: w.key, Write: w.plan, Handle: s.handles.Add(1), Size: uint64(w.size)})
			indexes, total = append(indexes, n), total+w.size
		}
	}
	answered, sent, err := s.call(ctx, requests, func(i int, reply wire.Reply) error {
		switch at := indexes[i]; {
		case reply.Err == nil:
			writes[at].reserved = held{requests[i].Handle, reply.Addr}
		case at >= n:
		case at > 0 && errors.Is(reply.Err, kvstore.ErrFull):
			// The values that earlier writes replace may make room, so this one waits for them.
			n = at
		default:
			writes[at].fail(reply.Err)
		}
		return nil
	})
	for i := answered; i < sent; i++ {
		writes[indexes[i]].reserved.handle = requests[i].Handle
	}
	return n, err
}

func extentsOf(writes []write) (extents []extent) {
	for i := range writes {
		w := &writes[i]
		if w.reserved.handle == 0 {
			continue
		}
		if w.parts == nil {
			extents = append(extents, extent{w.reserved, 0, w.value})
		}
		var offset uint64
		for _, part := range w.parts {
			extents, offset = append(extents, extent{w.reserved, offset, part}), offset+uint64(len(part))
		}
	}
	return extents
}

// apply sends the requests that change keys. Any that is sent is done, answered or not.
func (s *session) apply(ctx context.Context, writes []write) error {
	requests, pending := make([]wire.Request, 0, 1), make([]*write, 0, 1)
	for i := range writes {
		switch w := &writes[i]; {
		case w.done:
		case w.reserved.handle != 0:
			requests, pending = append(requests, wire.Request{Op: wire.OpCommit, Handle: w.reserved.handle, Size: uint64(w.size)}), append(pending, w)
		default:
			requests, pending = append(requests, wire.Request{Op: w.op, Key: w.key, Write: w.plan, Data: w.value}), append(pending, w)
		}
	}
	answered, sent, err := s.call(ctx, requests, func(i int, reply wire.Reply) error {
		w := pending[i]
		w.done, w.generation, w.err, w.reserved = true, reply.Info.Generation, reply.Err, held{}
		return nil
	})
	for _, w := range pending[answered:sent] {
		w.fail(outcomeUnknown(err))
	}
	if sent == len(pending) {
		return nil // each has its result, so none needs another session
	}
	return err
}
