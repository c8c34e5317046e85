package store

import (
	"errors"
	"math"
	"time"

	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store/alloc"
	"github.com/remotedram/remotedram/internal/store/memtable"
	"github.com/remotedram/remotedram/kvstore"
)

// When memory is short, a store with a disk spills values to it, and a store without one asks its [Reclaimer] to evict.
// If neither helps, the write is refused in one of two ways. The store is full if waiting would not help. It is busy if
// the memory is taken only for a while: by other transfers, or by values that a working disk has yet to save. A client
// repeats a write that was refused as busy.
//
// The node cannot simply wait until memory is free. A replicated write has a reservation on its primary while it needs
// one on each backup, and a stream has a reservation while it needs a larger one. So writes can wait for each other in a
// circle, and a refusal makes one of them give its memory back.

const (
	// quickTries bounds the attempts of a call that may not wait.
	quickTries = 16
	// unpinPause is one wait for clients to end their pins and reservations.
	unpinPause = 2 * time.Millisecond
	// fillPauses is how many such waits the reservations that are being filled get to join the write queue.
	fillPauses = 25
	// busyPauses is how many such waits a client's write makes before it may be refused as busy. Another node's write
	// waits for as long as it may, since its value has come further.
	busyPauses = 2 * fillPauses
)

// Reclaimer frees the memory of a store without a disk, by deleting keys that may be deleted.
type Reclaimer interface {
	// MayReclaim reports whether Reclaim could free anything. It is called before every write, so it must be fast.
	MayReclaim() bool
	// Reclaim tries to free so many bytes, and returns how many it freed.
	Reclaim(w Wait, bytes uint64) (uint64, error)
}

// SetReclaimer must be called before the store's first use, if at all.
func (s *Store) SetReclaimer(r Reclaimer) { s.reserver.reclaimer = r }

// Reserve returns memory for a value of size bytes, and spills or reclaims if too little is free. It returns
// [request.ErrBusy] if the memory is taken only for a while. The caller must apply or abort the reservation.
func (s *Store) Reserve(w Wait, key string, size uint64, meta []byte) (Reservation, error) {
	// Most puts find memory at once, and need nothing of the search.
	reservation, err := s.table.Reserve(key, size, meta, memtable.Attempt{Last: s.reserver.cannotFree()})
	if err != nil {
		return s.reserver.reserve(w, key, size, meta, true)
	}
	s.reserver.spillAhead()
	return reservation, nil
}

// Grow enlarges a reservation to size bytes, and finds the memory as [Store.Reserve] does. The reservation may move, so
// nobody may be writing to it. After an error it is unchanged.
func (s *Store) Grow(w Wait, r *Reservation, size uint64) error {
	return s.reserver.allocate(w, allocation{
		try:      func(attempt memtable.Attempt) error { return s.table.Grow(r, size, attempt) },
		forecast: func() alloc.Forecast { return s.table.ForecastGrow(r, size) },
	})
}

// reserver finds memory for reservations. spill.go has its methods for a store with a disk.
type reserver struct {
	*shared
	counts    *Counts
	reclaimer Reclaimer
}

// allocation is one call's need for memory.
type allocation struct {
	// try makes one attempt, as [memtable.Table.Reserve] does.
	try func(memtable.Attempt) error
	// forecast says what to expect of later attempts. It is nil for a read, which is never refused as busy.
	forecast func() alloc.Forecast

	// These are the state of one search, which works on a copy of the allocation.

	// pauses counts the waits of unpinPause.
	pauses int
	// horizon is how many entries had ever been queued when the search first found pinned records in its way.
	horizon uint64
}

func (a *allocation) isWrite() bool { return a.forecast != nil }

// cannotFree reports whether the store has no way to free memory.
func (r *reserver) cannotFree() bool {
	return r.disk == nil && (r.reclaimer == nil || !r.reclaimer.MayReclaim())
}

// reserve is [Store.Reserve], for a write or for the load of a cold value.
func (r *reserver) reserve(w Wait, key string, size uint64, meta []byte, writing bool) (reservation Reservation, err error) {
	a := allocation{try: func(attempt memtable.Attempt) (err error) {
		reservation, err = r.table.Reserve(key, size, meta, attempt)
		return err
	}}
	if writing {
		a.forecast = func() alloc.Forecast { return r.table.ForecastReserve(key, size, meta) }
	}
	err = r.allocate(w, a)
	if err == nil {
		r.spillAhead()
	}
	return reservation, err
}

