package node

import (
	"errors"
	"slices"

	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/protocol/request"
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

// newWrite starts a write in the frame's own space for one. It returns nil if an earlier write of the key is waiting.
func (f *frame) newWrite(key string, options *request.WriteOptions, attempt *request.Attempt) *write {
	if slices.ContainsFunc(f.waiting, func(earlier *write) bool { return earlier.Key == key }) {
		return nil
	}
	w := f.current
	*w = write{}
	w.Key, w.Options, w.Attempt = key, *options, *attempt
	w.Options.Meta = nil // it lies in the frame, and the reservation has a copy
	return w
}

// put copies a small value from its frame to a reservation, and writes that.
func (f *frame) put(r *request.Put) error {
	w := f.newWrite(r.Key, &r.Options, &r.Attempt)
	if w == nil {
		return errNextFrame
	}
	reservation, err := f.reserveAsPrimary(r.Key, uint64(len(r.Value)), &r.Options)
	switch {
	case err == nil:
		w.SetValue(reservation, int64(copy(reservation.Value, r.Value)))
	case errors.Is(err, store.ErrWouldWait):
		return err
	case errors.Is(err, kvstore.ErrFull) && len(f.waiting) > 0:
		return errNextFrame // the values that those replace may make room
	default:
		w.Err, w.over = err, true
	}
	f.submit(w)
	return nil
}

func (f *frame) delete(r *request.Delete) error {
	w := f.newWrite(r.Key, &r.Options, &r.Attempt)
	if w == nil {
		return errNextFrame
	}
	f.submit(w)
	return nil
}

// commit writes the value of a reservation, which it takes from the session.
func (f *frame) commit(r *request.Commit) error {
	l, err := f.filled(r.Handle, r.Size)
	if err != nil {
		return err
	}
	w := f.newWrite(l.key, &l.terms, &r.Attempt)
	if w == nil {
		return errNextFrame
	}
	w.SetValue(l.reservation, int64(r.Size))
	if r.AllowNonPrimary {
		w.hold, w.handle = l, r.Handle
	}
	f.take(r.Handle)
	f.submit(w)
	return nil
}

// submit answers a write at once if nothing need be waited for. Otherwise the write waits with its frame's others.
func (f *frame) submit(w *write) {
	n := f.node
	n.counts.writes.Add(1)
	n.counts.writtenBytes.Add(uint64(w.Info.Size))
	if len(f.waiting) == 0 && (w.over || n.replicator.Primary.TryWriteLocally(&w.Write) && !w.mustPassOn()) {
		if w.Err != nil {
			w.abandon()
		}
		f.reply(w.reply())
		return
	}
	f.beginCommit(w)
	f.waiting = append(f.waiting, new(*w))
}

func (w *write) reply() request.Reply {
	return request.Reply{Err: w.Err, Info: kvstore.Info{Generation: w.Info.Generation}}
}

func (w *write) mustPassOn() bool { return w.hold != nil && errors.Is(w.Err, request.ErrMoved) }

// abandon frees the room of a write that was not stored, unless that goes back to its session.
func (w *write) abandon() {
	if !w.returnsRoom() {
		w.Reservation.Abort()
	}
}

// finishWrites runs those that are waiting, and adds their replies.
func (f *frame) finishWrites() {
	f.node.finish(f.waiting)
	explained := false
	for _, w := range f.waiting {
		f.endCommit(w)
		reply := w.reply()
		if explained {
			reply.Err = request.KindOf(w.Err)
		}
		f.replies, explained = reply.Append(f.replies), explained || reply.Err != request.KindOf(reply.Err) //nolint:errorlint // a wrapped error has words
	}
}

// flush answers once the node's disk, if it has one, has synced all that it had been given.
func (f *frame) flush() error {
	n := f.node
	if n.store.Durable() && !f.wait.Allowed() {
		return store.ErrWouldWait
	}
	var reply request.Reply
	if m := n.replicator.Map(); m != nil {
		reply.MapVersion = m.Version
	}
	err := f.attempt(func(store.Wait) error { return n.store.Checkpoint(f.alive) })
	if err != nil {
		return err
	}
	reply.SavedChanges = n.store.SavedChanges()
	// The voters should hear soon how far the folder has come, in case it is rolled back.
	n.replicator.ReportSoon()
	return f.conclude(reply)
}

// resolve tells a client what has become of a write that it got no answer to.
func (f *frame) resolve(r *request.Resolve) error {
	var reply request.Reply
	reply.Err = f.attempt(func(w store.Wait) (err error) {
		reply.Info.Generation, err = f.node.replicator.Primary.Resolve(w, r.Key, r.Attempt)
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
		company := n.replicator.Primary.ReplicaSetID(w.Key)
		i := slices.Index(companies, company)
		if i < 0 {
			i, companies, rounds = len(rounds), append(companies, company), append(rounds, nil)
		}
		rounds[i] = append(rounds[i], &w.Write)
	}
	parallel.Each(len(rounds), func(i int) { n.replicator.Primary.Write(n.alive, rounds[i]) })
	for _, w := range writes {
		if w.mustPassOn() {
			w.Info.Generation, w.Err = n.passOn(w)
			w.abandon()
		} else if w.Err != nil {
			w.abandon()
		}
	}
}

// passOn makes one attempt to store a value that was filled here while its partition moved away. It does
// so under the client's stamp, so that the client can ask the new primary about it. The client repeats it.
func (n *Node) passOn(w *write) (kvstore.Generation, error) {
	m := n.replicator.Map()
	p := &m.Partitions[m.PartitionOf(w.Key)]
	if p.Epoch > w.Attempt.MapVersion || p.Primary() == n.id() {
		return kvstore.Generation{}, w.Err
	}
	terms := w.Options
	terms.Meta = w.Info.Meta
	options := append([]kvstore.WriteOption{request.WithAttempt(w.Attempt)}, terms.List()...)
	return n.gateway.Put(n.alive, w.Key, w.Value, options...)
}
