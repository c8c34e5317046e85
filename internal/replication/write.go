package replication

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
)

// Write is a put or a delete on the key's primary, and its result.
//
// The caller sets the Key and, for a put, the value, with [store.Change.SetValue]. The primary completes the mutation:
// after success, Info.Generation is the value's, and the reservation is the store's. After an error the reservation
// is still the caller's.
type Write struct {
	store.Change
	Options request.WriteOptions
	// Attempt is zero for a write that no client will ask about.
	Attempt request.Attempt
	Err     error

	cause  cause
	number int
	// lapsed means that it replaces a value that has expired. If its condition fails for that, it only deletes the value.
	lapsed, failsAfter bool
	// refuser is the backup that had no room for it.
	refuser clustermap.NodeID
}

// cause is why a write is made.
type cause uint8

const (
	byClient cause = iota
	byEviction
	byExpiry
)

// newDelete returns a delete that the node makes by itself.
func newDelete(key string, why cause, conditions ...kvstore.WriteOption) *Write {
	w := &Write{Options: request.NewWriteOptions(conditions...), cause: why}
	w.Key = key
	return w
}

var errInterrupted = fmt.Errorf("%w: the node lost the key's partition during the write", kvstore.ErrOutcomeUnknown)

// TryWriteLocally runs a write that needs no waiting, and reports whether this was one.
func (n *Replicator) TryWriteLocally(w *Write) bool {
	t := n.enter(w.Key)
	if t.epoch == 0 {
		w.Err = n.confirm(t)
		return true
	}
	s := &n.shares[t.number]
	// Only a round looks for the result of an earlier attempt.
	if len(n.Map().Partitions[t.number].Replicas) > 1 || n.notesWrites() || w.Attempt.Number > 0 || !s.lock.TryLock() {
		return false
	}
	defer s.lock.Unlock()
	if p := &n.Map().Partitions[t.number]; len(p.Replicas) > 1 || s.lessonFor(p) != nil || s.hasLost.Load() {
		return false
	}
	w.Err = n.prepare(store.Wait{}, t, w)
	switch {
	case w.Err == nil && w.hasResult() && !n.results.recordLatest(&w.Attempt, t.number, w.Info.Generation):
		n.store.Cancel(&w.Change)
		w.Err = errSuperseded
	case w.Err == nil:
		n.store.Apply(&w.Change)
		n.conclude(w)
	case errors.Is(w.Err, store.ErrWouldWait), errors.Is(w.Err, store.ErrQuotaUnknown), errors.Is(w.Err, kvstore.ErrFull):
		w.Err = nil
		return false
	}
	return true
}

// hasResult reports whether a write that is prepared is one to record. One that fails has had no effect that a client could see.
func (w *Write) hasResult() bool { return w.Attempt.Lane != 0 && !w.failsAfter }

// id returns the identity under which a write that is prepared is recorded, or zero.
func (w *Write) id() request.WriteID {
	if !w.hasResult() {
		return request.WriteID{}
	}
	return w.Attempt.WriteID
}

// prepare checks a write, and has its change admitted. It needs the share's lock.
func (n *Replicator) prepare(wait store.Wait, t ticket, w *Write) error {
	if t.epoch == 0 {
		return n.confirm(t)
	}
	// An earlier primary may have told the client that this attempt will never be applied.
	if w.Attempt.Lane != 0 && t.epoch > w.Attempt.MapVersion {
		return request.ErrMoved
	}
	old, err := n.store.Stat(wait, w.Key)
	n.noteDamage(t.number, err)
	if err := cmp.Or(n.confirm(t), err, n.checkLasting(w.Key, w.HasValue() && w.Options.RequireNonEvictable)); err != nil {
		return err
	}
	// Only a write that does not depend on the key's value may replace one that is unknown.
	if mark, lost := n.shares[t.number].lostKey(w.Key); lost && !mark.damaged && (w.cause != byClient || w.Options.Condition != request.ConditionNone) {
		return n.lostError(w.Key, mark)
	}
	// An earlier try may have left any of these. Until it has a generation, the mutation is a delete.
	w.Info.Generation, w.Notes, w.Urgent, w.failsAfter = kvstore.Generation{}, nil, false, false
	w.Old, w.Evicted = old, w.cause == byEviction
	w.lapsed = n.lapsed(w.Key, &old.Info)
	if w.lapsed && w.cause == byClient {
		old.Generation = kvstore.Generation{}
	}
	switch allowed := w.Options.Allows(old.Generation); {
	case w.cause == byExpiry && !w.lapsed, w.cause == byEviction && (n.isHeld(w.Key) || !n.Map().Policies.Of(w.Key).Cache):
		return kvstore.ErrConflict
	case !allowed && (!w.lapsed || w.cause != byClient):
		return kvstore.ErrConflict
	case !allowed:
		w.failsAfter = true
	case w.HasValue():
		w.Info.Generation = n.generations.Next(n.env.Clock())
		w.Info.Expires, w.Info.Pinned = n.expiry(w.Key, w.Options.TTL), w.Options.Pinned
		n.noteExpiry(&w.Info)
	}
	return n.store.Admit(wait, &w.Change, true)
}

