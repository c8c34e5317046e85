package memtable

import (
	"cmp"
	"math/bits"
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/layout"
)

// A record is worth its hits for each of its bytes. A scan gives its records one hit at most, so
// they are the first to go. Time is the bytes written: a turnover is as many as the node has.
const (
	// turnover is its length in the units of a record's stamp, the time of its commit.
	turnover  = 1 << 10
	stampMask = savedNote - 1
	// All hits are halved once there have been new ones for so many times the node's bytes. A write counts as
	// 1/writeShare of a hit, so that a scan makes little be forgotten.
	halfLife, writeShare = 8, 8
	// A new record is spared for this part of a turnover, and for so many times its own size, to give it a chance to be read.
	graceShare, graceSizes = 32, 8
	// maxGhosts bounds the table of the hits of keys that have left.
	maxGhosts = 1 << 22
)

type usage struct {
	// clock counts the bytes committed, and a stamp counts units of them.
	clock, unit uint64
	// wear is the clock of the half-life.
	wear uint64
	// These are the next buckets to look for victims in, and to age.
	hand, agingHand uint64
	agedTo          uint64
	// ghosts has, at the low bits of a key's hash, its top 16 bits, its half-life and its hits.
	ghosts []uint32
}

func (u *usage) stamp() uint32    { return uint32(u.clock / u.unit & stampMask) }
func (u *usage) halfLives() uint8 { return uint8(u.wear / u.unit / turnover / halfLife) }

func bytesOf(r layout.Record) uint64 { return linksSize + r.ValueOffset() + r.ValueLen() }

func (u *usage) addHits(r layout.Record, n uint8) {
	if use := r.Use(); use.Hits < layout.MaxHits {
		use.Hits, u.wear = use.Hits+n, u.wear+uint64(n)*bytesOf(r)
		r.SetUse(use)
	}
}

// admit gives a new record the hits that its key has had.
func (e *Table) admit(r layout.Record, old entry, saved bool) {
	e.usage.clock, e.usage.wear = e.usage.clock+bytesOf(r), e.usage.wear+bytesOf(r)/writeShare
	use := layout.Use{Notes: e.usage.stamp()}
	if saved {
		use.Notes |= savedNote
	}
	if old.record != 0 {
		use.Hits = e.record(old.record).Use().Hits
	} else if hits, known := e.recall(old.hash); known {
		// To be written again, it was most likely missed.
		use.Hits, e.usage.wear = min(hits+1, layout.MaxHits), e.usage.wear+bytesOf(r)
	}
	r.SetUse(use)
}

func (e *Table) remember(h layout.Hash, hits uint8) {
	u := &e.usage
	if size := min(1<<bits.Len64(max(4*e.keys, 1<<10)), maxGhosts); len(u.ghosts) < size {
		u.ghosts = make([]uint32, size)
	}
	u.ghosts[int(h>>8)&(len(u.ghosts)-1)] = uint32(h.Tag()|1)<<16 | uint32(u.halfLives())<<8 | uint32(hits)
}

func (e *Table) recall(h layout.Hash) (hits uint8, known bool) {
	u := &e.usage
	if u.ghosts == nil {
		return 0, false
	}
	ghost := u.ghosts[int(h>>8)&(len(u.ghosts)-1)]
	if uint16(ghost>>16) != h.Tag()|1 {
		return 0, false
	}
	return uint8(ghost) >> (u.halfLives() - uint8(ghost>>8)), true
}

// Touch counts reads that a client has made by itself. One of a key with the same tag may count instead.
func (e *Table) Touch(hashes []layout.Hash) {
	for some := range slices.Chunk(hashes, PrefetchKeys) {
		e.mu.Lock()
		e.prefetch(some, false)
		for _, h := range some {
			if _, at := e.index.find(h, func(record uint64) bool { return record != 0 }); at != 0 {
				e.usage.addHits(e.record(at), layout.HitStride(e.record(at).Use().Hits))
			}
		}
		e.mu.Unlock()
	}
}

