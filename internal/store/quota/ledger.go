// Package quota counts a node's keys, by partition and by the prefix of each policy, and enforces the prefixes' quotas.
// It does no I/O: the store tells it of every change, and lists keys for it.
//
// The counts are exact, once each prefix has been counted. The quotas are approximate in a cluster, because a node learns
// only with its leases what the others have under a prefix.
//
// The package has no lock of its own. The store's lock guards the [Ledger], so that a change is counted in the same step
// in which it is queued and made readable. [Counts] takes that lock for the layers above the store.
//
// ledger.go keeps the counts, limit.go enforces the quotas, and counts.go answers questions about both.
package quota

import (
	"encoding/binary"
	"errors"
	"maps"
	"math/bits"
	"slices"
	"strings"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/store/memtable"
	"github.com/remotedram/remotedram/kvstore"
)

// Ledger has a [Tally] for each policy. All its methods need the store's lock, and [Ledger.SetMap] comes first.
type Ledger struct {
	// Map is the latest that SetMap was given, or nil. Callers only read it.
	Map *clustermap.Map
	// primaryOf has the partitions whose primary is this node. It stays in the CPU's cache, where the map does not.
	primaryOf clustermap.Set
	// tallies are in the order of their prefixes. The first has the empty prefix, and so counts all keys.
	tallies []*Tally
	// changed has the keys that have changed since [Ledger.BeginPage], with their new state. It is nil between pages.
	changed map[string]memtable.Summary
}

// Count is the number of some keys, and their bytes with meta and value.
type Count struct {
	Keys, Bytes int64
	// Digest is the sum of their [Fingerprint]s, so it is the same for two copies that have the same writes.
	Digest uint64
}

// Add adds other to c.
func (c *Count) Add(other Count) {
	c.Keys += other.Keys
	c.Bytes += other.Bytes
	c.Digest += other.Digest
}

// Fingerprint stands for one write in a digest, and is 0 for none. A generation is never reused, not even for another
// key, so the key need not be part of it.
func Fingerprint(generation kvstore.Generation) uint64 {
	if generation == (kvstore.Generation{}) {
		return 0
	}
	// Two rounds of wyhash's mixing. Every put takes two fingerprints, and a call of a general hash would show in that.
	first, second := binary.LittleEndian.Uint64(generation[:8]), binary.LittleEndian.Uint64(generation[8:])
	high, low := bits.Mul64(first^0xa0761d6478bd642f, second^0xe7037ed1a0b428db)
	high, low = bits.Mul64(high^0x8ebc6af09c88c6e3, low^0x589965cc75374cc3)
	return high ^ low
}

// Tally counts all keys with the prefix of one policy, including those that also have a longer policy's prefix.
type Tally struct {
	clustermap.Policy
	// VictimCursor is the key at which the store's walk for victims goes on.
	VictimCursor string

	partitions []Count
	// asPrimary is the sum of the partitions whose primary is this node.
	asPrimary Count
	// unpinnedBytes is about how much memory the keys take that were not written as pinned.
	unpinnedBytes int64

	// Until counted is set, the tally has only the keys before countedUpTo. damaged means that it can count no further.
	counted, damaged bool
	countedUpTo      string
	created          time.Time

	// These are bytes of the quota. promised is what admitted writes will add. remote is what the other nodes had at the
	// leader's latest report, and unreported is what this node has added since.
	promised, remote, unreported int64
	// remoteKnown is whether there has been such a report.
	remoteKnown bool
}

// keyOverhead is about how much memory a key takes beside its payload.
const keyOverhead = 80

func unpinnedBytes(s *memtable.Summary) int64 {
	if s.Pinned || !s.Exists() {
		return 0
	}
	return s.Payload + keyOverhead
}

// Account counts the change of a key from old to next.
func (l *Ledger) Account(key string, old, next *memtable.Summary) {
	if l.changed != nil {
		l.changed[key] = *next
	}
	for _, t := range l.tallies {
		if strings.HasPrefix(key, t.Prefix) && (t.counted || key < t.countedUpTo) {
			l.add(t, key, old, next)
		}
	}
}

