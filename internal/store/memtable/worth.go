package memtable

import (
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/remotedram/remotedram/internal/protocol/layout"
)

// When memory is short, the records that are worth least are spilled or evicted. A record is worth its hits for each of
// its bytes. A scan gives its records one hit at most, so they are the first to go. Three things refine that:
//
//   - A new record is spared for a while, to give it a chance to be read.
//   - All hits are halved now and then, so that old ones count for less.
//   - A table of ghosts remembers the hits of keys that have left memory, and a key that comes back gets them again.
//
// Time is measured in bytes, so none of this depends on how fast the node is used. A turnover is the time in which as
// many bytes are committed as the node has memory. No list orders the records: victims are the worst of a small sample.

const (
	// A record's birth is the time of its commit, in ticks. It lies in the bits of [layout.Use] below savedBit, and so
	// wraps around after 8 turnovers. A record that has lasted so long is spared again for a while, which does no harm.
	ticksPerTurnover = 1 << 6
	birthMask        = savedBit - 1
	// All hits are halved once there have been new ones for halfLife times the node's bytes.
	halfLife = 8
	// A write counts toward that as 1/writeDivisor of a hit, so that little is forgotten during a scan.
	writeDivisor = 8
	// A new record is spared for 1/graceDivisor of a turnover, and for graceSizes times its own size.
	graceDivisor, graceSizes = 32, 8
	// maxGhosts bounds the tables of ghosts, of all shards together.
	maxGhosts = 1 << 22
	// young is more than any record is worth once it is no longer spared.
	young = 1 << 10
)

// usage keeps the clocks. The hits of resident keys are in their records.
type usage struct {
	// size is the bytes of the node's space, and unit is those of one tick.
	size, unit uint64
	// batch is how many bytes a shard counts by itself before it adds them to a clock, so that cores seldom share one.
	batch uint64
	// committed counts the bytes that have been committed. It is the clock of births.
	committed atomic.Uint64
	// touched counts the bytes that have been hit. It is the clock of the half-life.
	touched atomic.Uint64
	// victimBucket is the next bucket to be searched for victims. It changes under the lock of that bucket's shard.
	victimBucket atomic.Uint64

	// agingMu guards the rest. Hits are halved up to the time agedTo, and agingBucket is the next to have them halved.
	agingMu             sync.Mutex
	agedTo, agingBucket uint64
}

func (u *usage) init(size, shards uint64) {
	u.size, u.unit = size, size/ticksPerTurnover
	u.batch = u.unit / shards / 4
}

// shardUsage is a shard's part of the clocks, and its ghosts.
type shardUsage struct {
	// These have yet to be added to the clocks of the same names.
	committed, touched uint64
	// ghosts is indexed by some bits of a key's hash. Each has the key's tag (16 bits), the count of half-lives when it
	// left (8), and its hits (8). A ghost simply replaces any other at its index.
	ghosts []uint32
}

func (u *usage) now() uint16      { return uint16(u.committed.Load() / u.unit & birthMask) }
func (u *usage) halfLives() uint8 { return uint8(u.touched.Load() / u.size / halfLife) }

// advance adds bytes to a clock, by way of a shard's part of it.
func (u *usage) advance(clock *atomic.Uint64, part *uint64, bytes uint64) {
	*part += bytes
	if *part >= u.batch {
		clock.Add(*part)
		*part = 0
	}
}

// bytesOf returns about how much memory a record takes.
func bytesOf(r layout.Record) uint64 {
	offset, size := r.ValueSpan()
	return maxLinksSize + offset + size
}

// addHits counts reads of a record, unless it has the most hits already.
func (s *shard) addHits(r layout.Record, n uint8) {
	if use, u := r.Use(), &s.table.usage; use.Hits < layout.MaxHits {
		use.Hits += n
		u.advance(&u.touched, &s.usage.touched, uint64(n)*bytesOf(r))
		r.SetUse(use)
	}
}

// ghost returns the place of a key's ghost. The lowest bits of the hash are the same for all keys of the shard.
func (u *shardUsage) ghost(h layout.Hash) *uint32 { return &u.ghosts[int(h>>8)&(len(u.ghosts)-1)] }

