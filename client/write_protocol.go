package client

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/wire"
	"github.com/remotedram/remotedram/kvstore"
)

// write is one put or delete.
type write struct {
	// op is OpCommit for a value that only the node has, so that it cannot be sent again elsewhere.
	op   wire.Op
	key  string
	plan request.WriteOptions
	// A put's size bytes are in parts if there are any, and otherwise in value.
	value []byte
	parts [][]byte
	size  int
	// devices has that of each part. A value on a device counts as one part, so that it never travels in a request.
	devices places

	// reserved is the room that the node has given the value, if any.
	reserved nodeconn.RemoteBuffer
	// index tells it from the other writes of its call. doubt is the attempt that may have been applied, if any.
	index uint32
	doubt *attempt
	// refusal says why the latest try must be repeated, perhaps on another node.
	refusal    error
	done       bool
	generation kvstore.Generation
	err        error
}

func (c *Client) newWrite(op wire.Op, key string, value []byte, opts []kvstore.WriteOption) write {
	w := write{op: op, key: key, plan: request.NewWriteOptions(opts...), value: value, size: len(value)}
	if op == wire.OpDelete {
		w.plan, w.value, w.size = request.WriteOptions{Condition: w.plan.Condition, Generation: w.plan.Generation}, nil, 0
	}
	if err := (&wire.Request{Key: key, Write: w.plan}).Check(); err != nil {
		w.fail(err)
	} else if d, err := c.dialer.Locate(w.value, request.SrcMemory(opts)); err != nil {
		w.fail(err)
	} else if d != nil {
		w.value, w.parts, w.devices = nil, [][]byte{value}, places{d}
	}
	return w
}

func (w *write) locate(dialer *nodeconn.Dialer, opts []kvstore.WriteOption) {
	var err error
	if w.devices, err = locate(dialer, request.SrcMemory(opts), len(w.parts), func(i int) []byte { return w.parts[i] }); err != nil {
		w.fail(err)
	}
}

func (w *write) fail(err error) { w.done, w.err = true, err }

func (w *write) answer(err error) {
	if nodeconn.IsRetryable(err) {
		w.refusal = err
	} else {
		w.fail(err)
	}
}

// write gives writes of distinct keys their results. It returns an error that cut them short,
// and given one from earlier writes, tries none.
func (c *Client) write(ctx context.Context, writes []write, failure error) error {
	if failure != nil {
		for i := range writes {
			if !writes[i].done {
				writes[i].fail(failure)
			}
		}
		return failure
	}
	return c.call(ctx, writes, func(routes *routes, a attempt) error {
		pending := newWriteList()
		defer pending.recycle()
		for i := range writes {
			if w := &writes[i]; !w.done {
				w.refusal, pending.writes = nil, append(pending.writes, w)
			}
		}
		return fanOut(ctx, routes, pending.writes, func(w *write) int { return routes.partitionOf(w.key) }, func(s *nodeconn.Session, writes []*write) error {
			err := c.writeTo(ctx, s, a, writes)
			if slices.ContainsFunc(writes, func(w *write) bool { return w.done && w.err == nil }) {
				c.wrote(routes.m.Version)
			}
			return err
		})
	})
}

// writeTo finishes the writes that the node serves.
func (c *Client) writeTo(ctx context.Context, s *nodeconn.Session, a attempt, writes []*write) (moved error) {
	if a.stamp.Number > 0 {
		if err := c.resolve(ctx, s, a, writes); err != nil {
			return err
		}
	}
	for rest := writes; len(rest) > 0; {
		n, err := writeSome(ctx, s, a, rest)
		if err != nil {
			return err
		}
		rest = rest[n:]
	}
	for _, w := range writes {
		moved = cmp.Or(moved, w.refusal)
	}
	return moved
}