// conclude sets the result of a write whose change has been applied.
func (n *Replicator) conclude(w *Write) {
	if w.failsAfter {
		w.Err = kvstore.ErrConflict
	}
	if w.lapsed {
		n.expired.Add(1)
	} else if w.cause == byEviction {
		n.evicted.Add(1)
	}
}

// ReplicaSetID returns a value that is the same for keys whose writes wait for the same nodes.
func (n *Replicator) ReplicaSetID(key string) (company uint64) {
	if m := n.Map(); m != nil {
		p := &m.Partitions[m.PartitionOf(key)]
		for _, id := range p.Replicas {
			company ^= uint64(id)
		}
		company ^= uint64(p.Learner)
	}
	return company
}

// Write runs writes of distinct keys as one round, and again those for which room can be made.
func (n *Replicator) Write(ctx context.Context, writes []*Write) {
	m := n.Map()
	if m == nil {
		for _, w := range writes {
			w.Err = request.ErrMoved
		}
		return
	}
	for wait, stuck := store.NewWait(ctx), 0; len(writes) > 0; stuck++ {
		numbers := make([]int, len(writes))
		for i, w := range writes {
			numbers[i] = m.PartitionOf(w.Key)
		}
		unlock := n.lockAll(numbers)
		n.round(wait, writes)
		unlock()
		if slices.ContainsFunc(writes, func(w *Write) bool { return w.Err == nil }) {
			wait, stuck = store.NewWait(ctx), 0
		}
		writes = n.worthRepeating(wait, writes, stuck)
	}
}

// reportPause is about how long a report takes to reach the leader, and its grant to come back.
const reportPause = 2 * time.Millisecond

// worthRepeating makes room for the writes that found none, and returns those that may find it now.
func (n *Replicator) worthRepeating(wait store.Wait, writes []*Write, stuck int) (again []*Write) {
	var unheard bool
	// Each write's excess includes that of the one before it, so a later one adds only its own size.
	relieved := map[string]bool{}
	for _, w := range writes {
		var worth bool
		excess, isExcess := errors.AsType[*store.LimitError](w.Err)
		switch {
		case w.Err == nil:
		case errors.Is(w.Err, store.ErrQuotaUnknown):
			worth, unheard, w.Err = !wait.Expired(), true, fmt.Errorf("%w: %w", kvstore.ErrFull, w.Err)
		case wait.Expired():
		case isExcess:
			if limit := fmt.Sprint(excess.Quota, excess.Prefix); relieved[limit] {
				excess.Bytes = min(excess.Bytes, int64(len(w.Key)+len(w.Info.Meta))+w.Info.Size)
			} else {
				relieved[limit] = true
			}
			worth = n.relieve(wait, excess)
		case w.refuser != 0 && errors.Is(w.Err, kvstore.ErrFull) && !errors.Is(w.Err, request.ErrDiskBehind) && !errors.Is(w.Err, request.ErrBusy) && stuck < 4:
			// The backup could not have this node evict, since the round had the locks.
			freed, _ := n.evict(wait, demand{bytes: n.worthARound(uint64(w.Info.Size)), sharer: w.refuser})
			worth = freed > 0
		}
		if worth {
			again = append(again, w)
		}
	}
	if unheard {
		n.env.RenewLeaseSoon()
		n.env.Sleep(wait.Context, reportPause)
	}
	return again
}

