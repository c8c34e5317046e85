package lookup

import (
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/layout"
	"github.com/remotedram/remotedram/kvstore"
)

// Step is what a lookup needs next, or how it ended.
type Step uint8

const (
	// Read asks for Buf to be filled from Addr, after all earlier reads have
	// completed. Then call [Lookup.Advance].
	Read Step = iota
	// Found means that the record described by Info was current. If a large
	// value's bytes are wanted, read them and then call [Lookup.Confirm].
	Found
	// Confirmed means that the bytes read since Found are that record's.
	Confirmed
	// Missing means that the key had no value.
	Missing
	// Ask means that only the node can tell.
	Ask
)

// maxTries bounds the restarts, so that a busy writer cannot starve a reader.
const maxTries = 3

// reading is the state of a lookup: what its latest read was for.
type reading uint8

const (
	readingBucket       reading = iota
	readingAhead                // several buckets at once
	readingCachedRecord         // a record at the location that the cache gave
	readingRecord               // a record that a slot points to
	readingOtherStamp           // the stamp of a bucket whose slot led to another key
	readingOwnStamp             // the stamp of the key's bucket, after its value was read
	readingOwnHeader            // the header of the key's record, after its value was read
	readingHomeStamp            // the stamp of the home bucket, to prove a miss
)

// Lookup is the search for one key. It is for one goroutine at a time. It can be started again and keeps its buffers,
// so a search need not allocate.
type Lookup struct {
	// Addr and Buf are the read that a step of [Read] asks for.
	Addr uint64
	Buf  []byte

	table   *Table
	key     string
	hash    layout.Hash
	tries   int
	reading reading

	// segment is the part of the index that is searched, and probe counts the buckets from the key's home.
	segment uint64
	probe   int
	// depth, complete and home are what the home bucket said.
	depth    uint8
	complete bool
	home     layout.Stamp
	// bucket is the latest bucket, and slot is the index of its latest slot with the key's tag.
	bucket layout.Bucket
	slot   int
	// ahead has the buckets that were read ahead, from aheadAddr on.
	ahead     []byte
	aheadAddr uint64

	// record has the sealed bytes of the record that the slot in at points to.
	at     location
	record layout.Record
	// again is for reading a stamp or a record's header a second time.
	again [layout.LongHeaderSize]byte
}

// Start begins a search.
func (l *Lookup) Start(t *Table, key string) Step {
	l.table, l.key, l.hash, l.tries = t, key, t.geometry.Hash(key), 0
	if at, ok := t.cache.get(l.hash); ok {
		return l.readRecord(at, readingCachedRecord)
	}
	return l.readHome()
}

// Forget drops the lookup's table and key, so that a recycled lookup does not keep them alive.
func (l *Lookup) Forget() { l.table, l.key = nil, "" }

// Info describes the record that was found. Its Meta is valid until the next step.
func (l *Lookup) Info() (info kvstore.Info) {
	l.table.geometry.Describe(l.record, &info)
	return info
}

// HashAndHits returns the found record's hash and hits, for a report of the read.
func (l *Lookup) HashAndHits() (layout.Hash, uint8) { return l.hash, l.record.Use().Hits }

// Value returns a small record's value, which is valid until the next step and
// needs no confirming.
func (l *Lookup) Value() (value []byte, small bool) {
	if !l.record.Small() {
		return nil, false
	}
	return l.record.Value(), true
}

// ValueAddr returns where the value lies.
func (l *Lookup) ValueAddr() uint64 {
	offset, _ := l.record.ValueSpan()
	return l.at.slot.Record() + offset
}

// Confirm begins the check that the record was not freed or moved while its value was read.
func (l *Lookup) Confirm() Step { return l.readProof() }

// readProof asks for the bytes that show whether the record has stayed in place. Only a long record has a version. A
// shorter one could have moved away and back, so its bucket must not have changed at all.
func (l *Lookup) readProof() Step {
	if !l.record.Long() {
		return l.readStamp(l.at.bucketAddr, readingOwnStamp)
	}
	l.Addr, l.Buf, l.reading = l.at.slot.Record(), l.again[:], readingOwnHeader
	return Read
}

// Advance checks the bytes that were read into Buf, and returns the next step.
func (l *Lookup) Advance() Step {
	switch l.reading {
	case readingBucket:
		return l.checkBucket()
	case readingAhead:
		return l.nextBucket(l.probe)
	case readingCachedRecord, readingRecord:
		return l.checkRecord()
	case readingOtherStamp:
		if layout.Stamp(l.Buf) == l.at.stamp {
			return l.scan(l.slot + 1)
		}
	case readingOwnStamp:
		if layout.Stamp(l.Buf) == l.at.stamp {
			return Confirmed
		}
	case readingOwnHeader:
		if l.record.Stayed(&l.again) {
			return Confirmed
		}
	case readingHomeStamp:
		if layout.Stamp(l.Buf) == l.home {
			return Missing
		}
	}
	return l.restart()
}

// restart begins the search again after it has met a change, unless it is out of tries.
func (l *Lookup) restart() Step {
	l.tries++
	if l.tries > maxTries {
		return Ask
	}
	return l.readHome()
}

