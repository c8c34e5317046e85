package replication

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
)

// A copy can lose single keys: a crash takes the writes that were not yet saved, and a disk damages
// a value. The node then knows which write it lacks. It marks the key, in memory and on the disk, so
// that no client gets an older value or a miss in its place. [Replicator.RecoverLostKeys] looks for the write on the others.

// maxLostKeys bounds the marks that damage adds. Further damaged values cannot be read either, but wait to be healed until there is room for their marks.
const maxLostKeys = 1 << 17

// lostKey marks a key whose latest write the copy lacks.
type lostKey struct {
	// generation is that write's, and is zero for a delete.
	generation kvstore.Generation
	// damaged means that the store still describes that write rightly, and has lost only the value.
	damaged bool
	// sought means that every node that is up has been asked for it in vain.
	sought bool
}

func (s *share) lostKey(key string) (mark lostKey, lost bool) {
	if !s.hasLost.Load() {
		return lostKey{}, false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	mark, lost = s.lost[key]
	return mark, lost
}

// lostInOrder returns the marked keys.
func (s *share) lostInOrder() []string {
	if !s.hasLost.Load() {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Sorted(maps.Keys(s.lost))
}

// setLost marks a key in memory. It needs the share's lock.
func (n *Replicator) setLost(number int, key string, mark lostKey) {
	s := &n.shares[number]
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.lost == nil {
		s.lost = map[string]lostKey{}
	}
	if _, known := s.lost[key]; !known {
		n.lostKeys.Add(1)
	}
	s.lost[key] = mark
	s.hasLost.Store(true)
	n.marked.Store(true)
}

// clearLost removes a key's mark from memory, once the store has what replaces the lost write. It needs the share's lock.
func (n *Replicator) clearLost(number int, key string) {
	s := &n.shares[number]
	if _, lost := s.lostKey(key); !lost {
		return
	}
	n.lostKeys.Add(-1)
	s.mu.Lock()
	delete(s.lost, key)
	remaining := len(s.lost)
	s.mu.Unlock()
	if remaining == 0 {
		s.hasLost.Store(false)
		n.invalidateLending()
		n.env.RenewLeaseSoon()
	}
}

// forgetLost removes all marks of a copy that is dropped. It needs the share's lock.
func (n *Replicator) forgetLost(number int) {
	for _, key := range n.shares[number].lostInOrder() {
		n.clearLost(number, key)
		n.store.Note(store.UnsavedNote(key), nil)
	}
}

func lostNote(key string, generation kvstore.Generation) store.Note {
	return store.Note{Name: store.UnsavedNote(key), Value: generation[:]}
}

// unmarkingNotes returns what the disk must note with a change that replaces a key's lost write, if it has one.
func (s *share) unmarkingNotes(key string) []store.Note {
	if _, lost := s.lostKey(key); lost {
		return []store.Note{{Name: store.UnsavedNote(key)}}
	}
	return nil
}

// FoundDamage marks a key whose value of that generation cannot be read, unless it has been replaced since.
func (n *Replicator) FoundDamage(ctx context.Context, key string, generation kvstore.Generation) {
	m := n.Map()
	if m == nil {
		return
	}
	number := m.PartitionOf(key)
	s := &n.shares[number]
	s.lock.Lock()
	defer s.lock.Unlock()
	current, err := n.store.Stat(store.NewWait(ctx), key)
	n.noteDamage(number, err)
	if err == nil && current.Generation == generation {
		n.markDamaged(number, key, generation)
	}
}

// markDamaged needs the share's lock. A key that is marked already lacks a write at least as new.
func (n *Replicator) markDamaged(number int, key string, generation kvstore.Generation) {
	s := &n.shares[number]
	if _, lost := s.lostKey(key); lost || !s.copy.Holding || n.lostKeys.Load() >= maxLostKeys {
		return
	}
	n.setLost(number, key, lostKey{generation: generation, damaged: true})
	n.note([]store.Note{lostNote(key, generation)})
	n.env.RecoverKeysSoon()
	n.env.RenewLeaseSoon() // an operator may accept the loss only once the leader knows of it
}

// noteDamage is for an error of [Store.Stat]. If the disk cannot even say what a key has, the whole
// partition is taken from the node, and copied from another replica.
func (n *Replicator) noteDamage(number int, err error) {
	if errors.Is(err, kvstore.ErrDataLost) && !n.shares[number].damaged.Swap(true) {
		n.marked.Store(true)
		n.env.RenewLeaseSoon()
	}
}

// examineDamage follows a read that has met damage. It returns nil if the read is worth repeating.
func (n *Replicator) examineDamage(w store.Wait, number int, key string, want store.ReadSpec) error {
	// A read that fails does not say which write it met, so this one has a Stat before and after it.
	before, err := n.store.Stat(w, key)
	if err != nil {
		n.noteDamage(number, err)
		return err
	}
	pinned, err := n.store.Pin(w, key, want)
	pinned.Unpin()
	if !errors.Is(err, kvstore.ErrDataLost) {
		return nil
	}
	n.FoundDamage(w.Context, key, before.Generation)
	if n.shares[number].damaged.Load() || n.lostKeys.Load() >= maxLostKeys {
		return err
	}
	return nil
}

const errSeeking = request.RetryError("the node has lost the key's latest value, and is asking the others for it")

// lostError is what a client gets for a marked key.
func (n *Replicator) lostError(key string, mark lostKey) error {
	const advice = "and no node that is up has it; write it again, or see `rdram accept-loss --help`"
	switch {
	case !mark.sought || n.Map().Policies.Of(key).Cache:
		return errSeeking
	case mark.damaged:
		return fmt.Errorf("%w: the value of %.100q is damaged on the disk, %s", kvstore.ErrDataLost, key, advice)
	default:
		return fmt.Errorf("%w: the latest write of %.100q is lost, %s", kvstore.ErrDataLost, key, advice)
	}
}

// checkListing returns an error if a listing may miss a key, or describe an older value.
func (n *Replicator) checkListing(served clustermap.Set, q kvstore.Query) error {
	for number := 0; number < len(n.shares) && n.lostKeys.Load() > 0; number++ {
		if !served.Has(number) {
			continue
		}
		for _, key := range n.shares[number].lostInOrder() {
			mark, lost := n.shares[number].lostKey(key)
			covered := strings.HasPrefix(key, q.Prefix) && key >= q.Start && (q.End == "" || key < q.End)
			if lost && covered && !mark.damaged {
				return n.lostError(key, mark)
			}
		}
	}
	return nil
}

// LostKeys returns how many keys have lost their latest values, of the partitions that the node is
// the primary of, and up to limit of them. Damage counts only once no other node has made up for it.
func (n *Replicator) LostKeys(limit int) (count int, keys []string) {
	m := n.Map()
	for number := 0; m != nil && number < len(m.Partitions) && n.lostKeys.Load() > 0; number++ {
		if m.Partitions[number].Primary() != n.id {
			continue
		}
		for _, key := range n.shares[number].lostInOrder() {
			if mark, lost := n.shares[number].lostKey(key); lost && (mark.sought || !mark.damaged) {
				keys = append(keys, key)
			}
		}
	}
	slices.Sort(keys)
	return len(keys), keys[:min(len(keys), limit)]
}

// FoundUnlistable is for an error of a pass over all keys. If that is damage, nobody can say which
// partitions have lost keys, so each is taken from the node if another replica is up, and another node can take its place.
func (n *Replicator) FoundUnlistable(err error) {
	m := n.Map()
	eligible := m.Eligible()
	for number := range m.Partitions {
		if p := &m.Partitions[number]; p.Has(n.id) && m.Live(p) > 1 && eligible > len(p.Replicas) {
			n.noteDamage(number, err)
		}
	}
}