// writeSome runs the first writes and returns how many. Large values are reserved
// and filled first. Then small values, deletes and commits all go in order.
func writeSome(ctx context.Context, s *nodeconn.Session, a attempt, writes []*write) (int, error) {
	n, err := reserve(ctx, s, writes)
	if err == nil {
		err = s.Transfer(ctx, wire.OpWrite, extentsOf(writes[:n]))
	}
	if err == nil {
		err = apply(ctx, s, a, writes[:n])
	}
	var unused []uint64
	for _, w := range writes {
		if w.reserved.Handle != 0 {
			unused, w.reserved = append(unused, w.reserved.Handle), nodeconn.RemoteBuffer{}
		}
	}
	s.ReleaseHandles(ctx, unused...)
	return n, err
}

// reserveBytes bounds the room that a batch takes ahead of its commits.
const reserveBytes = 64 << 20

// reserve gets room for the large values among the first writes, and returns how many writes those are.
func reserve(ctx context.Context, s *nodeconn.Session, writes []*write) (n int, err error) {
	var requests []wire.Request
	var indexes []int
	for total := 0; n < len(writes) && total < reserveBytes; n++ {
		if w := writes[n]; !w.done && w.refusal == nil && (w.size > s.Inline || w.parts != nil) {
			requests = append(requests, wire.Request{Op: wire.OpReserve, Key: w.key, Write: w.plan, Handle: s.NewHandle(), Size: uint64(w.size)})
			indexes, total = append(indexes, n), total+w.size
		}
	}
	answered, sent, err := s.Call(ctx, requests, func(i int, reply wire.Reply) error {
		switch at := indexes[i]; {
		case reply.Err == nil:
			writes[at].reserved = nodeconn.RemoteBuffer{Handle: requests[i].Handle, Addr: reply.Addr}
		case at >= n:
		case at > 0 && errors.Is(reply.Err, kvstore.ErrFull):
			// The values that earlier writes replace may make room, so this one waits for them.
			n = at
		default:
			writes[at].answer(reply.Err)
		}
		return nil
	})
	for i := answered; i < sent; i++ {
		writes[indexes[i]].reserved.Handle = requests[i].Handle
	}
	return n, err
}

func extentsOf(writes []*write) (extents []nodeconn.Extent) {
	for _, w := range writes {
		if w.reserved.Handle == 0 {
			continue
		}
		if w.parts == nil {
			extents = append(extents, nodeconn.Extent{RemoteBuffer: w.reserved, Offset: 0, Buf: w.value})
		}
		var offset uint64
		for i, part := range w.parts {
			extents = append(extents, nodeconn.Extent{RemoteBuffer: w.reserved, Offset: offset, Buf: part, Device: w.devices.of(i)})
			offset += uint64(len(part))
		}
	}
	return extents
}

// apply sends the requests that change keys. Any that is sent and gets no sure answer is in doubt.
func apply(ctx context.Context, s *nodeconn.Session, a attempt, writes []*write) error {
	list := newRequestList()
	sending := newWriteList()
	defer sending.recycle()
	defer list.recycle()
	for _, w := range writes {
		switch {
		case w.done, w.refusal != nil:
			continue
		case w.reserved.Handle != 0:
			list.requests = append(list.requests, wire.Request{Op: wire.OpCommit, Handle: w.reserved.Handle, Size: uint64(w.size), AllowNonPrimary: w.op == wire.OpCommit, Attempt: a.stampOf(w)})
		default:
			list.requests = append(list.requests, wire.Request{Op: w.op, Key: w.key, Write: w.plan, Data: w.value, Attempt: a.stampOf(w)})
		}
		sending.writes = append(sending.writes, w)
	}
	pending := sending.writes
	answered, sent, err := s.Call(ctx, list.requests, func(i int, reply wire.Reply) error {
		w := pending[i]
		if reply.Err != nil && errors.Is(reply.Err, kvstore.ErrOutcomeUnknown) {
			w.doubt, w.refusal = new(a), errInDoubt
		} else {
			w.generation = reply.Info.Generation
			w.answer(reply.Err)
		}
		// The node keeps the only copy of a value for as long as its commit is worth repeating.
		if w.op != wire.OpCommit || w.done && !isBusy(w.err) {
			w.reserved = nodeconn.RemoteBuffer{}
		}
		return nil
	})
	for _, w := range pending[answered:sent] {
		w.doubt = new(a)
	}
	return err
}
