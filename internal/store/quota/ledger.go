// Package quota counts a node's keys, by partition and by the prefix of each policy, and enforces the prefixes' quotas.
// It does no I/O: the store tells it of every change, and lists keys for it.
//
// The counts are exact, once each prefix has been counted. The quotas are approximate in a cluster, because a node learns
// only with its leases what the others have under a prefix.
//
// The partitions are divided among stripes, and a stripe's lock guards their counts. A change takes only that of its key.
// What concerns all keys, such as a new map, takes the locks of all stripes in order. Tally.mu comes after them. It guards
// the bytes of one quota, and only a write that changes those takes it.
//
// ledger.go keeps the counts, limit.go enforces the quotas, and counts.go answers questions about both. owners.go tracks
// the compound values that have keys here, and blocks.go the blocks of KV caches.
package quota

import (
	"encoding/binary"
	"errors"
	"math/bits"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store/blocks"
	"github.com/remotedram/remotedram/internal/store/memtable"
	"github.com/remotedram/remotedram/kvstore"
)

// Ledger has a [Tally] for each policy. It is safe for concurrent use, but the caller serializes [Ledger.SetMap],
// [Ledger.BeginPage] and [Ledger.EndPage]. SetMap comes before the first change.
type Ledger struct {
	// view changes only under the locks of all stripes.
	view    atomic.Pointer[view]
	stripes [stripeCount]stripe
	owners  owners
	blocks  *blocks.Order
}

// NewLedger returns a ledger that has no map yet. It keeps an order of the node's blocks up to date.
func NewLedger(order *blocks.Order) *Ledger {
	l := &Ledger{owners: owners{byOwner: map[string]*ownerState{}}, blocks: order}
	l.view.Store(new(view))
	return l
}

const stripeCount, cacheLine = 64, 64

// stripe is the partitions whose numbers are equal modulo stripeCount.
type stripe struct {
	// mu guards changed, and those partitions' counts in all tallies.
	mu parallel.BriefMutex
	// changed has the keys that have changed since [Ledger.BeginPage], with their new state. It is nil between pages.
	changed map[string]memtable.Summary
	_       [cacheLine - 16]byte
}

// view is what the ledger has taken from one map. It is immutable.
type view struct {
	// m is nil before the first map.
	m *clustermap.Map
	// primaryOf has the partitions whose primary is this node. It stays in the CPU's cache, where the map does not.
	primaryOf clustermap.Set
	// policies are in the order of their prefixes. The first has the empty prefix, and so counts all keys.
	policies []policy
	hasQuota bool
}

// policy is a policy with the tally of its prefix, which outlasts changes of the policy.
type policy struct {
	clustermap.Policy
	tally *Tally
}

// partitionOf returns a key's partition, or 0 before the first map.
func (v *view) partitionOf(key string) int {
	if v.m == nil {
		return 0
	}
	return v.m.PartitionOf(key)
}

// Map returns the latest that [Ledger.SetMap] was given, or nil. Callers only read it.
func (l *Ledger) Map() *clustermap.Map { return l.view.Load().m }

func (l *Ledger) lockAll() {
	for i := range l.stripes {
		l.stripes[i].mu.Lock()
	}
}

func (l *Ledger) unlockAll() {
	for i := range l.stripes {
		l.stripes[i].mu.Unlock()
	}
}

// Count is the number of some keys, and their bytes with meta and value.
type Count struct {
	Keys, Bytes int64
	// Digest is the sum of their [Fingerprint]s, so it is the same for two copies that have the same writes.
	Digest uint64
	// Hidden is how many of the keys are hidden ones.
	Hidden int64
	// UnreplicatedBytes is about how much room the unreplicated values take, and is 0 only if there is none.
	// UnreplicatedDigest is their part of Digest.
	UnreplicatedBytes  int64
	UnreplicatedDigest uint64
}

// Add adds other to c.
func (c *Count) Add(other Count) {
	c.Keys += other.Keys
	c.Bytes += other.Bytes
	c.Digest += other.Digest
	c.Hidden += other.Hidden
	c.UnreplicatedBytes += other.UnreplicatedBytes
	c.UnreplicatedDigest += other.UnreplicatedDigest
}

