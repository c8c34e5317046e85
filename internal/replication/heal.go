package replication

import (
	"context"
	"errors"
	"math"
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto/peer"
)

// One Fetch asks for so many writes, or for so many bytes of one.
const fetchKeys, fetchBytes = 256, 1 << 20

// wanted is a lost write of a partition that the node is a replica of.
type wanted struct {
	number int
	key    string
	lostKey
	// settled is set once the node no longer lacks it.
	settled bool
	// unanswered is set if some node may have it, and could not be asked or copied from.
	unanswered bool
}

func (w *wanted) version() *peer.KeyGeneration {
	return &peer.KeyGeneration{Key: []byte(w.key), Generation: w.generation[:]}
}

// RecoverLostKeys looks for the node's lost writes on all other nodes. As a primary it gives up those that none has,
// if they are a cache's or an operator has accepted their loss. It reports whether any keys are still lost,
// and whether some node has yet to answer for them. It is for one goroutine.
func (n *Replicator) RecoverLostKeys(ctx context.Context) (lost, unanswered bool) {
	m := n.Map()
	if m == nil || n.lostKeys.Load() == 0 {
		return false, false
	}
	var all []*wanted
	for number := range m.Partitions {
		p, s := &m.Partitions[number], &n.shares[number]
		if !p.Has(n.id) || s.state().Born != p.CreatedVersion {
			continue
		}
		for _, key := range s.lostInOrder() {
			if mark, lost := s.lostKey(key); lost {
				all = append(all, &wanted{number: number, key: key, lostKey: mark})
			}
		}
	}
	for batch := range slices.Chunk(all, fetchKeys) {
		n.seek(ctx, m, batch)
		for _, w := range batch {
			if !w.settled && !w.unanswered {
				w.unanswered = !n.concede(ctx, m, w)
			}
			lost = lost || !w.settled
			unanswered = unanswered || !w.settled && w.unanswered
		}
	}
	return lost, unanswered
}

// seek restores what it can.
func (n *Replicator) seek(ctx context.Context, m *clustermap.Map, batch []*wanted) {
	for _, w := range batch {
		w.unanswered = !w.sought && n.restoreLocally(ctx, w) != nil
	}
	for _, member := range m.Members {
		batch = slices.DeleteFunc(slices.Clone(batch), func(w *wanted) bool { return w.settled })
		if member.ID == n.id || member.Down || len(batch) == 0 {
			continue
		}
		req := &peer.FetchRequest{To: uint64(member.ID)}
		for _, w := range batch {
			req.Wanted = append(req.Wanted, w.version())
		}
		response, err := n.env.Fetch(ctx, req)
		answered := err == nil && len(response.GetFound()) == len(batch)
		for i, w := range batch {
			switch {
			case !answered:
				w.unanswered = true
			case response.GetFound()[i]:
				err := n.restoreFrom(ctx, member.ID, w)
				// A cache may as well forget a value that it has no room for.
				forgettable := errors.Is(err, kvstore.ErrFull) && m.Policies.Of(w.key).Cache
				w.unanswered = w.unanswered || err != nil && !forgettable
			}
		}
	}
}

// restoreLocally settles a write that needs no other node: a delete, or a value that can be read after all.
func (n *Replicator) restoreLocally(ctx context.Context, w *wanted) error {
	if w.generation == (kvstore.Generation{}) {
		_, err := n.restore(ctx, w, &store.Change{Mutation: request.Mutation{Key: w.key}})
		return err
	}
	stored, err := n.check(ctx, w)
	if stored != w.generation {
		return nil
	}
	if w.damaged = err != nil; w.damaged {
		return nil
	}
	_, err = n.restore(ctx, w, nil)
	return err
}

// check returns the generation that the store has for a key, or zero, and the error of reading its value.
func (n *Replicator) check(ctx context.Context, w *wanted) (kvstore.Generation, error) {
	current, err := n.store.Stat(store.NewWait(ctx), w.key)
	n.noteDamage(w.number, err)
	if err != nil || !current.Exists() {
		return kvstore.Generation{}, nil
	}
	pinned, err := n.store.Pin(store.NewWait(ctx), w.key, store.ReadSpec{Limit: math.MaxInt64, Internal: true})
	pinned.Unpin()
	return current.Generation, err
}

var errGone = errors.New("the other node no longer has the value")

// restoreFrom copies a write from a node that has it.
func (n *Replicator) restoreFrom(ctx context.Context, from clustermap.NodeID, w *wanted) error {
	fetch := func(offset uint64) (*peer.FetchResponse, error) {
		part, err := n.env.Fetch(ctx, &peer.FetchRequest{To: uint64(from), Wanted: []*peer.KeyGeneration{w.version()}, Offset: &offset})
		if err == nil && (!slices.Equal(part.GetFound(), []bool{true}) || len(part.GetData()) == 0 && offset < part.GetSize()) {
			return nil, errGone
		}
		return part, err
	}
	first, err := fetch(0)
	if err != nil {
		return err
	}
	reservation, err := n.store.Reserve(store.NewWait(ctx), w.key, first.GetSize(), first.GetMeta())
	if err != nil {
		return err
	}
	info := kvstore.Info{Generation: w.generation, Expires: request.TimeOf(first.GetExpiresMillis()), Pinned: first.GetPinned()}
	c := &store.Change{Mutation: request.Mutation{Key: w.key, Info: info}}
	c.SetValue(reservation, int64(first.GetSize()))
	for filled := copy(c.Reservation.Value, first.GetData()); filled < int(c.Info.Size) && err == nil; {
		var part *peer.FetchResponse
		part, err = fetch(uint64(filled))
		filled += copy(c.Reservation.Value[filled:], part.GetData())
	}
	var stored bool
	if err == nil {
		stored, err = n.restore(ctx, w, c)
	}
	if excess, isExcess := errors.AsType[*store.LimitError](err); isExcess && n.relieve(store.NewWait(ctx), excess) {
		stored, err = n.restore(ctx, w, c)
	}
	if !stored {
		c.Reservation.Abort()
	}
	return err
}

