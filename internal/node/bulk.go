package node

import (
	"errors"
	"fmt"

	"github.com/remotedram/remotedram/internal/node/monitor"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/wire"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/internal/transport"
)

// A bulk call is a frame with one request, whose bytes travel beside it: a Get, Put, ReadAt or WriteAt. It runs in its
// connection's goroutine, and drops handler.mu while the bytes move. Two rules follow from that.
//
// It is not in order with the session's other frames, so a release could overtake it. It therefore makes no handle, and
// finding its handle gone only means that its client has given up.
//
// A session has few bulk connections, and transfers that free memory need them. So a bulk call never waits for memory or for
// the disk. It is refused with errUseFrames instead, and the client asks again in an ordinary frame.

var (
	errUseFrames = request.RetryError("the request must be sent in a frame")
	errBulk      = fmt.Errorf("%w: a request cannot have such a bulk payload", wire.ErrMalformed)
)

// maxDataInBulkReply is the longest value that is cheaper to copy into a bulk call's reply than to send as its payload.
const maxDataInBulkReply = 16 << 10

// handleBulk is [handler.Handle] for a bulk call.
func (h *handler) handleBulk(requests, replies []byte, bulk transport.BulkTransfer) ([]byte, transport.DeferredReply, error) {
	req, rest, err := new(request.Decoder).Decode(requests, h.session.protocol)
	if err != nil || len(rest) > 0 {
		return nil, nil, errBulk
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	f := &frame{handler: h, replies: replies, limit: cap(replies), current: new(write)}
	if err := f.runBulkUnlocking(req, bulk); err != nil {
		return nil, nil, err
	}
	replies, deferred := f.outcome(nil)
	return replies, deferred, nil
}

// runBulkUnlocking runs the request of a bulk call, and adds its reply or leaves its write pending.
func (f *frame) runBulkUnlocking(r request.Request, bulk transport.BulkTransfer) error {
	if denial := authorize(f.session.grant, r); denial != nil {
		return f.conclude(request.Reply{Err: f.session.refuse(monitor.RefusedAccess, denial)})
	}
	switch r := r.(type) {
	case *request.Get:
		return f.getBulkUnlocking(r, bulk)
	case *request.Put:
		return f.putBulkUnlocking(r, bulk)
	case *request.ReadAt:
		return f.usePartUnlocking(r.Handle, r.Offset, r.Size, func(e *entry, part []byte) error {
			_, addr := e.memory()
			return bulk.Answer(new(request.Reply).Append(nil, f.session.protocol), part, addr+r.Offset-e.pinned.Offset)
		})
	case *request.WriteAt:
		if e := f.handles.entries[r.Handle]; e != nil && !e.reserved || len(r.Data) > 0 {
			return errBulk
		}
		return f.usePartUnlocking(r.Handle, r.Offset, uint64(bulk.Remaining()), func(e *entry, part []byte) error {
			return receiveInto(part, r.Offset, e.relay, bulk)
		})
	default:
		return errBulk
	}
}

// getBulkUnlocking sends a value as the payload. It keeps the value pinned for as long as that takes.
func (f *frame) getBulkUnlocking(r *request.Get, bulk transport.BulkTransfer) error {
	if r.Want != request.WantBytes {
		return errBulk
	}
	pinned, err := f.pinUnlocking(r)
	if errors.Is(err, store.ErrWouldWait) {
		return f.conclude(request.Reply{Err: errUseFrames})
	} else if err != nil {
		f.node.counters.Reads.Add(1)
		return f.conclude(request.Reply{Err: err})
	}
	defer pinned.Unpin()
	reply := request.Reply{Info: pinned.Info}
	offset, length, err := r.Options.Select(pinned.Info.Size, pinned.Info.Generation)
	within := uint64(offset) - pinned.Offset
	switch {
	case err != nil || length == 0 || uint64(length) > r.MaxBytes:
		// The client finds out from the description why it gets no bytes.
	case uint64(length) > min(r.Inline, transport.MaxBulkSize):
		return f.conclude(request.Reply{Err: errUseFrames})
	case length <= maxDataInBulkReply:
		reply.Data = pinned.Value[within:][:length]
	default:
		e := &entry{pinned: pinned, shortLived: true}
		if refusal := f.handles.checkPin(e, r.Want); refusal != nil {
			return f.conclude(request.Reply{Err: refusal})
		}
		send := func() error {
			return bulk.Answer(reply.Append(f.replies, f.session.protocol), pinned.Value[within:][:length], pinned.ValueAddr+within)
		}
		if err := f.countedUnlocking(e, send); err != nil {
			return err
		}
	}
	f.node.counters.Reads.Add(1)
	return f.conclude(reply)
}

// putBulkUnlocking reads the payload into a new reservation, and writes that.
func (f *frame) putBulkUnlocking(r *request.Put, bulk transport.BulkTransfer) error {
	if len(r.Value) > 0 {
		return errBulk
	}
	size := uint64(bulk.Remaining())
	if !f.handles.mayGrow(&f.handles.longLived, size) {
		// A value that fits in a frame needs none of the session's allowance.
		return f.conclude(request.Reply{Err: errUseFrames})
	}
	e := &entry{reserved: true}
	err := f.handles.checkQuota(r.Key, size)
	if err == nil {
		e.reservation, err = f.reserveAsPrimaryUnlocking(r.Key, size, &r.Options)
	}
	if errors.Is(err, store.ErrWouldWait) {
		err = errUseFrames
	}
	if err != nil {
		return f.conclude(request.Reply{Err: err})
	}
	e.relay = f.node.peers.startRelay(r.Key, &r.Options, &e.reservation, false)
	if err := f.countedUnlocking(e, func() error { return receiveInto(e.reservation.Value, 0, e.relay, bulk) }); err != nil {
		f.handles.free(e)
		return err
	}
	w := f.newWrite(r.Key, &r.Options, &r.Attempt)
	w.setValue(e, size)
	f.submit(w)
	return nil
}

// receiveInto fills a part of a reservation, which starts at offset, from a payload. It tells the relay, if there is one,
// of each block as it arrives.
func receiveInto(part []byte, offset uint64, r *relay, bulk transport.BulkTransfer) error {
	if r == nil {
		return bulk.Receive(part)
	}
	for len(part) > 0 {
		n := min(len(part), relayBlock-int(offset%relayBlock))
		if err := bulk.Receive(part[:n]); err != nil {
			r.stop() // some bytes may have changed that it has sent already
			return err
		}
		r.arrived(offset, uint64(n))
		part, offset = part[n:], offset+uint64(n)
	}
	return nil
}

// countedUnlocking runs a transfer without mu. Meanwhile the entry, which has no handle, counts toward the session's limits.
func (f *frame) countedUnlocking(e *entry, transfer func() error) error {
	f.handles.count(e, 1)
	defer f.handles.count(e, -1)
	f.mu.Unlock()
	defer f.mu.Lock()
	return transfer()
}

// usePartUnlocking runs a transfer of a part of what a handle names, without mu, and replies. The entry's memory is not
// freed, moved or committed meanwhile.
func (f *frame) usePartUnlocking(handle, offset, size uint64, transfer func(e *entry, part []byte) error) error {
	e := f.handles.entries[handle]
	if e == nil {
		return f.conclude(cancelledReply)
	}
	part, err := e.slice(offset, size)
	if err != nil {
		return err
	} else if size == 0 || size > transport.MaxBulkSize {
		return errBulk
	}
	e.transfers++
	f.mu.Unlock()
	err = transfer(e, part)
	f.mu.Lock()
	f.handles.endTransfer(e)
	if err != nil {
		return err
	}
	return f.conclude(request.Reply{})
}