func (l *Lookup) readHome() Step {
	l.segment, l.ahead = l.hash.Segment(l.table.segments.Load()), l.ahead[:0]
	return l.readBucket(0)
}

func (l *Lookup) bucketAddr() uint64 {
	return l.table.geometry.BucketAddr(l.segment, l.hash.Bucket(l.probe))
}

func (l *Lookup) readBucket(probe int) Step {
	l.probe, l.reading = probe, readingBucket
	l.Addr, l.Buf = l.bucketAddr(), l.bucket[:]
	return Read
}

// readAheadBuckets is more buckets than a search is likely ever to pass. In a full index, one miss in 50 passes 8.
const readAheadBuckets = 24

// nextBucket goes on to a bucket past the key's home. If the table saves round trips, it reads many buckets at once, and
// takes the later ones from that read.
func (l *Lookup) nextBucket(probe int) Step {
	l.readBucket(probe)
	if l.table.cache == nil {
		return Read
	} else if at := l.Addr - l.aheadAddr; at < uint64(len(l.ahead)) {
		copy(l.bucket[:], l.ahead[at:])
		return l.checkBucket()
	}
	first, count := l.hash.Bucket(probe), readAheadBuckets
	if first+count > layout.BucketsPerSegment { // the search wraps around, so the whole segment is read
		first, count = 0, layout.BucketsPerSegment
	}
	l.ahead = slices.Grow(l.ahead[:0], count*layout.BucketSize)[:count*layout.BucketSize]
	l.aheadAddr = l.table.geometry.BucketAddr(l.segment, first)
	l.Addr, l.Buf, l.reading = l.aheadAddr, l.ahead, readingAhead
	return Read
}

// checkBucket validates the bucket that was read, and then scans it.
func (l *Lookup) checkBucket() Step {
	depth := l.bucket.Depth()
	if !l.table.geometry.Valid(&l.bucket, l.Addr) {
		// A first failure is most often a read that met a write. After another one, it
		// is more likely that the index has shrunk and this memory is no bucket any more.
		if l.probe == 0 && l.tries > 0 {
			l.table.noteShrunk(l.segment)
		}
		return l.restart()
	}
	if l.probe > 0 && depth != l.depth {
		return l.restart()
	}
	if l.hash.SegmentAt(depth) != l.segment {
		// The segment has split. This is not counted as a try: each such step leads to a later segment, so they end.
		split := l.segment
		l.table.noteGrown(layout.SegmentsAtLeast(split, depth))
		l.readHome()
		if l.segment <= split {
			return Ask
		}
		return Read
	}
	if l.probe == 0 {
		l.depth, l.complete, l.home = depth, l.bucket.Complete(), l.bucket.Stamp()
	}
	return l.scan(0)
}

// scan looks for the key's tag in the bucket's slots, starting at from. If none has it, the search goes on to the next
// bucket or ends.
func (l *Lookup) scan(from int) Step {
	l.slot = l.bucket.Match(l.hash.Tag(), from)
	if l.slot >= 0 {
		at := location{l.bucketAddr(), l.bucket.Stamp(), l.bucket.Slot(l.slot)}
		if at.slot.Record()+uint64(at.slot.Sealed()) > l.table.geometry.Size {
			return l.restart()
		}
		return l.readRecord(at, readingRecord)
	}
	switch {
	case l.bucket.Passed() && l.probe+1 < layout.BucketsPerSegment:
		return l.nextBucket(l.probe + 1)
	case !l.complete:
		return Ask
	case l.probe == 0:
		return Missing
	default:
		// Since its home was read, the key may have left a later bucket for the disk, or
		// a merge and a split may have moved it to a bucket that the search had passed.
		return l.readStamp(l.table.geometry.BucketAddr(l.segment, l.hash.Bucket(0)), readingHomeStamp)
	}
}

// readRecord asks for the bytes that a record's seal covers. For a small record those include the value.
func (l *Lookup) readRecord(at location, kind reading) Step {
	l.at, l.reading = at, kind
	l.record = slices.Grow(l.record[:0], at.slot.Sealed())[:at.slot.Sealed()]
	l.Addr, l.Buf = at.slot.Record(), l.record
	return Read
}

// checkRecord validates the record that was read, and compares its key.
func (l *Lookup) checkRecord() Step {
	g := &l.table.geometry
	live := g.Fits(l.record, l.Addr) && g.Live(l.record, l.Addr)
	switch {
	case live && string(l.record.Key()) == l.key:
		if l.reading == readingRecord {
			l.table.cache.put(l.hash, l.at)
		}
		return Found
	case l.reading == readingCachedRecord:
		l.table.cache.put(l.hash, location{})
		return l.readHome()
	case live:
		// Another key has the same tag, or ours was replaced and this one took its
		// memory. Only an unchanged bucket shows which.
		return l.readStamp(l.at.bucketAddr, readingOtherStamp)
	default:
		return l.restart()
	}
}

func (l *Lookup) readStamp(bucketAddr uint64, kind reading) Step {
	l.Addr, l.Buf, l.reading = bucketAddr, l.again[:len(layout.Stamp{})], kind
	return Read
}
