package memtable

import (
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/layout"
	"github.com/remotedram/remotedram/kvstore"
)

// extras is how a shard finds room for [layout.Extras]. Which of them a record needs is known only at its commit, which
// cannot fail. But room for all in every record would take a tenth of the memory of small ones. So:
//
//  1. A reservation has room for the extras that the shard's recent commits have needed.
//  2. A commit that needs more copies the record to a larger block.
//  3. If no such block is free, the extras overflow to the Go heap. The record then stays unsealed, so that clients ask the
//     node for it. While any has overflowed, later reservations keep their room. So only the reservations that are open
//     when an extra comes into use can overflow.
type extras struct {
	// expected has the extras of step 1. It may be read without the shard's lock.
	expected atomic.Uint32
	// recent has the extras that commits have needed since expected was last reduced, and commits counts those commits.
	recent   layout.Extras
	commits  int
	overflow map[uint64]overflow
}

// overflow has the fields of a record that it has no room for.
type overflow struct {
	generation kvstore.Generation
	expires    time.Time
}

// forgetAfter is how many commits must do without an extra before it is no longer expected.
const forgetAfter = 256

func (x *extras) expect() layout.Extras { return layout.Extras(x.expected.Load()) }

// learn notes what a commit has needed.
func (x *extras) learn(needed layout.Extras) {
	x.recent |= needed
	x.commits++
	if x.commits >= forgetAfter && len(x.overflow) == 0 {
		x.expected.Store(uint32(x.recent))
		x.recent, x.commits = 0, 0
	} else if needed&^x.expect() != 0 {
		x.expected.Or(uint32(needed))
	}
}

func (x *extras) overflows(record uint64) bool {
	if len(x.overflow) == 0 {
		return false
	}
	_, found := x.overflow[record]
	return found
}

// addOverflow keeps the extras of info for a record.
func (x *extras) addOverflow(record uint64, info *kvstore.Info) {
	if x.overflow == nil {
		x.overflow = map[uint64]overflow{}
	}
	x.overflow[record] = overflow{info.Generation, info.Expires.Truncate(time.Millisecond)}
}

// complete adds to a record's description what has overflowed, if anything has.
func (x *extras) complete(record uint64, info *kvstore.Info) {
	if o, found := x.overflow[record]; found {
		info.Generation, info.Expires = o.generation, o.expires
	}
}

// moved follows a record to its new address.
func (x *extras) moved(from, to uint64) {
	if o, found := x.overflow[from]; found {
		delete(x.overflow, from)
		x.overflow[to] = o
	}
}

// fit returns the record that a reservation's commit is to use, and whether it has room for the extras. That is the
// reservation's own, cut down to the value's size, or else a larger copy.
func (t *Table) fit(r *Reservation, size uint64, needed layout.Extras) (record uint64, hasRoom bool) {
	t.record(r.record).SetValueLen(size)
	n := t.record(r.record).Size(size, needed)
	if t.pool.Holds(r.record, n) {
		if size < uint64(len(r.Value)) {
			t.pool.Trim(r.shard.Shard, r.record, n)
		}
		return r.record, true
	}
	larger, found := t.pool.Alloc(r.shard.Shard, n)
	if !found {
		return r.record, false
	}
	t.copyRecord(r.record, larger)
	r.shard.discard(r.record)
	return larger, true
}
