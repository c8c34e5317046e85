package memtable

import (
	"iter"
	"math/bits"
	"sync/atomic"

	"github.com/remotedram/remotedram/internal/protocol/layout"
)

// index writes the hash index that package layout describes. It is a linear hash table: it grows and shrinks one segment
// at a time, and a key's probes stay within its segment. Clients read it without a lock, so every edit of a bucket goes
// through change. Each method needs the lock of the shard whose key or segment it is given.
type index struct {
	geometry layout.Geometry
	space    []byte
	// segments changes under the lock of the shard whose segment splits or merges. No other shard's keys notice that.
	segments atomic.Uint64
}

type segment [layout.BucketsPerSegment]layout.Bucket

// slotRef names a slot: the address of its bucket, its number there, and how many buckets after the key's home that bucket
// is. The zero slotRef names none.
type slotRef struct {
	bucket      uint64
	slot, probe int
}

func (p slotRef) exists() bool { return p.bucket != 0 }

// init writes an empty index with a power of two of segments.
func (x *index) init(geometry layout.Geometry, space []byte, segments uint64) {
	x.geometry, x.space = geometry, space
	x.segments.Store(segments)
	empty := new(segment)
	for i := range empty {
		empty[i].SetDepth(uint8(bits.Len64(segments) - 1))
	}
	for number := range segments {
		x.store(number, empty)
	}
}

func (x *index) bucket(addr uint64) *layout.Bucket { return (*layout.Bucket)(x.space[addr:]) }

// probe returns the address of the bucket that comes so many after a key's home. Without the lock it is a guess.
func (x *index) probe(h layout.Hash, probe int) uint64 {
	return x.geometry.BucketAddr(h.Segment(x.segments.Load()), h.Bucket(probe))
}

// change edits a bucket and gives it a new stamp. Readers see that after all earlier stores, and before all later ones.
func (x *index) change(addr uint64, edit func(*layout.Bucket)) {
	b := x.bucket(addr)
	layout.Fence()
	edit(b)
	b.SetVersion(b.Version() + 1)
	x.geometry.Sign(b, addr)
	layout.Fence()
}

// restamp tells the readers of a bucket to start over.
func (x *index) restamp(addr uint64) { x.change(addr, func(*layout.Bucket) {}) }

// anyRecord has find accept the first record with the key's tag, which is nearly always the key's own.
func anyRecord(uint64) bool { return true }

// find returns the first slot with a key's tag whose record is wanted, and that record. It stops at the first bucket that
// no key has overflowed past.
func (x *index) find(h layout.Hash, wanted func(record uint64) bool) (slotRef, uint64) {
	for probe := range layout.BucketsPerSegment {
		addr := x.probe(h, probe)
		b := x.bucket(addr)
		for i := b.Match(h.Tag(), 0); i >= 0; i = b.Match(h.Tag(), i+1) {
			if record := b.Slot(i).Record(); wanted(record) {
				return slotRef{addr, i, probe}, record
			}
		}
		if !b.Passed() {
			break
		}
	}
	return slotRef{}, 0
}

// marks returns those of a key's home bucket.
func (x *index) marks(h layout.Hash) layout.Marks { return x.bucket(x.probe(h, 0)).Marks() }

func (x *index) setMarks(addr uint64, marks layout.Marks) {
	if x.bucket(addr).Marks() != marks {
		x.change(addr, func(b *layout.Bucket) { b.SetMarks(marks) })
	}
}

func (x *index) addMarks(h layout.Hash, marks layout.Marks) {
	x.setMarks(x.probe(h, 0), x.marks(h)|marks)
}

// editMarks replaces the marks of each bucket in a segment with what edit returns for them.
func (x *index) editMarks(segment uint64, edit func(layout.Marks) layout.Marks) {
	for i := range layout.BucketsPerSegment {
		addr := x.geometry.BucketAddr(segment, i)
		x.setMarks(addr, edit(x.bucket(addr).Marks()))
	}
}

func (x *index) buckets() uint64 { return x.segments.Load() * layout.BucketsPerSegment }

// records yields the records of one bucket. The buckets of all segments are numbered in a row.
func (x *index) records(number uint64) iter.Seq[uint64] {
	return func(yield func(uint64) bool) {
		b := x.bucket(x.geometry.BucketAddr(number/layout.BucketsPerSegment, int(number%layout.BucketsPerSegment)))
		for i := range layout.SlotsPerBucket {
			if record := b.Slot(i).Record(); record != 0 && !yield(record) {
				return
			}
		}
	}
}

// insert gives a record a slot, and reports false if its segment is full. The buckets on the way are marked as passed
// first, so that a reader can reach the slot as soon as it is filled.
func (x *index) insert(h layout.Hash, record uint64) bool {
	for probe := range layout.BucketsPerSegment {
		addr := x.probe(h, probe)
		if i := x.bucket(addr).EmptySlot(); i >= 0 {
			x.countPassed(h, probe, 1)
			x.change(addr, func(b *layout.Bucket) { b.SetSlot(i, x.newSlot(h.Tag(), record)) })
			return true
		}
	}
	return false
}

