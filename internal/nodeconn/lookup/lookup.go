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

type reading uint8

const (
	readingBucket reading = iota
	readingRun
	readingRemembered
	readingRecord
	readingOtherSlot
	readingOwnSlot
	readingHomeAgain
)

// Lookup is the search for one key. It can be used again, and keeps its buffers.
type Lookup struct {
	Addr uint64
	Buf  []byte

	table   *Table
	key     string
	hash    layout.Hash
	tries   int
	reading reading

	segment    uint64
	probe      int
	depth      uint8
	complete   bool
	departures uint32
	bucket     layout.Bucket
	slot       int
	// run has the buckets that were read ahead, from runAddr on.
	run     []byte
	runAddr uint64

	at      location
	record  layout.Record
	version [layout.VersionSize]byte
}

// Start begins a search.
func (l *Lookup) Start(t *Table, key string) Step {
	l.table, l.key, l.hash, l.tries = t, key, t.geometry.Hash(key), 0
	if at, ok := t.cache.get(l.hash); ok {
		return l.readRecord(at, readingRemembered)
	}
	return l.readHome()
}

// Forget drops what the lookup points to, so that keeping it keeps nothing else.
func (l *Lookup) Forget() { l.table, l.key = nil, "" }

// Info describes the record that was found. Its Meta is valid until the next step.
func (l *Lookup) Info() kvstore.Info { return l.record.Info() }

// Use returns the found record's hash and hits, for a report of the read.
func (l *Lookup) Use() (layout.Hash, uint8) { return l.hash, l.record.Use().Hits }

// Value returns a small record's value, which is valid until the next step and
// needs no confirming.
func (l *Lookup) Value() (value []byte, small bool) {
	if !l.record.Small() {
		return nil, false
	}
	return l.record.Value(), true
}

// ValueAddr returns where the value lies.
func (l *Lookup) ValueAddr() uint64 { return l.at.slot.Record + l.record.ValueOffset() }

// Confirm checks that the record was not freed or moved while its value was read.
func (l *Lookup) Confirm() Step {
	return l.readSlot(readingOwnSlot)
}

// Advance judges the bytes that were read.
func (l *Lookup) Advance() Step {
	switch l.reading {
	case readingBucket:
		return l.judgeBucket()
	case readingRun:
		return l.nextBucket(l.probe)
	case readingRemembered, readingRecord:
		return l.judgeRecord()
	case readingHomeAgain:
		if !l.table.geometry.Valid(&l.bucket, l.Addr) || l.bucket.Depth() != l.depth || l.bucket.Departures() != l.departures {
			return l.retry()
		}
		return Missing
	}
	switch {
	case layout.SlotVersion(l.version[:]) != l.at.slot.Version:
		return l.retry()
	case l.reading == readingOwnSlot:
		return Confirmed
	default:
		return l.scan(l.slot + 1)
	}
}

func (l *Lookup) retry() Step {
	if l.tries++; l.tries > maxTries {
		return Ask
	}
	return l.readHome()
}

func (l *Lookup) readHome() Step {
	l.segment, l.run = l.hash.Segment(l.table.segments.Load()), l.run[:0]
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

// runBuckets is more than a search is likely ever to pass. In a full index one miss in 50 passes 8.
const runBuckets = 24

// nextBucket goes on past the key's home. Where round trips are dear, one read has all buckets that this will take.
func (l *Lookup) nextBucket(probe int) Step {
	if l.readBucket(probe); l.table.cache == nil {
		return Read
	} else if at := l.Addr - l.runAddr; at < uint64(len(l.run)) {
		copy(l.bucket[:], l.run[at:])
		return l.judgeBucket()
	}
	first, count := l.hash.Bucket(probe), runBuckets
	if first+count > layout.BucketsPerSegment { // the run wraps around
		first, count = 0, layout.BucketsPerSegment
	}
	l.run, l.runAddr = slices.Grow(l.run[:0], count*layout.BucketSize)[:count*layout.BucketSize], l.table.geometry.BucketAddr(l.segment, first)
	l.Addr, l.Buf, l.reading = l.runAddr, l.run, readingRun
	return Read
}

func (l *Lookup) judgeBucket() Step {
	depth := l.bucket.Depth()
	if !l.table.geometry.Valid(&l.bucket, l.Addr) {
		// A first failure is most often a read that met a write. After another one, it
		// is more likely that the index has shrunk and this memory is no bucket any more.
		if l.probe == 0 && l.tries > 0 {
			l.table.doubt(l.segment)
		}
		return l.retry()
	}
	if l.probe > 0 && depth != l.depth {
		return l.retry()
	}
	if l.hash.SegmentAt(depth) != l.segment {
		// The segment has split. Each such step leads to a later one, so they end.
		split := l.segment
		l.table.learn(layout.SegmentsAtLeast(split, depth))
		if l.readHome(); l.segment <= split {
			return Ask
		}
		return Read
	}
	if l.probe == 0 {
		l.depth, l.complete, l.departures = depth, l.bucket.Complete(), l.bucket.Departures()
	}
	return l.scan(0)
}

// scan looks at the bucket's slots from one on, and then at the next bucket.
func (l *Lookup) scan(from int) Step {
	if l.slot = l.bucket.Match(l.hash.Tag(), from); l.slot >= 0 {
		at := location{layout.SlotAddr(l.bucketAddr(), l.slot), l.bucket.Slot(l.slot)}
		if at.slot.Record == 0 || at.slot.Record+uint64(at.slot.Sealed) > l.table.geometry.Size {
			return l.retry()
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
		l.readBucket(0)
		l.reading = readingHomeAgain
		return Read
	}
}

func (l *Lookup) readRecord(at location, kind reading) Step {
	l.at, l.reading = at, kind
	l.record = slices.Grow(l.record[:0], at.slot.Sealed)[:at.slot.Sealed]
	l.Addr, l.Buf = at.slot.Record, l.record
	return Read
}

func (l *Lookup) judgeRecord() Step {
	g := &l.table.geometry
	live := g.Fits(l.record, l.Addr) && g.Live(l.record, l.Addr)
	switch {
	case live && string(l.record.Key()) == l.key:
		if l.reading == readingRecord {
			l.table.cache.put(l.hash, l.at)
		}
		return Found
	case l.reading == readingRemembered:
		l.table.cache.put(l.hash, location{})
		return l.readHome()
	case live:
		// Another key has the same tag, or ours was replaced and this one took its
		// memory. Only an unchanged slot shows which.
		return l.readSlot(readingOtherSlot)
	default:
		return l.retry()
	}
}

func (l *Lookup) readSlot(kind reading) Step {
	l.reading = kind
	l.Addr, l.Buf = l.at.slotAddr, l.version[:]
	return Read
}
