package replica

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/remotedram/remotedram/internal/engine"
	"github.com/remotedram/remotedram/internal/partition"
	"github.com/remotedram/remotedram/internal/plan"
	"github.com/remotedram/remotedram/internal/wire"
	"github.com/remotedram/remotedram/kvstore"
)

// Write is a put or a delete, and its result.
type Write struct {
	Key   string
	Terms plan.Write
	// A put's value is the first Size bytes of Room. If it succeeds, Room is the
	// engine's; otherwise it is still the caller's.
	Put  bool
	Room engine.Reservation
	Size uint64

	Generation kvstore.Generation
	Err        error
}

var errInterrupted = fmt.Errorf("%w: the node lost the key's partition during the write", kvstore.ErrOutcomeUnknown)

// WriteAlone runs a write that needs no waiting, and reports whether this was one.
func (n *Node) WriteAlone(w *Write) bool {
	t := n.enter(w.Key)
	if t.epoch == 0 {
		w.Err = n.confirm(t)
		return true
	}
	s := &n.shares[t.number]
	if len(n.Map().Partitions[t.number].Replicas) > 1 || !s.lock.TryLock() {
		return false
	}
	defer s.lock.Unlock()
	if p := &n.Map().Partitions[t.number]; len(p.Replicas) > 1 || s.lessonFor(p) != nil {
		return false
	}
	if w.Err = n.check(t, w.Key, &w.Terms); w.Err == nil {
		n.name(w)
		n.store(s, w)
	}
	return true
}

func (n *Node) name(w *Write) {
	if w.Put {
		w.Generation = n.engine.NewGeneration()
	}
}

func (n *Node) store(s *share, w *Write) {
	if w.Put {
		s.count(n.engine.Commit(&w.Room, w.Size, w.Generation))
	} else {
		s.count(n.engine.Delete(w.Key))
	}
}

// Company returns a value that is the same for keys whose writes wait for the same nodes.
func (n *Node) Company(key string) (company uint64) {
	if m := n.Map(); m != nil {
		p := &m.Partitions[m.Of(key)]
		for _, id := range p.Replicas {
			company ^= uint64(id)
		}
		company ^= uint64(p.Learner)
	}
	return company
}

// Write runs writes of distinct keys as one round.
func (n *Node) Write(ctx context.Context, writes []*Write) {
	m := n.Map()
	if m == nil {
		for _, w := range writes {
			w.Err = wire.ErrMoved
		}
		return
	}
	numbers := make([]int, len(writes))
	for i, w := range writes {
		numbers[i] = m.Of(w.Key)
	}
	defer n.lockAll(numbers)()

	var updates []*update
	var accepted []*Write
	for _, w := range writes {
		t := n.enter(w.Key)
		if w.Err = n.check(t, w.Key, &w.Terms); w.Err != nil {
			continue
		}
		n.name(w)
		u := newUpdate(t, wire.RoundWrite, w.Key, w.Generation)
		if w.Put {
			u.request.Write.Meta, u.request.Data = w.Room.Meta, w.Room.Value[:w.Size]
		}
		updates, accepted = append(updates, u), append(accepted, w)
	}
	n.replicate(ctx, updates)

	var refused []ticketed
	for i, u := range updates {
		switch w := accepted[i]; {
		case u.err == nil:
			n.store(&n.shares[u.number], w)
		case errors.Is(u.err, errInterrupted):
			n.unsettle(u.number, w.Key)
			w.Generation, w.Err = kvstore.Generation{}, u.err
		default:
			refused = append(refused, ticketed{u.ticket, w.Key})
			w.Generation, w.Err = kvstore.Generation{}, u.err
		}
	}
	// One replica had no room, and others may have taken the write. It counts as refused once they have the old value back.
	for _, failed := range n.repair(ctx, refused) {
		n.unsettle(failed.number, failed.key)
		accepted[slices.IndexFunc(accepted, func(w *Write) bool { return w.Key == failed.key })].Err = errInterrupted
	}
}

// lockAll takes the locks of partitions, in order.
func (n *Node) lockAll(numbers []int) (unlock func()) {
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

// unsettle stops serving a partition until a takeover has made its replicas agree on key.
func (n *Node) unsettle(number int, key string) {
	n.shares[number].serving.Store(0)
	n.shares[number].remember(key)
}

func (s *share) remember(key string) {
	if !slices.Contains(s.unsettled, key) {
		s.unsettled = append(s.unsettled, key)
	}
}

// ticketed is a key of a partition that the node is the primary of.
type ticketed struct {
	ticket
	key string
}

// repair gives every follower the node's own values of keys, and returns those for which
// it could not. It needs their partitions' locks.
func (n *Node) repair(ctx context.Context, keys []ticketed) (failed []ticketed) {
	updates, unpin := n.currentValues(keys, wire.RoundRepair)
	defer unpin()
	n.replicate(ctx, updates)
	for i, u := range updates {
		if u.err != nil {
			failed = append(failed, keys[i])
		}
	}
	return failed
}

func (n *Node) currentValues(keys []ticketed, round wire.Round) (updates []*update, unpin func()) {
	var pins []engine.Pinned
	for _, k := range keys {
		pinned, found := n.engine.Pin(k.key)
		u := newUpdate(k.ticket, round, k.key, pinned.Info.Generation)
		if found {
			u.request.Write.Meta, u.request.Data, pins = pinned.Info.Meta, pinned.Value, append(pins, pinned)
		}
		updates = append(updates, u)
	}
	return updates, func() {
		for _, pinned := range pins {
			n.engine.Unpin(pinned)
		}
	}
}

// followers returns the nodes that an update must reach.
func (n *Node) followers(p *partition.Partition, u *update) (ids []partition.NodeID) {
	if u.request.Round != wire.RoundCopy {
		ids = p.Replicas[1:len(p.Replicas):len(p.Replicas)]
	}
	if n.shares[u.number].lessonFor(p) != nil {
		ids = append(ids, p.Learner)
	}
	return ids
}