// remember makes a ghost. The table of them grows with the number of resident keys, and is emptied when it does.
func (s *shard) remember(h layout.Hash, hits uint8) {
	size := min(1<<bits.Len64(max(4*uint64(s.keys.Load()), 1<<10)), maxGhosts/len(s.table.shards))
	if len(s.usage.ghosts) < size {
		s.usage.ghosts = make([]uint32, size)
	}
	*s.usage.ghost(h) = uint32(h.Tag()|1)<<16 | uint32(s.table.usage.halfLives())<<8 | uint32(hits)
}

// recall returns the hits of a key's ghost, halved for each half-life since it was made.
func (s *shard) recall(h layout.Hash) (hits uint8, known bool) {
	if s.usage.ghosts == nil {
		return 0, false
	}
	ghost := *s.usage.ghost(h)
	if uint16(ghost>>16) != h.Tag()|1 {
		return 0, false
	}
	return uint8(ghost) >> (s.table.usage.halfLives() - uint8(ghost>>8)), true
}

// worth returns that of a record which takes so many bytes. Among records with equal hits, the older is worth less.
func (u *usage) worth(use layout.Use, bytes uint64) float64 {
	age := float64((u.now()-use.Notes)&birthMask) / ticksPerTurnover
	switch grace := min(1.0/graceDivisor+graceSizes*float64(bytes)/float64(u.size), 0.75); {
	case age < grace:
		return young + float64(use.Hits) + 1 - age
	case use.Hits == 0:
		return grace / age / 2 / float64(bytes)
	default:
		return (float64(use.Hits) + 0.5/(1+age)) / float64(bytes)
	}
}

// initUse gives a new record its birth, and the hits that its key has had.
func (s *shard) initUse(r layout.Record, old location, saved bool) {
	u, bytes := &s.table.usage, bytesOf(r)
	u.advance(&u.committed, &s.usage.committed, bytes)
	use, touched := layout.Use{Notes: u.now()}, bytes/writeDivisor
	if saved {
		use.Notes |= savedBit
	}
	if old.record != 0 {
		use.Hits = s.table.record(old.record).Use().Hits
	} else if hits, known := s.recall(old.hash); known {
		// A key that is written again after it has left was most likely missed by a read, which counts as a hit.
		use.Hits = min(hits+1, layout.MaxHits)
		touched += bytes
	}
	u.advance(&u.touched, &s.usage.touched, touched)
	r.SetUse(use)
}

// Touch counts reads that a client has made by itself. Only hashes are compared, so a read may count for another key with
// the same tag.
func (t *Table) Touch(hashes []layout.Hash) {
	for some := range slices.Chunk(hashes, PrefetchKeys) {
		t.prefetch(some, false)
		for _, h := range some {
			s := t.shardOf(uint64(h))
			s.Lock()
			if _, at := t.index.find(h, anyRecord); at != 0 {
				s.addHits(t.record(at), layout.HitStride(t.record(at).Use().Hits))
			}
			s.Unlock()
		}
	}
}

// TouchCold counts a read of a key that is not resident, and returns its hits.
func (t *Table) TouchCold(key string) uint8 {
	h := t.geometry.Hash(key)
	s := t.shardOf(uint64(h))
	s.Lock()
	defer s.Unlock()
	hits, _ := s.recall(h)
	hits = min(hits+1, layout.MaxHits)
	s.remember(h, hits)
	return hits
}

// Victim is a candidate for spilling or eviction.
type Victim struct {
	Key string
	Summary
	Hits uint8
	// Bytes is the memory that it takes, which is 0 for a cold key.
	Bytes uint64
	// Worth orders victims: the lowest should go first.
	Worth float64
}

// Appraise returns what a key is worth, resident or not.
func (t *Table) Appraise(key string, summary Summary) Victim {
	s, found := t.lockKey(key)
	defer s.Unlock()
	v := Victim{Key: key, Summary: summary}
	if found.record == 0 {
		// A cold key has been a victim already, so it is worth less than any resident one.
		v.Hits, _ = s.recall(found.hash)
		v.Worth = -float64(summary.Payload) / (float64(v.Hits) + 0.5)
		return v
	}
	s.appraise(found.record, &v)
	return v
}

// appraise sets the Hits, Bytes and Worth of a record's victim. It needs the lock.
func (s *shard) appraise(record uint64, v *Victim) {
	t := s.table
	use := t.record(record).Use()
	v.Hits, v.Bytes = use.Hits, t.pool.Size(record)
	if s.Moving(record) {
		v.Bytes = bytesOf(t.record(record)) // Its block covers the gap that it slides over too.
	}
	v.Worth = t.usage.worth(use, v.Bytes)
}