// allocate searches for memory and, if it finds none for a write, decides whether the store is full or busy.
func (r *reserver) allocate(w Wait, a allocation) error {
	err := r.search(w, a)
	if !a.isWrite() || !lacksMemory(err) {
		return err
	}
	switch forecast := a.forecast(); {
	case !r.mayFit(forecast):
		return err
	case forecast.Contended:
		return request.ErrBusy
	}
	// The pins that were in the way may have ended just after the last attempt.
	err = r.search(w, a)
	if lacksMemory(err) && r.busy(a) {
		return request.ErrBusy
	}
	return err
}

// lacksMemory reports whether err is a plain refusal for lack of memory, which blames neither the disk nor other transfers.
func lacksMemory(err error) bool {
	return err != nil && errors.Is(err, kvstore.ErrFull) && !errors.Is(err, request.ErrDiskBehind) && !errors.Is(err, request.ErrBusy)
}

// busy reports whether a write may find memory once the transfers under way have ended, or would now that they have.
func (r *reserver) busy(a allocation) bool {
	forecast := a.forecast()
	return forecast.FitsNow || forecast.Contended && r.mayFit(forecast)
}

// mayFit reports whether the store could free enough memory if no transfer were under way.
func (r *reserver) mayFit(f alloc.Forecast) bool {
	return f.FitsBetweenPins && (r.disk != nil || f.Shortfall == 0 || f.Shortfall <= uint64(r.counts.Evictable("")))
}

// search repeats an allocation until it succeeds or time is up. Each round makes one attempt, which says what is short. It
// then spills or reclaims, and goes on at once if that has freed anything. If not, it waits briefly for pins to end.
//
// When waiting is pointless or time is up, it makes a last try. That one settles for less, such as an index that stays too
// small, and its error is the one that a client can be shown.
func (r *reserver) search(w Wait, a allocation) error {
	lastTry := memtable.Attempt{Last: true, MayWait: w.Allowed()}
	if r.cannotFree() {
		return a.try(lastTry)
	}
	a.horizon = math.MaxUint64
	// Others may take what is freed, so the search is known to be in vain only once it has freed more than all of memory.
	for tries, totalFreed := 0, uint64(0); totalFreed < 2*r.table.Geometry().Size; tries++ {
		err := a.try(memtable.Attempt{MayWait: w.Allowed()})
		short, isShort := errors.AsType[*memtable.Shortage](err)
		var freed uint64
		var waited bool
		switch {
		case !isShort:
			return err
		case !w.Allowed() && (tries == quickTries || short.Bytes == 0 || short.Obstructed && r.disk == nil):
			return ErrWouldWait
		case short.Obstructed && r.disk == nil && w.HasMemory && !w.Strict:
			// Once the caller has committed its own reservations, nothing more may have to be evicted.
			return short
		case r.disk != nil:
			freed, waited, err = r.spillOrWait(w, &a, short.Bytes)
		case short.Bytes > 0:
			freed, err = r.reclaimer.Reclaim(w, short.Bytes)
		default:
			err = nil // only pins are in the way, and no eviction would help
		}
		totalFreed += freed
		switch {
		case err != nil:
			return err
		case freed > 0 || waited:
			// Something has changed, so the next attempt follows at once.
		case !w.Allowed() && r.disk != nil:
			return ErrWouldWait
		// The caller's own pins may be what is in the way.
		case w.HasMemory && short.Obstructed:
			return short
		// Nothing more can be evicted, or the caller may not wait any longer.
		case short.Bytes > 0 && r.disk == nil || w.HasMemory || w.Expired():
			return a.try(lastTry)
		case a.isWrite() && !w.Strict && a.pauses == busyPauses && r.busy(a):
			return request.ErrBusy
		default:
			a.pauses++
			_ = retry.Sleep(w.Context, unpinPause) // the next round notices if the context has ended
		}
	}
	return a.try(lastTry)
}
