package node

import (
	"encoding/binary"
	"errors"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/layout"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/kvstore"
)

// A session's gets may have 1/loadShare of memory pinned before more is loaded for them.
const loadShare = 4

// errCrowded has the client finish the reads that it has pinned, and then ask again.
var errCrowded = request.RetryError("the node's memory is taken by values that were loaded for this client")

// pin finds the value of a get, if need be on the disk.
func (f *frame) pin(r *request.Get) (pinned store.Pinned, err error) {
	want := store.ReadSpec{Read: r.Options, Limit: r.MaxBytes}
	if r.Want == request.WantInfo {
		want.Limit = 0
	}
	holding := f.loaded > 0 && r.Want == request.WantBytes
	crowded := holding && f.loaded >= f.node.config.Memory/loadShare
	err = f.attempt(func(w store.Wait) (err error) {
		if w.HasMemory = holding; crowded || r.Options.MemoryOnly {
			w = store.Wait{}
		}
		pinned, err = f.node.replicator.Primary.Pin(w, r.Key, want)
		return err
	})
	if r.Options.MemoryOnly && errors.Is(err, store.ErrWouldWait) {
		err = request.ErrNotInMemory
	} else if crowded && errors.Is(err, store.ErrWouldWait) || holding && errors.Is(err, kvstore.ErrFull) && r.Options.Hold == 0 {
		err = errCrowded
	}
	return pinned, err
}

// From getCargoFrom bytes on, two copies cost more than one more message.
const getCargoFrom = 96 << 10

func (f *frame) get(r *request.Get) error {
	pinned, err := f.pin(r)
	if err == nil || !errors.Is(err, store.ErrWouldWait) {
		f.node.counts.reads.Add(1)
	}
	if err != nil {
		return f.conclude(request.Reply{Err: err})
	}
	reply := request.Reply{Info: pinned.Info}
	// From the description alone, the client comes to the same error that Select does.
	offset, length, err := r.Options.Select(pinned.Info.Size, pinned.Info.Generation)
	within := uint64(offset) - pinned.Offset
	switch {
	case err != nil || r.Want == request.WantInfo || uint64(length) > r.MaxBytes || r.MaxBytes == 0:
	case r.Want == request.WantBytes && r.Bulk && f.dock != nil && length >= getCargoFrom && length <= transport.MaxBulkSize:
		if err := f.dock.Send(pinned.Value[within:][:length]); err != nil {
			pinned.Unpin()
			return err
		}
	case r.Want == request.WantBytes && uint64(length) <= r.Inline:
		if uint64(length) > f.room() {
			pinned.Unpin()
			return errNextFrame
		}
		reply.Data = pinned.Value[within:][:length]
	case f.holds[r.Handle] != nil:
		pinned.Unpin()
		return errHandle
	default:
		l := &hold{pinned: pinned, brief: r.Want == request.WantBytes, loaded: f.wait.Allowed() && r.Want == request.WantBytes}
		if reply.Err = f.mayPin(l, r.Want); reply.Err == nil {
			reply.Addr = pinned.ValueAddr + within
			f.reply(reply)
			f.lend(r.Handle, l)
			return nil
		}
	}
	f.reply(reply)
	pinned.Unpin()
	return nil
}

func (f *frame) list(q kvstore.Query) error {
	// One more entry must fit, and the set of partitions.
	const spare = request.Overhead + clustermap.MaxPartitions/8
	if f.room() < spare {
		return errNextFrame
	}
	var reply request.Reply
	f.entries = f.entries[:0]
	reply.Err = f.attempt(func(w store.Wait) (err error) {
		reply.Next, reply.Served, err = f.node.replicator.Primary.List(w, q, func(entry kvstore.Entry) bool {
			fits := uint64(len(f.entries)+spare) <= f.room()
			if fits {
				f.entries = request.AppendEntry(f.entries, &entry)
			}
			return fits
		})
		return err
	})
	reply.Data = f.entries
	return f.conclude(reply)
}

func (f *frame) touch(data []byte) error {
	hashes := make([]layout.Hash, len(data)/8)
	for i := range hashes {
		hashes[i] = layout.Hash(binary.LittleEndian.Uint64(data[8*i:]))
	}
	f.node.store.Touch(hashes)
	return f.conclude(request.Reply{})
}
