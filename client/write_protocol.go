package client

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// writeOp is the kind of a write.
type writeOp uint8

const (
	opPut writeOp = iota
	opDelete
	// opCommit is the put of a value that only the node has, so that it cannot be sent again elsewhere.
	opCommit
)

// write is one put or delete, with the state of its tries.
type write struct {
	// Put is the request itself. Its Attempt is set before each try.
	request.Put
	op writeOp
	// A put's size bytes are in parts if there are any, and otherwise in value.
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

// newPut returns a put whose key and options have been checked, of a value in the host's memory.
func newPut(key string, options request.WriteOptions, value []byte) write {
	return write{Put: request.Put{Write: request.Write{Key: key, Options: options}, Value: value}, size: len(value)}
}

func (c *Client) newWrite(op writeOp, key string, value []byte, opts []kvstore.WriteOption) write {
	w := newPut(key, request.NewWriteOptions(opts...), value)
	w.op = op
	if op == opDelete {
		w.Options, w.Value, w.size = request.WriteOptions{Condition: w.Options.Condition, Generation: w.Options.Generation}, nil, 0
	}
	if err := request.CheckWrite(key, &w.Options); err != nil {
		w.fail(err)
	} else if d, err := c.dialer.Locate(w.Value, request.SrcMemory(opts)); err != nil {
		w.fail(err)
	} else if d != nil {
		w.Value, w.parts, w.devices = nil, [][]byte{value}, places{d}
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
		return fanOut(ctx, routes, pending.writes, func(w *write) int { return routes.partitionOf(w.Key) }, func(s *nodeconn.Session, writes []*write) error {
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
	n, err := upload(ctx, s, writes)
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

// upload sends the large values among the first writes to the node, and returns how many writes those are.
func upload(ctx context.Context, s *nodeconn.Session, writes []*write) (n int, err error) {
	var uploads []nodeconn.Upload
	var indexes []int
	for total := 0; n < len(writes) && total < reserveBytes; n++ {
		w := writes[n]
		if w.done || w.refusal != nil || w.size <= s.Inline && w.parts == nil {
			continue
		}
		u := nodeconn.Upload{Reserve: request.Reserve{Key: w.Key, Options: w.Options, Size: uint64(w.size)}, Parts: w.parts, Devices: w.devices}
		if w.parts == nil {
			u.Parts = [][]byte{w.Value}
		}
		uploads, indexes = append(uploads, u), append(indexes, n)
		total += w.size
	}
	if len(uploads) == 0 {
		return n, nil
	}
	err = s.Upload(ctx, uploads, func(i int, refusal error) (stop bool) {
		at := indexes[i]
		if at > 0 && errors.Is(refusal, kvstore.ErrFull) {
			// The values that earlier writes replace may make room, so this one waits for them.
			n = at
			return true
		}
		writes[at].answer(refusal)
		return false
	})
	for i, at := range indexes {
		writes[at].reserved = uploads[i].Buffer
	}
	return n, err
}

// request returns what applies the write in one attempt.
func (w *write) request(a attempt) request.Request {
	w.Attempt = a.stampOf(w)
	switch {
	case w.reserved.Handle != 0:
		return &request.Commit{Handle: w.reserved.Handle, Size: uint64(w.size), Attempt: w.Attempt, AllowNonPrimary: w.op == opCommit}
	case w.op == opDelete:
		return (*request.Delete)(&w.Write)
	default:
		return &w.Put
	}
}

// apply sends the requests that change keys. Any that is sent and gets no sure answer is in doubt.
func apply(ctx context.Context, s *nodeconn.Session, a attempt, writes []*write) error {
	list := newRequestList()
	sending := newWriteList()
	defer sending.recycle()
	defer list.recycle()
	for _, w := range writes {
		if !w.done && w.refusal == nil {
			list.requests = append(list.requests, w.request(a))
			sending.writes = append(sending.writes, w)
		}
	}
	pending := sending.writes
	answered, sent, err := s.Call(ctx, list.requests, func(i int, reply request.Reply) error {
		w := pending[i]
		if reply.Err != nil && errors.Is(reply.Err, kvstore.ErrOutcomeUnknown) {
			w.doubt, w.refusal = new(a), errInDoubt
		} else {
			w.generation = reply.Info.Generation
			w.answer(reply.Err)
		}
		// The node keeps the only copy of a value for as long as its commit is worth repeating.
		if w.op != opCommit || w.done && !isBusy(w.err) {
			w.reserved = nodeconn.RemoteBuffer{}
		}
		return nil
	})
	for _, w := range pending[answered:sent] {
		w.doubt = new(a)
	}
	return err
}