// unreplicated returns what a value adds to [Count.UnreplicatedBytes] and [Count.UnreplicatedDigest].
func unreplicated(s *memtable.Summary) (bytes int64, digest uint64) {
	if !request.IsUnreplicated(s.Generation) {
		return 0, 0
	}
	return s.Payload + keyOverhead, Fingerprint(s.Generation)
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
	Prefix  string
	created time.Time
	// Each partition and share is guarded by its stripe.
	partitions []Count
	shares     []share

	// Until counted is set, the tally has only the keys before countedUpTo. damaged means that it can count no further.
	// These change under the locks of all stripes.
	counted     atomic.Bool
	damaged     bool
	countedUpTo string

	// VictimCursor is the key at which the store's walk for victims goes on. The store guards it.
	VictimCursor string

	// mu guards the rest, which is kept up only while the prefix has a quota.
	mu parallel.BriefMutex
	// These are bytes of the quota. own is what this node has as a primary, and promised is what admitted writes will add.
	// remote is what the other nodes had at the leader's latest report, and unreported is what this node has added since.
	own, promised, remote, unreported int64
	// remoteKnown is whether there has been such a report.
	remoteKnown bool
}

// share is one stripe's part of a tally's sums.
type share struct {
	// asPrimary is the sum of the partitions whose primary is this node.
	asPrimary Count
	// unpinnedBytes is about how much memory the keys take that were not written as pinned. It may be read without a lock.
	unpinnedBytes atomic.Int64
	_             [cacheLine - 56]byte
}

// unpinnedBytes returns the sum of the shares'.
func (t *Tally) unpinnedBytes() (bytes int64) {
	for i := range t.shares {
		bytes += t.shares[i].unpinnedBytes.Load()
	}
	return bytes
}

// keyOverhead is about how much memory a key takes beside its payload.
const keyOverhead = 56

func unpinnedBytes(s *memtable.Summary) int64 {
	if s.Pinned || !s.Exists() {
		return 0
	}
	return s.Payload + keyOverhead
}

// Entry is the right to count a change of one key. While it lasts, no count of a page of keys begins or ends.
type Entry struct {
	ledger    *Ledger
	stripe    *stripe
	view      *view
	partition int
}

// Lock returns the entry of a key. The caller must unlock it.
func (l *Ledger) Lock(key string) Entry {
	for {
		v := l.view.Load()
		partition := v.partitionOf(key)
		s := &l.stripes[partition%stripeCount]
		s.mu.Lock()
		if l.view.Load() == v {
			return Entry{l, s, v, partition}
		}
		s.mu.Unlock()
	}
}

// Unlock ends the entry.
func (e Entry) Unlock() { e.stripe.mu.Unlock() }

// Account counts the change of the entry's key from old to next, and releases the change's promise in the same step.
func (e Entry) Account(key string, old, next *memtable.Summary, promise *Promise) {
	if e.stripe.changed != nil {
		e.stripe.changed[key] = *next
	}
	e.ledger.orderChange(key, old, next)
	for i := range e.view.policies {
		if p := &e.view.policies[i]; strings.HasPrefix(key, p.Prefix) && (p.tally.counted.Load() || key < p.tally.countedUpTo) {
			e.ledger.add(e.view, p, key, e.partition, old, next, promise)
		}
	}
	promise.Release()
}

// add counts a key's change in one policy's tally. It needs the lock of the partition's stripe.
func (l *Ledger) add(v *view, p *policy, key string, partition int, old, next *memtable.Summary, promise *Promise) {
	t := p.tally
	change := Count{Keys: next.Keys() - old.Keys(), Bytes: next.Payload - old.Payload, Digest: Fingerprint(next.Generation) - Fingerprint(old.Generation)}
	if hidden.Is(key) {
		change.Hidden = change.Keys
		if p.Prefix == "" { // This tally sees each change once.
			l.owners.account(key, change)
		}
	}
	if request.IsUnreplicated(old.Generation) || request.IsUnreplicated(next.Generation) {
		oldBytes, oldDigest := unreplicated(old)
		nextBytes, nextDigest := unreplicated(next)
		change.UnreplicatedBytes, change.UnreplicatedDigest = nextBytes-oldBytes, nextDigest-oldDigest
	}
	t.partitions[partition].Add(change)
	share := &t.shares[partition%stripeCount]
	if bytes := unpinnedBytes(next) - unpinnedBytes(old); bytes != 0 {
		share.unpinnedBytes.Add(bytes)
	}
	if !v.primaryOf.Has(partition) {
		return
	}
	share.asPrimary.Add(change)
	if p.Quota > 0 && change.Bytes != 0 {
		t.charge(change.Bytes, promise)
	}
}

