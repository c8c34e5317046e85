package server

import (
	"errors"
	"slices"

	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/wire"
	"github.com/remotedram/remotedram/internal/replication"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
)

// write is a put, delete or commit that no longer needs its frame.
type write struct {
	replication.Write
	// over is set for one that was refused before it began.
	over bool
	// hold is the reservation, and handle its name, if the client has no copy of the value.
	// Such a value is passed on to the key's primary, should that be another node by now.
	hold   *hold
	handle uint64
}

// bareReply is at least the length of a write's reply, without an error's words.
const bareReply = 40

// write answers at once if nothing need be waited for. Otherwise the write waits with its frame's others.
func (f *frame) write(r *wire.Request) error {
	n := f.node
	w := f.current
	*w = write{}
	w.Key, w.Options, w.Attempt, w.Put = r.Key, r.Write, r.Attempt, r.Op != wire.OpDelete
	w.Options.Meta = nil
	if r.Op == wire.OpCommit {
		l, err := f.filled(r)
		if err != nil {
			return err
		}
		w.Key, w.Options, w.Room, w.Size = l.key, l.terms, l.reservation, r.Size
		if r.AllowNonPrimary {
			w.hold, w.handle = l, r.Handle
		}
	}
	if key := w.Key; slices.ContainsFunc(f.waiting, func(earlier *write) bool { return earlier.Key == key }) {
		return errNoRoom
	}
	switch r.Op {
	case wire.OpCommit:
		f.take(r.Handle)
	case wire.OpPut:
		w.Room, w.Err = f.reserveAsPrimary(r, uint64(len(r.Data)))
		switch {
		case w.Err == nil:
		case errors.Is(w.Err, store.ErrWouldWait):
			return w.Err
		case errors.Is(w.Err, kvstore.ErrFull) && len(f.waiting) > 0:
			return errNoRoom // the values that those replace may make room
		}
		w.Size, w.over, w.Put = uint64(copy(w.Room.Value, r.Data)), w.Err != nil, w.Err == nil
	}
	n.counts.writes.Add(1)
	n.counts.writtenBytes.Add(w.Size)
	if len(f.waiting) == 0 && (w.over || n.member.TryWriteLocally(&w.Write) && !w.mustPassOn()) {
		if w.Err != nil {
			n.abandon(w)
		}
		f.reply(wire.Reply{Err: w.Err, Info: kvstore.Info{Generation: w.Generation}})
		return nil
	}
	f.beginCommit(w)
	f.waiting = append(f.waiting, new(*w))
	return nil
}

func (w *write) mustPassOn() bool { return w.hold != nil && errors.Is(w.Err, wire.ErrMoved) }

// abandon frees the room of a write that was not stored, unless that goes back to its session.
func (n *Node) abandon(w *write) {
	if w.Put && !w.returnsRoom() {
		n.engine.Abort(&w.Room)
	}
}

// finishWrites runs those that are waiting, and adds their replies.
func (f *frame) finishWrites() {
	f.node.finish(f.waiting)
	explained := false
	for _, w := range f.waiting {
		f.endCommit(w)
		reply := wire.Reply{Err: w.Err, Info: kvstore.Info{Generation: w.Generation}}
		if explained {
			reply.Err = wire.KindOf(w.Err)
		}
		f.replies, explained = reply.Append(f.replies), explained || reply.Err != wire.KindOf(reply.Err) //nolint:errorlint // a wrapped error has words
	}
}

// flush answers once the node's disk, if it has one, has synced all that it had been given.
func (f *frame) flush() error {
	n := f.node
	if n.store.Durable() && !f.wait.Allowed() {
		return store.ErrWouldWait
	}
	var reply wire.Reply
	if m := n.member.Map(); m != nil {
		reply.Addr = m.Version
	}
	err := f.attempt(func(store.Wait) error { return n.store.Checkpoint(f.alive) })
	if err != nil {
		return err
	}
	reply.Info.Size = int64(n.store.SavedChanges())
	// The voters should hear soon how far the folder has come, in case it is rolled back.
	n.member.ReportSoon()
	return f.conclude(reply)
}

// resolve tells a client what has become of a write that it got no answer to.
func (f *frame) resolve(r *wire.Request) error {
	var reply wire.Reply
	reply.Err = f.attempt(func(w store.Wait) (err error) {
		reply.Info.Generation, err = f.node.member.Resolve(w, r.Key, r.Attempt)
		return err
	})
	return f.conclude(reply)
}

// finish runs writes side by side, apart by the nodes that they wait for: one that is slow then holds up no other's partitions.
func (n *Node) finish(writes []*write) {
	var companies []uint64
	var rounds [][]*replication.Write
	for _, w := range writes {
		if w.over || w.mustPassOn() {
			continue
		}
		company := n.member.ReplicaSetID(w.Key)
		i := slices.Index(companies, company)
		if i < 0 {
			i, companies, rounds = len(rounds), append(companies, company), append(rounds, nil)
		}
		rounds[i] = append(rounds[i], &w.Write)
	}
	parallel.Each(len(rounds), func(i int) { n.member.Write(n.alive, rounds[i]) })
	for _, w := range writes {
		if w.mustPassOn() {
			w.Generation, w.Err = n.passOn(w)
			n.abandon(w)
		} else if w.Err != nil {
			n.abandon(w)
		}
	}
}

// passOn makes one attempt to store a value that was filled here while its partition moved away. It does
// so under the client's stamp, so that the client can ask the new primary about it. The client repeats it.
func (n *Node) passOn(w *write) (kvstore.Generation, error) {
	m := n.member.Map()
	p := &m.Partitions[m.PartitionOf(w.Key)]
	if p.Epoch > w.Attempt.MapVersion || p.Primary() == clustermap.NodeID(n.engine.Geometry().Incarnation) {
		return kvstore.Generation{}, w.Err
	}
	c, err := n.client(n.alive)
	if err != nil {
		return kvstore.Generation{}, err
	}
	terms := w.Options
	terms.Meta = w.Room.Meta
	options := append([]kvstore.WriteOption{request.WithAttempt(w.Attempt)}, terms.List()...)
	return c.Put(n.alive, w.Key, w.Room.Value[:w.Size], options...)
}
