package memtable

import (
	"cmp"
	"math/bits"
	"slices"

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
	// A record's birth is the time of its commit, in ticks. It lies in the bits of [layout.Use] below savedBit.
	ticksPerTurnover = 1 << 10
	birthMask        = savedBit - 1
	// All hits are halved once there have been new ones for halfLife times the node's bytes.
	halfLife = 8
	// A write counts toward that as 1/writeDivisor of a hit, so that little is forgotten during a scan.
	writeDivisor = 8
	// A new record is spared for 1/graceDivisor of a turnover, and for graceSizes times its own size.
	graceDivisor, graceSizes = 32, 8
	// maxGhosts bounds the table of ghosts.
	maxGhosts = 1 << 22
	// young is more than any record is worth once it is no longer spared.
	young = 1 << 10
)

// usage keeps the clocks and the ghosts. The hits of resident keys are in their records. The table's mu guards it.
type usage struct {
	// size is the bytes of the node's space, and unit is those of one tick.
	size, unit uint64
	// committed counts the bytes that have been committed. It is the clock of births.
	committed uint64
	// touched counts the bytes that have been hit. It is the clock of the half-life, and hits are halved up to agedTo.
	touched, agedTo uint64
	// These are the next buckets to look for victims in, and to halve the hits of.
	victimBucket, agingBucket uint64
	// ghosts is indexed by some bits of a key's hash. Each has the key's tag (16 bits), the count of half-lives when it
	// left (8), and its hits (8). A ghost simply replaces any other at its index.
	ghosts []uint32
}

func (u *usage) now() uint32      { return uint32(u.committed / u.unit & birthMask) }
func (u *usage) halfLives() uint8 { return uint8(u.touched / u.unit / ticksPerTurnover / halfLife) }

// bytesOf returns about how much memory a record takes.
func bytesOf(r layout.Record) uint64 { return linksSize + r.ValueOffset() + r.ValueLen() }

// addHits counts reads of a record, unless it has the most hits already.
func (u *usage) addHits(r layout.Record, n uint8) {
	if use := r.Use(); use.Hits < layout.MaxHits {
		use.Hits += n
		u.touched += uint64(n) * bytesOf(r)
		r.SetUse(use)
	}
}

// remember makes a ghost. The table of them grows with the number of resident keys, and is emptied when it does.
func (u *usage) remember(h layout.Hash, hits uint8, keys uint64) {
	if size := min(1<<bits.Len64(max(4*keys, 1<<10)), maxGhosts); len(u.ghosts) < size {
		u.ghosts = make([]uint32, size)
	}
	u.ghosts[int(h>>8)&(len(u.ghosts)-1)] = uint32(h.Tag()|1)<<16 | uint32(u.halfLives())<<8 | uint32(hits)
}

// recall returns the hits of a key's ghost, halved for each half-life since it was made.
func (u *usage) recall(h layout.Hash) (hits uint8, known bool) {
	if u.ghosts == nil {
		return 0, false
	}
	ghost := u.ghosts[int(h>>8)&(len(u.ghosts)-1)]
	if uint16(ghost>>16) != h.Tag()|1 {
		return 0, false
	}
	return uint8(ghost) >> (u.halfLives() - uint8(ghost>>8)), true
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
func (t *Table) initUse(r layout.Record, old location, saved bool) {
	u := &t.usage
	u.committed += bytesOf(r)
	u.touched += bytesOf(r) / writeDivisor
	use := layout.Use{Notes: u.now()}
	if saved {
		use.Notes |= savedBit
	}
	if old.record != 0 {
		use.Hits = t.record(old.record).Use().Hits
	} else if hits, known := u.recall(old.hash); known {
		// A key that is written again after it has left was most likely missed by a read, which counts as a hit.
		use.Hits = min(hits+1, layout.MaxHits)
		u.touched += bytesOf(r)
	}
	r.SetUse(use)
}

// Touch counts reads that a client has made by itself. Only hashes are compared, so a read may count for another key with
// the same tag.
func (t *Table) Touch(hashes []layout.Hash) {
	for some := range slices.Chunk(hashes, PrefetchKeys) {
		t.mu.Lock()
		t.prefetch(some, false)
		for _, h := range some {
			if _, at := t.index.find(h, anyRecord); at != 0 {
				t.usage.addHits(t.record(at), layout.HitStride(t.record(at).Use().Hits))
			}
		}
		t.mu.Unlock()
	}
}

// TouchCold counts a read of a key that is not resident, and returns its hits.
func (t *Table) TouchCold(key string) uint8 {
	t.mu.Lock()
	defer t.mu.Unlock()
	h := t.geometry.Hash(key)
	hits, _ := t.usage.recall(h)
	hits = min(hits+1, layout.MaxHits)
	t.usage.remember(h, hits, t.keys)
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
func (t *Table) Appraise(key string, s Summary) Victim {
	t.mu.Lock()
	defer t.mu.Unlock()
	v, found := Victim{Key: key, Summary: s}, t.find(key)
	if found.record == 0 {
		// A cold key has been a victim already, so it is worth less than any resident one.
		v.Hits, _ = t.usage.recall(found.hash)
		v.Worth = -float64(s.Payload) / (float64(v.Hits) + 0.5)
		return v
	}
	use := t.record(found.record).Use()
	v.Hits, v.Bytes = use.Hits, t.pool.Size(blockOf(found.record))
	v.Worth = t.usage.worth(use, v.Bytes)
	return v
}

// A search for victims compares sampleSize records, and returns up to sampleVictims of them. It gives up after
// sampleBuckets buckets.
const sampleSize, sampleVictims, sampleBuckets = 32, 4, 1 << 10

// Victims samples the resident keys that accept takes, and returns the few that are worth least, in rising order. Each
// sample goes on in the index where the last one stopped. accept must not keep key, or use the table.
func (t *Table) Victims(accept func(key []byte, s Summary) bool) []Victim {
	type sampled struct {
		record uint64
		worth  float64
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.ageHits()
	sample := make([]sampled, 0, sampleSize+layout.SlotsPerBucket)
	for left := min(sampleBuckets, t.index.buckets()); left > 0 && len(sample) < sampleSize; left-- {
		for at := range t.index.records(t.usage.victimBucket) {
			if r := t.record(at); accept(r.Key(), summaryOf(r)) {
				sample = append(sample, sampled{at, t.usage.worth(r.Use(), t.pool.Size(blockOf(at)))})
			}
		}
		t.usage.victimBucket++
	}
	slices.SortFunc(sample, func(a, b sampled) int { return cmp.Compare(a.worth, b.worth) })
	victims := make([]Victim, min(len(sample), sampleVictims, 1+len(sample)/8))
	for i := range victims {
		r := t.record(sample[i].record)
		victims[i] = Victim{string(r.Key()), summaryOf(r), r.Use().Hits, t.pool.Size(blockOf(sample[i].record)), sample[i].worth}
	}
	return victims
}

// ageHits halves the hits in the buckets whose turn has come, so that each bucket has one turn in a half-life. It runs
// only while memory is short, and catches up on at most one half-life, 256 buckets at a time.
func (t *Table) ageHits() {
	u := &t.usage
	period := halfLife * u.size
	u.agedTo = max(u.agedTo, u.touched-min(u.touched, period))
	for step, left := period/t.index.buckets(), 256; u.agedTo+step <= u.touched && left > 0; left-- {
		for at := range t.index.records(u.agingBucket) {
			use := t.record(at).Use()
			use.Hits /= 2
			t.record(at).SetUse(use)
		}
		u.agedTo += step
		u.agingBucket++
	}
}
