package store

import (
	"encoding/binary"
	"math/bits"
	"slices"
	"strings"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store/disk"
	"github.com/remotedram/remotedram/internal/store/memtable"
	"github.com/remotedram/remotedram/kvstore"
)

// ledger counts the keys, by partition and by the prefix of each policy.
type ledger struct {
	m *clustermap.Map
	// leads has the partitions that the node is the primary of. It stays in the CPU's cache, where the map does not.
	leads clustermap.Set
	// tallies are in the order of their prefixes. The first has the empty one.
	tallies []*tally
	// changed has the keys that have changed while a page is read for counting. Otherwise it is nil.
	changed    map[string]memtable.Summary
	expiryHand string
}

// Count is of keys, and of their bytes with meta and value.
type Count struct {
	Keys, Bytes int64
	// Digest is the sum of their [Fingerprint]s, so it is the same for two copies that have the same writes.
	Digest uint64
}

func (c *Count) add(other Count) {
	c.Keys += other.Keys
	c.Bytes += other.Bytes
	c.Digest += other.Digest
}

// Fingerprint stands for one write in a digest, and is 0 for none. A generation is never
// reused, not even for another key, so the key need not be part of it.
func Fingerprint(generation kvstore.Generation) uint64 {
	if generation == (kvstore.Generation{}) {
		return 0
	}
	// Two rounds of wyhash's mixing. Every put takes two fingerprints, and a call of a general hash would show in that.
	high, low := bits.Mul64(binary.LittleEndian.Uint64(generation[:8])^0xa0761d6478bd642f, binary.LittleEndian.Uint64(generation[8:])^0xe7037ed1a0b428db)
	high, low = bits.Mul64(high^0x8ebc6af09c88c6e3, low^0x589965cc75374cc3)
	return high ^ low
}

// tally counts all keys with a prefix, those of longer prefixes too.
type tally struct {
	clustermap.Policy
	partitions []Count
	// led is the sum of the partitions that the node is the primary of.
	led Count
	// unpinned is about the room that the keys which are not pinned take.
	unpinned int64
	// Until it is counted, it has only the keys before upTo.
	counted, damaged bool
	upTo             string
	made             time.Time
	// hand is where the walk for victims goes on.
	hand string

	// Of the quota: what writes under way may add, what other nodes had at the latest
	// grant, if there has been one, and what this one has added since.
	promised, elsewhere, unreported int64
	heard                           bool
}

func presence(s memtable.Summary) int64 {
	if s.Exists() {
		return 1
	}
	return 0
}

// keyOverhead is about what a key takes beside its payload.
const keyOverhead = 80

func unpinned(s memtable.Summary) int64 {
	if s.Pinned || !s.Exists() {
		return 0
	}
	return s.Payload + keyOverhead
}

func (l *ledger) account(key string, old, next memtable.Summary) {
	if l.changed != nil {
		l.changed[key] = next
	}
	for _, t := range l.tallies {
		if strings.HasPrefix(key, t.Prefix) && (t.counted || key < t.upTo) {
			l.add(t, key, old, next)
		}
	}
}

func (l *ledger) add(t *tally, key string, old, next memtable.Summary) {
	number := l.m.PartitionOf(key)
	change := Count{presence(next) - presence(old), next.Payload - old.Payload, Fingerprint(next.Generation) - Fingerprint(old.Generation)}
	t.partitions[number].add(change)
	t.unpinned += unpinned(next) - unpinned(old)
	if l.leads.Has(number) {
		t.led.add(change)
		t.unreported += change.Bytes
	}
}