// TouchCold counts a read of a key that is not resident, and returns its hits.
func (e *Table) TouchCold(key string) uint8 {
	e.mu.Lock()
	defer e.mu.Unlock()
	h := e.geometry.Hash(key)
	hits, _ := e.recall(h)
	hits = min(hits+1, layout.MaxHits)
	e.remember(h, hits)
	return hits
}

// Victim is a key whose memory could be put to better use.
type Victim struct {
	Key string
	Summary
	Hits uint8
	// Bytes is the memory that it takes.
	Bytes uint64
	// Worth orders victims. Young ones have at least [Young].
	Worth float64
}

// Young is more than any record is worth once it has had its chance.
const Young = 1 << 10

func (e *Table) worth(use layout.Use, bytes uint64) float64 {
	age := float64((e.usage.stamp()-use.Notes)&stampMask) / turnover
	switch grace := min(1.0/graceShare+graceSizes*float64(bytes)/float64(e.geometry.Size), 0.75); {
	case age < grace:
		return Young + float64(use.Hits) + 1 - age
	case use.Hits == 0:
		return grace / age / 2 / float64(bytes)
	default:
		return (float64(use.Hits) + 0.5/(1+age)) / float64(bytes)
	}
}

// Appraise returns what a key is worth, resident or not. Bytes is 0 for a cold one.
func (e *Table) Appraise(key string, s Summary) Victim {
	e.mu.Lock()
	defer e.mu.Unlock()
	v, found := Victim{Key: key, Summary: s}, e.find(key)
	if found.record == 0 {
		// Each has been a victim already, so all are worth less than any resident one.
		v.Hits, _ = e.recall(found.hash)
		v.Worth = -float64(s.Payload) / (float64(v.Hits) + 0.5)
		return v
	}
	use := e.record(found.record).Use()
	v.Hits, v.Bytes = use.Hits, e.pool.Size(blockOf(found.record))
	v.Worth = e.worth(use, v.Bytes)
	return v
}

// A search for victims weighs so many records, and returns the few that are worth least. It gives up
// after so many buckets or records.
const sampleSize, sampleVictims, sampleReach = 32, 4, 1 << 10

// Victims returns a few resident keys, the least worth first, of a sample of those that accept takes.
// accept must not keep key or use the engine.
func (e *Table) Victims(accept func(key []byte, s Summary) bool) []Victim {
	type weighed struct {
		record uint64
		worth  float64
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.age()
	sample := make([]weighed, 0, sampleSize+layout.SlotsPerBucket)
	for reach := int(min(sampleReach, e.index.buckets())); reach > 0 && len(sample) < sampleSize; reach-- {
		for at := range e.index.records(e.usage.hand) {
			if r := e.record(at); accept(r.Key(), summaryOf(r)) {
				sample = append(sample, weighed{at, e.worth(r.Use(), e.pool.Size(blockOf(at)))})
			}
		}
		e.usage.hand++
	}
	slices.SortFunc(sample, func(a, b weighed) int { return cmp.Compare(a.worth, b.worth) })
	victims := make([]Victim, min(len(sample), sampleVictims, 1+len(sample)/8))
	for i := range victims {
		r := e.record(sample[i].record)
		victims[i] = Victim{string(r.Key()), summaryOf(r), r.Use().Hits, e.pool.Size(blockOf(sample[i].record)), sample[i].worth}
	}
	return victims
}

// age halves the hits of the buckets whose turn has come. It runs only while room is short.
func (e *Table) age() {
	u := &e.usage
	period := halfLife * e.geometry.Size
	u.agedTo = max(u.agedTo, u.wear-min(u.wear, period))
	for step, left := period/e.index.buckets(), 256; u.agedTo+step <= u.wear && left > 0; left-- {
		for at := range e.index.records(u.agingHand) {
			use := e.record(at).Use()
			use.Hits /= 2
			e.record(at).SetUse(use)
		}
		u.agedTo, u.agingHand = u.agedTo+step, u.agingHand+1
	}
}