// round needs the locks of the writes' partitions.
func (n *Replicator) round(wait store.Wait, writes []*Write) {
	var updates []*update
	var accepted []*Write
	for _, w := range writes {
		t := n.enter(w.Key)
		w.refuser, w.number = 0, t.number
		if n.isAnswered(t, w) {
			continue
		}
		if w.Err = n.prepare(wait, t, w); w.Err != nil {
			continue
		}
		u := newUpdate(t, request.RoundWrite, w.Mutation)
		u.request.WriteID = w.id()
		updates, accepted = append(updates, u), append(accepted, w)
	}
	n.replicate(wait.Context, updates)

	var replicated []*Write
	var alone bool
	var refused []ticketed
	for i, u := range updates {
		w := accepted[i]
		w.Err, w.refuser = u.err, u.refuser
		if u.err == nil {
			replicated = append(replicated, w)
			alone = n.noteWrite(u, w) || alone
			continue
		}
		n.store.Cancel(&w.Change)
		if errors.Is(u.err, errInterrupted) {
			n.unsettle(u.number, unsettled{w.Key, w.id()})
		} else {
			refused = append(refused, ticketed{ticket: u.ticket, unsettled: unsettled{w.Key, w.id()}})
		}
	}
	n.commit(wait.Context, replicated, alone)
	// One replica had no room, and others may have taken the write. It counts as refused once they have the old value back.
	for _, failed := range n.repair(wait.Context, refused) {
		n.unsettle(failed.number, failed.unsettled)
		accepted[slices.IndexFunc(accepted, func(w *Write) bool { return w.Key == failed.key })].Err = errInterrupted
	}
}

// isAnswered reports whether the table of results has given a write its result, so that it must not be applied. It needs the share's lock.
func (n *Replicator) isAnswered(t ticket, w *Write) bool {
	if w.Attempt.Lane == 0 || t.epoch == 0 {
		return false
	}
	switch verdict, generation := n.results.examine(&w.Attempt); {
	case verdict == superseded:
		w.Err = errSuperseded
	case verdict == applied:
		w.Info.Generation, w.Err = generation, n.confirm(t)
		if w.Err == nil {
			w.Reservation.Abort()
		}
	default:
		return false
	}
	return true
}

// noteWrite records a write that all followers have, and reports whether the node's copy stands alone. It needs the share's lock.
func (n *Replicator) noteWrite(u *update, w *Write) (alone bool) {
	s := &n.shares[u.number]
	alone = len(u.reached) == 0 || standsAlone(n.Map(), u.number)
	n.setSynced(u.number, alone, &n.beforeWrites)
	s.advance(position{u.epoch, u.request.Sequence})
	w.Notes = s.unmarkingNotes(w.Key)
	n.results.record(w.id(), u.number, w.Info.Generation, n.resultNotes(&w.Notes))
	if n.notesWrites() {
		w.Notes = n.copyNotes(u.number, w.Notes)
	}
	return alone
}

// commit stores writes that all followers have, and sets their results. It needs their partitions' locks.
func (n *Replicator) commit(ctx context.Context, writes []*Write, alone bool) {
	if len(writes) == 0 {
		return
	}
	changes := make([]*store.Change, len(writes))
	for i, w := range writes {
		changes[i] = &w.Change
		// The delete of a lost key may change nothing but its mark, and then no intent stands for it.
		_, w.Urgent = n.shares[w.number].lostKey(w.Key)
	}
	failure := n.sync(ctx, &n.beforeWrites)
	if failure == nil {
		failure = n.store.ApplyDurably(ctx, changes, alone)
	}
	for _, w := range writes {
		if failure != nil {
			// The disk has failed or the node is stopping, so no takeover of its own will succeed.
			n.beforeWrites.require()
			n.unsettle(w.number, unsettled{w.Key, w.id()})
			w.Err = fmt.Errorf("%w: %s", kvstore.ErrOutcomeUnknown, failure.Error())
			continue
		}
		n.clearLost(w.number, w.Key)
		n.conclude(w)
	}
}

// lockAll takes the locks of partitions, in order.
func (n *Replicator) lockAll(numbers []int) (unlock func()) {
	slices.Sort(numbers)
	numbers = slices.Compact(numbers)
	for _, number := range numbers {
		n.shares[number].lock.Lock()
	}
	return func() {
		for _, number := range numbers {
			n.shares[number].lock.Unlock()
		}
	}
}