func (l *Ledger) add(t *Tally, key string, old, next *memtable.Summary) {
	number := l.Map.PartitionOf(key)
	change := Count{next.Keys() - old.Keys(), next.Payload - old.Payload, Fingerprint(next.Generation) - Fingerprint(old.Generation)}
	t.partitions[number].Add(change)
	t.unpinnedBytes += unpinnedBytes(next) - unpinnedBytes(old)
	if l.primaryOf.Has(number) {
		t.asPrimary.Add(change)
		t.unreported += change.Bytes
	}
}

// SetMap adopts the policies and the primaries of a map. empty says that the store has no keys, and matters only for the
// first map. A prefix that had a policy before keeps its tally. A new one must be counted, unless there are no keys.
func (l *Ledger) SetMap(self clustermap.NodeID, m *clustermap.Map, empty bool) {
	if l.Map != nil {
		empty = l.tallies[0].counted && !slices.ContainsFunc(l.tallies[0].partitions, func(c Count) bool { return c.Keys > 0 })
	}
	policies := m.Policies
	if _, found := policies.Find(""); !found {
		policies = policies.With(clustermap.Policy{})
	}
	l.Map, l.primaryOf = m, clustermap.NewSet(len(m.Partitions))
	for number := range m.Partitions {
		if m.Partitions[number].Primary() == self {
			l.primaryOf.Add(number)
		}
	}
	var tallies []*Tally
	for _, p := range policies {
		t := l.find(p.Prefix)
		if t == nil {
			t = &Tally{created: time.Now(), counted: empty, partitions: make([]Count, len(m.Partitions))}
		}
		before := t.asPrimary.Bytes
		// t still has its old policy here. A quota that is new must wait for the leader's next report.
		t.remoteKnown = t.remoteKnown && t.Quota > 0
		t.Policy, t.asPrimary = p, Count{}
		for number := range m.Partitions {
			if l.primaryOf.Has(number) {
				t.asPrimary.Add(t.partitions[number])
			}
		}
		// What the node has gained as a primary came from the other nodes, and what it has lost went to them.
		t.remote = max(t.remote+before-t.asPrimary.Bytes, 0)
		tallies = append(tallies, t)
	}
	l.tallies = tallies
}

// find returns the tally of a policy's prefix, or nil.
func (l *Ledger) find(prefix string) *Tally {
	if i := slices.IndexFunc(l.tallies, func(t *Tally) bool { return t.Prefix == prefix }); i >= 0 {
		return l.tallies[i]
	}
	return nil
}

// BeginPage returns a tally that is not yet counted, or nil, and the query for its next page of keys. The caller lists
// that page without the lock, and passes it to [Ledger.EndPage].
//
// Writes go on meanwhile, and the page may or may not show them. So the ledger remembers the keys that change until
// EndPage, and counts those by their latest state. staged has the changes that are accounted for but not yet readable,
// which a listing may miss too.
func (l *Ledger) BeginPage(staged map[string]memtable.Summary) (*Tally, kvstore.Query) {
	for _, t := range l.tallies {
		if !t.counted && !t.damaged {
			l.changed = map[string]memtable.Summary{}
			maps.Copy(l.changed, staged)
			return t, kvstore.Query{Prefix: t.Prefix, Start: t.countedUpTo}
		}
	}
	return nil, kvstore.Query{}
}

// EndPage counts the page that [Ledger.BeginPage] asked for, unless its listing failed with err.
func (l *Ledger) EndPage(t *Tally, page kvstore.Page, err error) {
	changed := l.changed
	l.changed, t.damaged = nil, errors.Is(err, kvstore.ErrDataLost)
	if err != nil {
		return
	}
	for _, e := range page.Entries {
		if _, stale := changed[e.Key]; !stale {
			listed := memtable.Summarize(e.Key, &e.Info)
			l.add(t, e.Key, &memtable.Summary{}, &listed)
		}
	}
	for key, now := range changed {
		if strings.HasPrefix(key, t.Prefix) && key >= t.countedUpTo && (key < page.Next || page.Next == "") {
			l.add(t, key, &memtable.Summary{}, &now)
		}
	}
	t.countedUpTo, t.counted = page.Next, page.Next == ""
}
