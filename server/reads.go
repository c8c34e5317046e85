package server

import (
	"encoding/binary"
	"errors"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/layout"
	"github.com/remotedram/remotedram/internal/protocol/wire"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/internal/store/memtable"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/kvstore"
)

// A session's gets may have 1/loadShare of memory pinned before more is loaded for them.
const loadShare = 4

// errCrowded has the client finish the reads that it has pinned, and then ask again.
var errCrowded = wire.RetryError("the node's memory is taken by values that were loaded for this client")

// pin finds the value of a get, if need be on the disk.
func (f *frame) pin(r *wire.Request) (pinned memtable.Pinned, err error) {
	want := store.ReadSpec{Read: r.Read, Limit: r.Size}
	if r.Want == wire.WantInfo {
		want.Limit = 0
	}
	holding := f.loaded > 0 && r.Want == wire.WantBytes
	crowded := holding && f.loaded >= f.node.config.Memory/loadShare
	err = f.attempt(func(w store.Wait) (err error) {
		if w.HasMemory = holding; crowded || r.Read.MemoryOnly {
			w = store.Wait{}
		}
		pinned, err = f.node.member.Pin(w, r.Key, want)
		return err
	})
	if r.Read.MemoryOnly && errors.Is(err, store.ErrWouldWait) {
		err = wire.ErrNotInMemory
	} else if crowded && errors.Is(err, store.ErrWouldWait) || holding && errors.Is(err, kvstore.ErrFull) && r.Read.Hold == 0 {
		err = errCrowded
	}
	return pinned, err
}

// From getCargoFrom bytes on, two copies cost more than one more message.
const getCargoFrom = 96 << 10

func (f *frame) get(r *wire.Request) error {
	e := f.node.engine
	pinned, err := f.pin(r)
	if err == nil || !errors.Is(err, store.ErrWouldWait) {
		f.node.counts.reads.Add(1)
	}
	if err != nil {
		return f.conclude(wire.Reply{Err: err})
	}
	reply := wire.Reply{Info: pinned.Info}
	// From the description alone, the client comes to the same error that Select does.
	offset, length, err := r.Read.Select(pinned.Info.Size, pinned.Info.Generation)
	within := uint64(offset) - pinned.Offset
	switch {
	case err != nil || r.Want == wire.WantInfo || uint64(length) > r.Size || r.Size == 0:
	case r.Want == wire.WantBytes && r.Bulk && f.dock != nil && length >= getCargoFrom && length <= transport.MaxBulkSize:
		if err := f.dock.Send(pinned.Value[within:][:length]); err != nil {
			e.Unpin(pinned)
			return err
		}
	case r.Want == wire.WantBytes && uint64(length) <= r.Inline:
		if uint64(length) > f.room() {
			e.Unpin(pinned)
			return errNoRoom
		}
		reply.Data = pinned.Value[within:][:length]
	case f.holds[r.Handle] != nil:
		e.Unpin(pinned)
		return errHandle
	default:
		l := &hold{pinned: pinned, brief: r.Want == wire.WantBytes, loaded: f.wait.Allowed() && r.Want == wire.WantBytes}
		if reply.Err = f.mayPin(l, r.Want); reply.Err == nil {
			reply.Addr = pinned.ValueAddr + within
			f.reply(reply)
			f.lend(r.Handle, l)
			return nil
		}
	}
	f.reply(reply)
	e.Unpin(pinned)
	return nil
}

func (f *frame) list(q kvstore.Query) error {
	// One more entry must fit, and the set of partitions.
	const spare = wire.Overhead + clustermap.MaxPartitions/8
	if f.room() < spare {
		return errNoRoom
	}
	var reply wire.Reply
	f.entries = f.entries[:0]
	reply.Err = f.attempt(func(w store.Wait) (err error) {
		reply.Next, reply.Served, err = f.node.member.List(w, q, func(entry kvstore.Entry) bool {
			fits := uint64(len(f.entries)+spare) <= f.room()
			if fits {
				f.entries = wire.AppendEntry(f.entries, &entry)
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
	f.node.engine.Touch(hashes)
	return f.conclude(wire.Reply{})
}
