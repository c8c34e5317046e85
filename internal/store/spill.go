package store

import (
	"errors"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/block"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store/memtable"
)

// To spill a value is to free its record once the disk has it. Under every durability but [None], each write is queued
// for the disk anyway, so a spill only has to choose among the records that are saved. Under None the spill itself queues
// its victims, and the committer frees each one when it has been saved.

// spillBatch bounds the victims of one call of spill, which holds mu throughout.
const spillBatch = 1 << 10

// spillOrWait frees about so many bytes, or else waits for a commit, after which more can be freed. bytes is 0 if only
// pinned records are in the way. Queued values are pinned too, so a commit may help then as well. But a caller that has
// memory itself waits only for the entries that were queued when it first met pins.
func (r *reserver) spillOrWait(w Wait, a *allocation, bytes uint64) (freed uint64, waited bool, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	q := &r.queue
	if bytes > 0 {
		freed = r.spill(bytes, a.isWrite() && r.writesOutrunDisk(w, a))
	} else if w.HasMemory {
		a.horizon = min(a.horizon, q.queued())
	}
	if freed > 0 || len(q.entries) == 0 || bytes == 0 && q.saved >= a.horizon {
		return freed, false, nil
	}
	wasWorking := q.checkProgress()
	err = q.waitUnlocking(w)
	if wasWorking && errors.Is(err, request.ErrDiskBehind) {
		// A disk that is only slow makes the store busy, not full.
		if working := q.checkProgress(); working {
			err = request.ErrSpilling
		}
	}
	return 0, true, err
}

// writesOutrunDisk reports whether unsaved writes take so much memory that further ones should wait, instead of pushing
// out values that are being read. It needs mu.
func (r *reserver) writesOutrunDisk(w Wait, a *allocation) bool {
	bytes := r.queue.valueBytes
	// Reservations count too, since most join the queue soon. If the queue stays empty they stop counting after a while,
	// and at once if they may be the caller's own, because no commit would then end the wait.
	if bytes > 0 || a.pauses < fillPauses && !w.HasMemory {
		bytes += r.table.Reserved()
	}
	return bytes > int64(r.table.Geometry().Size/4)
}

// spill frees about so many bytes, from the records that are worth least, and returns how many it freed. Victims that it
// only queues do not count. With spareRead, it frees no record that has hits. It needs mu.
func (r *reserver) spill(bytes uint64, spareRead bool) (freed uint64) {
	q, savesOnSpill := &r.queue, r.config.Durability == None
	// A record that is queued stays until it is committed, even if it is only being saved again after damage.
	// The exception is a key with a staged change: what is queued is then the new value, and the record is the old one.
	accept := func(key []byte, v Summary) bool {
		_, staged := q.staged[string(key)]
		return (v.Saved || savesOnSpill) && (q.unsaved[string(key)] == nil || staged && v.Saved)
	}
	// misses is how many samples may yield nothing. The whole index is searched only if there is no commit to wait for.
	misses := 4
	if len(q.entries) == 0 {
		misses += int(r.table.Segments() / 4)
	}
	for taken := 0; misses > 0 && taken < spillBatch && freed < bytes; {
		before := taken
		for _, v := range r.table.Victims(accept) {
			if v.IsBlock {
				v = r.blockToSpill(v, accept)
			}
			switch {
			case freed >= bytes || savesOnSpill && (freed+uint64(q.valueBytes) >= bytes+r.headroom() || q.full()):
				return freed
			case !v.Saved:
				if queued := q.enqueueResident(&entry{spill: true, isNew: q.unsaved[v.Key] == nil}, v.Key); queued {
					taken++
				}
			case v.Hits == 0 || !spareRead:
				r.dropRecord(v.Key, v.Size)
				freed += v.Bytes
				taken++
			}
		}
		if taken == before {
			misses--
		}
	}
	return freed
}

// blockToSpill returns the block that is spilled in place of a sampled one: the lowest of its namespace that accept takes. So a
// prompt's later blocks go to the disk first. It returns the sampled one if there is no other. It needs mu.
func (r *reserver) blockToSpill(sampled Victim, accept func(key []byte, v Summary) bool) Victim {
	var summary Summary
	var notResident []string
	lowest, found := r.blocks.LowestResident(block.Namespace(sampled.Key), time.Now(), func(b *Block) bool {
		current, presence := r.table.Stat(b.Key)
		if presence == memtable.MaybeCold && !r.queue.isStaged(b.Key) {
			notResident = append(notResident, b.Key)
		}
		accepted := presence == memtable.Resident && accept([]byte(b.Key), current)
		if accepted {
			summary = current
		}
		return accepted
	})
	// After a restart, the order does not know which blocks are in memory.
	for _, key := range notResident {
		r.blocks.SetCold(key, true)
	}
	if !found {
		return sampled
	}
	return r.table.Appraise(lowest.Key, summary)
}

// headroom is the memory that durability [None] keeps free, or about to be, so that writes need not wait for the disk.
func (r *reserver) headroom() uint64 { return min(r.table.Geometry().Size/4, 2*commitFileBytes) }

// spillAhead starts to spill once half of the headroom is gone, under durability [None]. Until the first spill, all of
// memory is for values.
func (r *reserver) spillAhead() {
	if !r.hasCold.Load() || r.config.Durability != None || r.table.Available() >= r.headroom()/2 {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if spare := r.table.Available() + uint64(r.queue.valueBytes); spare < r.headroom()/2 && !r.queue.full() {
		r.spill(1, true)
	}
}

// dropRecord frees key's record, if the disk has it. It needs mu, so that a listing finds the key in memory or on the disk,
// or is told of it.
func (s *shared) dropRecord(key string, size int64) {
	s.tellListings(key)
	if spilled := s.table.Spill(key); spilled {
		s.hasCold.Store(true)
		s.blocks.SetCold(key, true)
		s.spilledBytes.Add(uint64(size))
	}
}