func (x *index) newSlot(tag uint16, record uint64) layout.Slot {
	return layout.NewSlot(tag, record, layout.Record(x.space[record:]).Sealed())
}

// point gives a slot, if there is one, another record.
func (x *index) point(p slotRef, record uint64) {
	if p.exists() {
		x.change(p.bucket, func(b *layout.Bucket) { b.SetSlot(p.slot, x.newSlot(b.Slot(p.slot).Tag(), record)) })
	}
}

// remove empties a slot, and undoes what insert did to the buckets on the way.
func (x *index) remove(h layout.Hash, p slotRef) {
	x.change(p.bucket, func(b *layout.Bucket) { b.SetSlot(p.slot, 0) })
	x.countPassed(h, p.probe, -1)
}

// countPassed adds n to the count of overflowed keys in a key's first buckets.
func (x *index) countPassed(h layout.Hash, probes, n int) {
	for probe := range probes {
		x.change(x.probe(h, probe), func(b *layout.Bucket) { b.AddPassed(n) })
	}
}

// baseOf returns the largest power of two that is no more than the segments.
func baseOf(segments uint64) uint64 { return 1 << (bits.Len64(segments) - 1) }

// split adds a segment, whose memory the pool has given up, and moves about half of the keys of one older segment there.
//
// No key changes meanwhile, so a reader may use either state of the old segment, and the depth keeps it from mixing them.
// The new segment is stored first, so that a reader who is sent there finds it complete.
func (x *index) split(halves *[2]segment) {
	added := x.segments.Load()
	old, depth := added-baseOf(added), uint8(bits.Len64(added))
	*halves = [2]segment{}
	for i := range layout.BucketsPerSegment {
		b := x.bucket(x.geometry.BucketAddr(old, i))
		for half := range halves {
			halves[half][i].SetDepth(depth)
			halves[half][i].SetMarks(b.Marks())
			halves[half][i].SetVersion(b.Version())
		}
		for s := range layout.SlotsPerBucket {
			if slot := b.Slot(s); slot != 0 {
				h := x.hashOf(slot)
				halves[h.SegmentAt(depth)>>(depth-1)].add(h, slot)
			}
		}
	}
	x.store(added, &halves[1])
	x.store(old, &halves[0])
	x.segments.Add(1)
}

// merge undoes the latest split and zeroes the last segment, whose memory may then contain
// anything. It changes nothing and reports false if the keys would not fit in one segment.
//
// As in a split, no key changes meanwhile, so a reader may use either state. The merged
// segment is stored first, so that a reader who finds the last one gone finds its keys there.
func (x *index) merge(merged *segment) bool {
	last := x.segments.Load() - 1
	sibling, depth := last-baseOf(last), uint8(bits.Len64(last)-1)
	*merged = segment{}
	for i := range merged {
		low := x.bucket(x.geometry.BucketAddr(sibling, i))
		high := x.bucket(x.geometry.BucketAddr(last, i))
		merged[i].SetDepth(depth)
		merged[i].SetMarks(low.Marks() | high.Marks())
		// Once it is stored, the bucket's version is later than both old ones. So a search that overlaps the merge starts again.
		merged[i].SetVersion(laterVersion(low.Version(), high.Version()))
		for _, b := range [...]*layout.Bucket{low, high} {
			for s := range layout.SlotsPerBucket {
				if slot := b.Slot(s); slot != 0 {
					if added := merged.add(x.hashOf(slot), slot); !added {
						return false
					}
				}
			}
		}
	}
	x.store(sibling, merged)
	clear(x.space[x.geometry.BucketAddr(last, 0):][:layout.SegmentSize])
	layout.Fence()
	x.segments.Store(last)
	return true
}

// laterVersion returns whichever of two buckets' versions is ahead. Versions wrap around.
func laterVersion(a, b uint64) uint64 {
	if int64((a-b)<<(64-layout.BucketVersionBits)) > 0 {
		return a
	}
	return b
}

func (x *index) hashOf(slot layout.Slot) layout.Hash {
	return x.geometry.HashBytes(layout.Record(x.space[slot.Record():]).Key())
}

// add puts a slot in a segment that is being built, and reports false if that is full. In a split it cannot be.
func (s *segment) add(h layout.Hash, slot layout.Slot) bool {
	for probe := range layout.BucketsPerSegment {
		b := &s[h.Bucket(probe)]
		if i := b.EmptySlot(); i >= 0 {
			b.SetSlot(i, slot)
			return true
		}
		b.AddPassed(1)
	}
	return false
}

// store copies a segment that has been built into the index, one bucket at a time.
func (x *index) store(number uint64, s *segment) {
	for i := range s {
		x.change(x.geometry.BucketAddr(number, i), func(b *layout.Bucket) { *b = s[i] })
	}
}