const (
	// A search for victims compares sampleSize records, and returns up to sampleVictims of them.
	sampleSize, sampleVictims = 32, 4
	// It gives up after sampleBuckets buckets. That is one segment of each shard, so it covers an index that has never grown.
	sampleBuckets = maxShards * layout.BucketsPerSegment
)

// Victims samples the resident keys that accept takes, and returns the few that are worth least, in rising order. Each
// sample goes on in the index where the last one stopped. accept must not keep key, or use the table.
func (t *Table) Victims(accept func(key []byte, s Summary) bool) []Victim {
	t.ageHits()
	victims, sampled := make([]Victim, 0, sampleVictims+1), 0
	consider := func(s *shard, record uint64) {
		var v Victim
		key := t.record(record).Key()
		s.summarize(record, &v.Summary)
		if !accept(key, v.Summary) {
			return
		}
		sampled++
		s.appraise(record, &v)
		place := len(victims)
		for place > 0 && v.Worth < victims[place-1].Worth {
			place--
		}
		if place < sampleVictims {
			v.Key = string(key)
			victims = slices.Insert(victims, place, v)[:min(len(victims)+1, sampleVictims)]
		}
	}
	for left := min(sampleBuckets, t.index.buckets()); left > 0 && sampled < sampleSize; {
		left -= t.visitNextBuckets(left, sampleSize-sampled, consider)
	}
	return victims[:min(len(victims), 1+sampled/8)]
}

// visitNextBuckets passes visit the records from victimBucket on, under one hold of their shard's lock. It stops at the end
// of the segment, or at either limit. It returns how many buckets to count for that, which is at least one.
func (t *Table) visitNextBuckets(maxBuckets uint64, maxRecords int, visit func(s *shard, record uint64)) uint64 {
	cursor := &t.usage.victimBucket
	segment := cursor.Load() / layout.BucketsPerSegment
	s := t.shardOf(segment)
	s.Lock()
	defer s.Unlock()
	first := cursor.Load()
	if first/layout.BucketsPerSegment != segment {
		return 1 // another search has finished the segment
	} else if segment >= t.Segments() {
		cursor.Store(0) // the index has shrunk
		return 1
	}
	next, end := first, min(first+maxBuckets, (segment+1)*layout.BucketsPerSegment)
	if s.keys.Load() == 0 {
		next = end
	}
	for visited := 0; next < end && visited < maxRecords; next++ {
		visited += s.visitRecords(next, visit)
	}
	cursor.Store(next % t.index.buckets())
	return next - first
}

// visitBucket passes visit the records of one bucket, under their shard's lock. Any number is valid, because the buckets
// are numbered as a ring.
func (t *Table) visitBucket(number uint64, visit func(s *shard, record uint64)) {
	number %= t.index.buckets()
	s := t.shardOf(number / layout.BucketsPerSegment)
	s.Lock()
	defer s.Unlock()
	if number >= t.index.buckets() {
		return // the index has just shrunk
	}
	s.visitRecords(number, visit)
}

// visitRecords passes visit the records of one of the shard's buckets, and returns their number.
func (s *shard) visitRecords(bucket uint64, visit func(s *shard, record uint64)) (count int) {
	for record := range s.table.index.records(bucket) {
		s.table.load(record-maxLinksSize, cacheLine)
		count++
	}
	for record := range s.table.index.records(bucket) {
		visit(s, record)
	}
	return count
}

// ageHits halves the hits in the buckets whose turn has come, so that each bucket has one turn in a half-life. It runs
// only while memory is short, and catches up on at most one half-life, 256 buckets at a time.
func (t *Table) ageHits() {
	u := &t.usage
	if locked := u.agingMu.TryLock(); !locked {
		return
	}
	defer u.agingMu.Unlock()
	period, touched := halfLife*u.size, u.touched.Load()
	u.agedTo = max(u.agedTo, touched-min(touched, period))
	for step, left := period/t.index.buckets(), 256; u.agedTo+step <= touched && left > 0; left-- {
		t.visitBucket(u.agingBucket, func(_ *shard, record uint64) {
			use := t.record(record).Use()
			if use.Hits == 1 {
				// The record is born again, or it would go before all the younger ones that have never been read.
				use.Notes = use.Notes&savedBit | u.now()
			}
			use.Hits /= 2
			t.record(record).SetUse(use)
		})
		u.agedTo += step
		u.agingBucket++
	}
}
