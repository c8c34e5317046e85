package node

import (
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// This file has stage 3 of a frame: its pending writes. All of it runs without handler.mu, and goes on even if the session ends.

// startWrites starts the pending writes, and has the frame answered once all have their results. It never waits. It appends the
// pipelines that it has added writes to, which the caller must pump.
func (f *frame) startWrites(toPump []*pipeline) []*pipeline {
	// The frame counts as one more write until all have been started.
	f.unfinished.Store(1)
	// Large writes of different replica sets run side by side, so that a slow node holds up only its own partitions.
	var large map[*pipeline][]*write
	for _, w := range f.pending {
		if w.op.Err != nil {
			continue
		}
		f.unfinished.Add(1)
		var l *pipeline
		w.frame = f
		l, w.partition = f.node.peers.pipelines.of(f.node, w.op.Key)
		if len(w.op.Value) > maxPipelined {
			if large == nil {
				large = map[*pipeline][]*write{}
			}
			large[l] = append(large[l], w)
			continue
		}
		l.add(w)
		if !slices.Contains(toPump, l) {
			toPump = append(toPump, l)
		}
	}
	for _, writes := range large {
		go f.node.writeWaiting(writes)
	}
	if sent := f.writeFinished(); sent {
		f.waiting.to.Flush()
	}
	return toPump
}

// writeFinished counts one write as having its result. After the last it answers the frame, in the background if that has to
// wait. It reports whether it has sent the answer itself, in which case the caller must flush the frame's responder.
func (f *frame) writeFinished() (sent bool) {
	if f.unfinished.Add(-1) > 0 {
		return false
	}
	if !f.mustPrepareAck && !slices.ContainsFunc(f.pending, func(w *write) bool { return w.onlyCopy != nil }) {
		f.answer()
		return true
	}
	go func() {
		f.answer()
		f.waiting.to.Flush()
	}()
	return false
}

// answer adds the replies of the pending writes, and sends the frame's answer.
func (f *frame) answer() {
	f.addWriteReplies()
	if f.mustPrepareAck {
		if err := f.node.replicator.PrepareAck(f.session.alive); err != nil {
			f.session.end(err)
			f.replies = nil
		}
	}
	f.send(f.replies)
}

// addWriteReplies disposes of what the pending writes still own, and adds their replies.
func (f *frame) addWriteReplies() {
	// The frame has space for the text of only one error. Later errors keep just their kind.
	explained := false
	f.replies = slices.Grow(f.replies, len(f.pending)*maxBareReply)
	for _, w := range f.pending {
		w.relay.stop()
		forward := w.mustForward()
		if forward {
			f.forward(w)
		}
		// A forwarded value is stored on another node, so this node's reservation is not needed even after a success.
		if forward || w.op.Err != nil {
			w.abandon()
		}
		if w.onlyCopy != nil {
			f.endCommit(w)
		}
		reply, kind := w.reply(), request.KindOf(w.op.Err)
		if explained {
			reply.Err = kind
		}
		explained = explained || reply.Err != kind //nolint:errorlint // An error that wraps its kind has a text.
		f.reply(reply)
	}
}

// forward makes one attempt to store a value at its key's new primary, and sets the write's result. It does so under the
// client's own attempt, so that the client can ask the new primary what became of it.
func (f *frame) forward(w *write) {
	n, op := f.node, &w.op
	m := n.replicator.Map()
	p := &m.Partitions[m.PartitionOf(op.Key)]
	if p.Epoch > op.Attempt.MapVersion || p.Primary() == n.id() {
		// The new primary would refuse an attempt from an older map, or this node does not know it yet. The client tries again.
		op.Info.Generation = kvstore.Generation{}
		return
	}
	options := op.Options
	options.Meta = op.Info.Meta
	list := append([]kvstore.WriteOption{request.WithAttempt(op.Attempt)}, options.List()...)
	op.Info.Generation, op.Err = n.gateway.Put(n.alive, op.Key, op.Value, list...)
}

// endCommit gives a reservation back to the session if its commit may be repeated. It frees the reservation instead if the
// client has released the handle or left meanwhile. It takes mu.
func (f *frame) endCommit(w *write) {
	f.mu.Lock()
	defer f.mu.Unlock()
	wanted := f.handles.committing[w.handle] == w.onlyCopy
	if wanted {
		delete(f.handles.committing, w.handle)
	}
	switch {
	case !w.returnsReservation():
	case wanted:
		f.handles.add(w.handle, w.onlyCopy)
	default:
		f.handles.free(w.onlyCopy)
	}
}
