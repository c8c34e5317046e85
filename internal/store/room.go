package store

import (
	"errors"
	"math"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store/alloc"
	"github.com/remotedram/remotedram/internal/store/disk"
	"github.com/remotedram/remotedram/internal/store/memtable"
)

// Reclaimer frees the memory of a store without a disk, by deleting what may be deleted.
type Reclaimer interface {
	// MayReclaim is asked before every write.
	MayReclaim() bool
	// Reclaim tries to free so many bytes, and returns how many it did.
	Reclaim(w Wait, bytes uint64) (uint64, error)
}

// SetReclaimer comes before the store's first use.
func (s *Store) SetReclaimer(r Reclaimer) { s.reclaimer = r }

// Reserve is [memtable.Table.Reserve] that makes room, by spilling or reclaiming. It
// returns [request.ErrBusy] if that room is taken only for a while.
func (s *Store) Reserve(w Wait, key string, size uint64, meta []byte) (memtable.Reservation, error) {
	// Most puts to a plain store find room at once, and this spares them the rest.
	if s.cannotMakeRoom() {
		if room, err := s.table.Reserve(key, size, meta, true); err == nil {
			return room, nil
		}
	}
	return s.reserve(w, key, size, meta, true)
}

func (s *Store) reserve(w Wait, key string, size uint64, meta []byte, writing bool) (room memtable.Reservation, err error) {
	r := need{try: func(insist bool) (err error) {
		room, err = s.table.Reserve(key, size, meta, insist)
		return err
	}}
	if writing {
		r.outlook = func() alloc.Outlook { return s.table.ReserveOutlook(key, size, meta) }
	}
	err = s.withRoom(w, r)
	if err == nil && s.disk != nil && s.config.Durability == None {
		s.spillAhead()
	}
	return room, err
}

// Grow is [memtable.Table.Grow] that makes room.
func (s *Store) Grow(w Wait, room *memtable.Reservation, size uint64) error {
	return s.withRoom(w, need{
		try:     func(insist bool) error { return s.table.Grow(room, size, insist) },
		outlook: func() alloc.Outlook { return s.table.GrowOutlook(room, size) },
	})
}

// quickTries bounds the work of a call that may not wait, and holdPause is the wait for a client to let go of memory.
const quickTries, holdPause = 16, 2 * time.Millisecond

// busyPauses is how many such waits a client's write makes before it may be refused as busy.
// Another node's write waits for as long as it may, since its value has come further.
const busyPauses = 2 * commitPauses

// search is one call's for room.
type search struct {
	Wait
	writing bool
	// pauses counts its waits for clients. horizon is the count of queued entries when it first found held records in its way.
	pauses  int
	horizon uint64
}

func (s *Store) cannotMakeRoom() bool {
	return s.disk == nil && (s.reclaimer == nil || !s.reclaimer.MayReclaim())
}

// searchRoom runs a request, and spills, reclaims or waits between its attempts.
func (s *Store) searchRoom(w Wait, r need) error {
	try, writing := r.try, r.outlook != nil
	if s.cannotMakeRoom() {
		return try(true)
	}
	// Others may take the room that is made, so only more than a memory's worth shows that it is in vain.
	search := search{Wait: w, writing: writing, horizon: math.MaxUint64}
	for tries, total := 0, uint64(0); total < 2*s.table.Geometry().Size; tries++ {
		err := try(false)
		short, isShort := errors.AsType[*memtable.Shortage](err)
		if !isShort {
			return err
		} else if !w.Allowed() && (tries == quickTries || short.Bytes == 0 || short.Obstructed && s.disk == nil) {
			return ErrWouldWait
		} else if short.Obstructed && s.disk == nil && w.HasMemory && !w.Strict {
			// Once the caller has committed what it holds, nothing more may have to go.
			return short
		}
		var freed uint64
		var waited bool
		if s.disk != nil {
			freed, waited, err = s.spill(&search, short.Bytes)
		} else if err = nil; short.Bytes > 0 {
			freed, err = s.reclaimer.Reclaim(w, short.Bytes)
		}
		switch total += freed; {
		case err != nil:
			return err
		case freed > 0 || waited:
		case !w.Allowed() && s.disk != nil:
			return ErrWouldWait
		case w.HasMemory && short.Obstructed:
			return short
		case short.Bytes > 0 && s.disk == nil || w.HasMemory || w.Expired():
			return try(true)
		case writing && !w.Strict && search.pauses == busyPauses && s.busy(r):
			return request.ErrBusy
		default:
			search.pauses++
			time.Sleep(holdPause)
		}
	}
	return try(true)
}