// SetMap comes before the first change, and before any that follows from a newer map. The disk keeps the map too.
func (s *Store) SetMap(self clustermap.NodeID, m *clustermap.Map) {
	empty := s.table.Stats().Keys == 0 && !s.hasCold.Load()
	s.mu.Lock()
	defer s.mu.Unlock()
	l, policies := &s.ledger, m.Policies
	if _, found := policies.Find(""); !found {
		policies = policies.With(clustermap.Policy{})
	}
	leads := clustermap.NewSet(len(m.Partitions))
	for number := range m.Partitions {
		if m.Partitions[number].Primary() == self {
			leads.Add(number)
		}
	}
	var tallies []*tally
	for _, p := range policies {
		t := &tally{made: time.Now(), counted: empty && l.m == nil || l.m != nil && l.tallies[0].counted && l.tallies[0].empty()}
		if i := slices.IndexFunc(l.tallies, func(old *tally) bool { return old.Prefix == p.Prefix }); i >= 0 {
			t = l.tallies[i]
		} else {
			t.partitions = make([]Count, len(m.Partitions))
		}
		led := t.led.Bytes
		t.Policy, t.led, t.heard = p, Count{}, t.heard && t.Quota > 0
		for number := range m.Partitions {
			if leads.Has(number) {
				t.led.add(t.partitions[number])
			}
		}
		// What the node now leads has come from elsewhere, and what it no longer does has gone there.
		t.elsewhere = max(t.elsewhere+led-t.led.Bytes, 0)
		tallies = append(tallies, t)
	}
	if l.m == nil {
		s.journal.mapVersion = 0 // a newer one on the disk is of an era that never began
	}
	l.leads, l.m, l.tallies = leads, m, tallies
	s.keepMap(m)
}

// countWait is how long writes under a quota wait for its count. After that the count so far is what they are held to.
const countWait = 2 * time.Second

func (t *tally) usable() bool { return t.counted || time.Since(t.made) > countWait }

func (t *tally) empty() bool {
	return !slices.ContainsFunc(t.partitions, func(c Count) bool { return c.Keys > 0 })
}

// SaveMap has the disk keep a map that the node does not act on yet.
func (s *Store) SaveMap(m *clustermap.Map) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.keepMap(m)
}

func (s *Store) keepMap(m *clustermap.Map) {
	if j := &s.journal; s.disk != nil && m.Version > j.mapVersion {
		// The entry only makes sure of a commit, and lets a flush wait for it.
		j.newMap, j.mapVersion = m, m.Version
		j.enqueue(&entry{Update: disk.Update{Mutation: request.Mutation{Key: mapNote}}, note: true})
	}
}

// Partition returns what the node has of one. After a restart that is too little, until it is counted.
func (s *Counts) Partition(number int) (c Count, counted bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.ledger.tallies[0].partitions[number], s.ledger.tallies[0].counted
}

// PrimaryFraction returns how many partitions the node is the primary of, and about what share of its keys' room they take.
func (s *Counts) PrimaryFraction() (partitions int, share float64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var led, all int64
	for number, c := range s.ledger.tallies[0].partitions {
		room := c.Bytes + c.Keys*keyOverhead
		all += room
		if s.ledger.leads.Has(number) {
			led += room
			partitions++
		}
	}
	return partitions, float64(led) / float64(max(all, 1))
}

// BytesByPrimary returns the bytes of the node's keys, by their primaries.
func (s *Counts) BytesByPrimary() map[clustermap.NodeID]int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	bytes := map[clustermap.NodeID]int64{}
	for number, c := range s.ledger.tallies[0].partitions {
		if c.Keys > 0 {
			bytes[s.ledger.m.Partitions[number].Primary()] += c.Bytes
		}
	}
	return bytes
}

// Usage is what a node has of a policy's prefix, as a primary.
type Usage struct {
	clustermap.Policy
	Count
	// Usable is whether the count is done, or has been waited for long enough.
	Counted, Usable bool
}

// PrefixUsage returns that of each policy, the empty prefix's first. It returns none before the first map.
func (s *Counts) PrefixUsage() (uses []Usage) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, t := range s.ledger.tallies {
		uses = append(uses, Usage{t.Policy, t.led, t.counted, t.usable()})
	}
	return uses
}

// Counts is what a store has counted of its keys, by partition and by the prefix of each policy.
type Counts Store

// Counts returns the counts of the store's keys.
func (s *Store) Counts() *Counts { return (*Counts)(s) }