// SetMap adopts the policies and the primaries of a map. empty says that the store has no keys, and matters only for the
// first map. A prefix that had a policy before keeps its tally. A new one must be counted, unless there are no keys.
func (l *Ledger) SetMap(self clustermap.NodeID, m *clustermap.Map, empty bool) {
	old, next := l.view.Load(), &view{m: m, primaryOf: clustermap.NewSet(len(m.Partitions))}
	for number := range m.Partitions {
		if m.Partitions[number].Primary() == self {
			next.primaryOf.Add(number)
		}
	}
	policies := m.Policies
	if _, found := policies.Find(""); !found {
		policies = policies.With(clustermap.Policy{})
	}
	l.lockAll()
	defer l.unlockAll()
	if old.m != nil {
		all := old.policies[0].tally
		empty = all.counted.Load() && !slices.ContainsFunc(all.partitions, func(c Count) bool { return c.Keys > 0 })
	}
	for _, p := range policies {
		before := old.find(p.Prefix)
		if before == nil {
			before = &policy{tally: newTally(p.Prefix, len(m.Partitions), empty)}
		}
		before.tally.setPrimaries(next.primaryOf, before.Quota > 0)
		next.policies, next.hasQuota = append(next.policies, policy{p, before.tally}), next.hasQuota || p.Quota > 0
	}
	l.view.Store(next)
}

func newTally(prefix string, partitions int, counted bool) *Tally {
	t := &Tally{Prefix: prefix, created: time.Now(), partitions: make([]Count, partitions), shares: make([]share, stripeCount)}
	t.counted.Store(counted)
	return t
}

// setPrimaries sums the tally up again for a new map. It needs the locks of all stripes.
func (t *Tally) setPrimaries(primaryOf clustermap.Set, hadQuota bool) {
	var before, after int64
	for i := range t.shares {
		before += t.shares[i].asPrimary.Bytes
		t.shares[i].asPrimary = Count{}
	}
	for number, count := range t.partitions {
		if primaryOf.Has(number) {
			t.shares[number%stripeCount].asPrimary.Add(count)
			after += count.Bytes
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	// A quota that is new must wait for the leader's next report.
	t.remoteKnown = t.remoteKnown && hadQuota
	// What the node has gained as a primary came from the other nodes, and what it has lost went to them.
	t.own, t.remote = after, max(t.remote+before-after, 0)
}

// find returns the policy of a prefix, or nil.
func (v *view) find(prefix string) *policy {
	if i := slices.IndexFunc(v.policies, func(p policy) bool { return p.Prefix == prefix }); i >= 0 {
		return &v.policies[i]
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
	v := l.view.Load()
	i := slices.IndexFunc(v.policies, func(p policy) bool { return !p.tally.counted.Load() && !p.tally.damaged })
	if i < 0 {
		return nil, kvstore.Query{}
	}
	var changed [stripeCount]map[string]memtable.Summary
	for i := range changed {
		changed[i] = map[string]memtable.Summary{}
	}
	for key, next := range staged {
		changed[v.partitionOf(key)%stripeCount][key] = next
	}
	for i := range l.stripes {
		s := &l.stripes[i]
		s.mu.Lock()
		s.changed = changed[i]
		s.mu.Unlock()
	}
	t := v.policies[i].tally
	return t, kvstore.Query{Prefix: t.Prefix, Start: t.countedUpTo}
}

// EndPage counts the page that [Ledger.BeginPage] asked for, unless its listing failed with err.
func (l *Ledger) EndPage(t *Tally, page kvstore.Page, err error) {
	v := l.view.Load()
	l.lockAll()
	defer l.unlockAll()
	t.damaged = errors.Is(err, kvstore.ErrDataLost)
	// The prefix may have lost its policy meanwhile, and even have a new one with another tally.
	if p := v.find(t.Prefix); err == nil && p != nil && p.tally == t {
		l.countPage(v, p, page)
	}
	for i := range l.stripes {
		l.stripes[i].changed = nil
	}
}

// countPage needs the locks of all stripes.
func (l *Ledger) countPage(v *view, p *policy, page kvstore.Page) {
	t := p.tally
	var none memtable.Summary
	for _, e := range page.Entries {
		partition := v.partitionOf(e.Key)
		if _, stale := l.stripes[partition%stripeCount].changed[e.Key]; !stale {
			listed := memtable.Summarize(e.Key, &e.Info)
			l.add(v, p, e.Key, partition, &none, &listed, new(Promise))
			if p.Prefix == "" { // This tally lists each key once.
				l.orderListed(e.Key, &listed)
			}
		}
	}
	for i := range l.stripes {
		for key, now := range l.stripes[i].changed {
			if strings.HasPrefix(key, t.Prefix) && key >= t.countedUpTo && (key < page.Next || page.Next == "") {
				l.add(v, p, key, v.partitionOf(key), &none, &now, new(Promise))
			}
		}
	}
	t.countedUpTo = page.Next
	t.counted.Store(page.Next == "")
}