// spill frees memory, or waits until the disk may have. If held records are in the way, a caller that
// holds some itself waits only up to its horizon.
func (s *Store) spill(w *search, bytes uint64) (freed uint64, waited bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	j := &s.journal
	if bytes > 0 {
		freed = s.shed(bytes, w.writing && s.outrun(w))
	} else if w.HasMemory {
		w.horizon = min(w.horizon, j.queued)
	}
	if freed > 0 || len(j.queue) == 0 || bytes == 0 && j.saved >= w.horizon {
		return freed, false, nil
	}
	return 0, true, s.awaitSpilling(w.Wait)
}

// commitPauses is how long the values that are being filled get to join the queue.
const commitPauses = 25

// outrun reports whether writes take so much memory that they should wait, and not push out what is being read.
func (s *Store) outrun(w *search) bool {
	bytes := s.journal.bytes
	if bytes > 0 || w.pauses < commitPauses && !w.HasMemory {
		bytes += s.table.Reserved()
	}
	return bytes > int64(s.table.Geometry().Size/4)
}

// shedBatch bounds the victims of one call, which holds mu.
const shedBatch = 1 << 10

// shed drops the records that are worth least, up to so many bytes, and returns how many. With
// durability none it has the disk take those that it lacks, which are dropped then. If sparing, it drops none that has hits.
func (s *Store) shed(bytes uint64, sparing bool) (freed uint64) {
	j, lazy := &s.journal, s.config.Durability == None
	// A record that is saved again, after damage, stays until that is done.
	accept := func(key []byte, v memtable.Summary) bool {
		_, staged := j.staged[string(key)]
		return (v.Saved || lazy) && (j.unsaved[string(key)] == nil || staged && v.Saved)
	}
	// Only with nothing to wait for is the whole index searched.
	misses := 4
	if len(j.queue) == 0 {
		misses += int(s.table.Segments() / 4)
	}
	for taken := 0; misses > 0 && taken < shedBatch; {
		before := taken
		for _, v := range s.table.Victims(accept) {
			switch {
			case freed >= bytes || lazy && (freed+uint64(j.bytes) >= bytes+s.headroom() || j.full()):
				return freed
			case !v.Saved:
				s.enqueueResident(v.Key, true)
				taken++
			case v.Hits == 0 || !sparing:
				s.drop(v.Key, v.Size)
				freed, taken = freed+v.Bytes, taken+1
			}
		}
		if freed >= bytes {
			break
		} else if taken == before {
			misses--
		}
	}
	return freed
}

// headroom is the memory that durability none keeps free, or about to be, so that writes need not wait for the disk.
func (s *Store) headroom() uint64 { return min(s.table.Geometry().Size/4, 2*commitFileBytes) }

func (s *Store) spillAhead() {
	pool := s.table.Stats().Pool
	s.mu.Lock()
	defer s.mu.Unlock()
	// Until the first spill, all of memory is for values.
	if spare := pool.Capacity - pool.Used + uint64(s.journal.bytes); s.hasCold.Load() && spare < s.headroom()/2 && !s.journal.full() {
		s.shed(1, true)
	}
}

func (s *Store) enqueueResident(key string, spill bool) {
	if pinned, presence := s.table.Pin(key, false); presence == memtable.Resident {
		s.enqueueValue(&entry{Update: disk.Update{Mutation: request.Mutation{Key: key}, Fresh: s.journal.unsaved[key] == nil}, spill: spill}, pinned)
	}
}

// drop needs mu, so that a listing finds the key on one side or the other.
func (s *Store) drop(key string, size int64) {
	if s.table.Spill(key) {
		s.hasCold.Store(true)
		s.spilled.Add(uint64(size))
	}
}