// restore removes a mark, together with a change if that is not nil. It does nothing if a later write has removed the mark.
func (n *Replicator) restore(ctx context.Context, w *wanted, c *store.Change) (stored bool, err error) {
	s := &n.shares[w.number]
	s.lock.Lock()
	defer s.lock.Unlock()
	if !n.stillLacks(w) {
		w.settled = true
		return false, nil
	}
	err = n.unmark(ctx, w, c)
	return err == nil, err
}

// stillLacks needs the share's lock.
func (n *Replicator) stillLacks(w *wanted) bool {
	mark, lost := n.shares[w.number].lostKey(w.key)
	return lost && mark.generation == w.generation
}

// unmark needs the share's lock.
func (n *Replicator) unmark(ctx context.Context, w *wanted, c *store.Change) error {
	notes := n.shares[w.number].unmarkingNotes(w.key)
	if c == nil {
		n.note(notes)
	} else {
		c.Notes = notes
		if err := n.applyLocally(store.NewWait(ctx), c); err != nil {
			return err
		}
	}
	n.clearLost(w.number, w.key)
	w.settled = true
	return nil
}

// concede notes that no node has a write, and gives it up if that is allowed. A key then keeps the older value
// that the copy has, unless that is the damaged one or is a cache's. It reports whether all went well.
func (n *Replicator) concede(ctx context.Context, m *clustermap.Map, w *wanted) bool {
	s := &n.shares[w.number]
	s.lock.Lock()
	defer s.lock.Unlock()
	if !n.stillLacks(w) {
		w.settled = true
		return true
	}
	w.sought = true
	n.setLost(w.number, w.key, w.lostKey)
	p, cache := &m.Partitions[w.number], m.Policies.Of(w.key).Cache
	if p.Primary() != n.id || !cache && p.Loss != clustermap.LossAccepted {
		return true
	}
	t := n.enter(w.key)
	if n.confirm(t) != nil {
		return false
	}
	var c *store.Change
	if w.damaged || cache {
		c = &store.Change{Mutation: request.Mutation{Key: w.key}}
	}
	if n.unmark(ctx, w, c) != nil {
		return false
	}
	// The older value may be damaged too. It is then sought, and given up, under the same order.
	if older, err := n.check(ctx, w); errors.Is(err, kvstore.ErrDataLost) {
		n.markDamaged(w.number, w.key, older)
	}
	// The followers have the mark too.
	key := ticketed{ticket: t, unsettled: unsettled{key: w.key}}
	if len(n.repair(ctx, []ticketed{key})) > 0 {
		n.unsettle(w.number, key.unsettled)
	}
	return true
}

// HandleFetch runs another node's search. Any copy will do, since a generation names one write for good.
func (n *Replicator) HandleFetch(ctx context.Context, req *peer.FetchRequest) (*peer.FetchResponse, error) {
	m := n.Map()
	if m == nil {
		return nil, request.ErrMoved
	}
	response := new(peer.FetchResponse)
	for _, version := range req.GetWanted() {
		key, generation := string(version.GetKey()), generationOf(version.GetGeneration())
		s := &n.shares[m.PartitionOf(key)]
		current, err := n.store.Stat(store.NewWait(ctx), key)
		if err != nil && !errors.Is(err, kvstore.ErrDataLost) {
			return nil, err
		}
		mark, lost := s.lostKey(key)
		readable := s.state().Holding && !s.damaged.Load() && (!lost || mark.generation != generation)
		response.Found = append(response.Found, current.Exists() && current.Generation == generation && readable)
	}
	if req.Offset == nil || !slices.Equal(response.GetFound(), []bool{true}) {
		return response, nil
	}
	return n.readPart(ctx, req.GetWanted()[0], int64(min(req.GetOffset(), math.MaxInt64)))
}

func (n *Replicator) readPart(ctx context.Context, version *peer.KeyGeneration, offset int64) (*peer.FetchResponse, error) {
	key, generation := string(version.GetKey()), generationOf(version.GetGeneration())
	read := request.NewReadOptions(kvstore.Range(offset, fetchBytes), kvstore.Clamp(), kvstore.IfMatch(generation))
	pinned, err := n.store.Pin(store.NewWait(ctx), key, store.ReadSpec{Read: read, Limit: fetchBytes, Internal: true})
	if errors.Is(err, kvstore.ErrDataLost) {
		n.FoundDamage(ctx, key, generation)
	}
	if err != nil {
		return nil, err
	}
	defer pinned.Unpin()
	start, length, err := read.Select(pinned.Info.Size, pinned.Info.Generation)
	if err != nil {
		return nil, err
	}
	response := &peer.FetchResponse{
		Found: []bool{true}, Size: uint64(pinned.Info.Size), Meta: slices.Clone(pinned.Info.Meta),
		ExpiresMillis: request.Millis(pinned.Info.Expires), Pinned: pinned.Info.Pinned,
	}
	if length > 0 {
		response.Data = slices.Clone(pinned.Value[uint64(start)-pinned.Offset:][:length])
	}
	return response, nil
}
