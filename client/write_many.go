package client

import (
	"context"
	"slices"
	"sync"

	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/wire"
	"github.com/remotedram/remotedram/kvstore"
)

// putManyScratch is the scratch space of putMany: its request, and the write of each key in that.
type putManyScratch struct {
	request request.PutMany
	writes  []*write
}

var putManyScratches = sync.Pool{New: func() any { return new(putManyScratch) }}

// suitsPutMany reports whether a session's node is likely to store a [request.PutMany]. Trying in vain costs a round trip.
//
// A batch with a large value does without. It reserves that value's memory first, so that a cache does not evict the batch's
// own short values to make room.
func suitsPutMany(s *nodeconn.Session, a attempt, writes []*write) bool {
	m := a.m
	if len(writes) < minMany || a.id.Number > 0 || m.Replicas > 1 {
		return false
	}
	primary := m.Member(m.Partitions[m.PartitionOf(writes[0].Key)].Primary())
	hasQuota := slices.ContainsFunc(m.Policies, func(p clustermap.Policy) bool { return p.Quota > 0 })
	hasLarge := slices.ContainsFunc(writes, func(w *write) bool { return w.size > s.Inline })
	return primary != nil && primary.Folder == 0 && !hasQuota && !hasLarge
}

// shortBytes returns about how much of a PutMany a write takes.
func shortBytes(w *write) int {
	if w.size > request.MaxShortValue {
		return 0
	}
	return len(w.Key) + w.size + 8
}

// putMany stores those of the writes that [request.PutMany] can, in a call's first attempt, and leaves the others as they were.
func putMany(ctx context.Context, s *nodeconn.Session, a attempt, writes []*write) error {
	many := putManyScratches.Get().(*putManyScratch)
	defer putManyScratches.Put(many)
	r := &many.request
	r.Attempt, r.Keys, r.Values, many.writes = a.id, r.Keys[:0], r.Values[:0], many.writes[:0]
	for _, w := range writes {
		fits := len(r.Keys)+len(r.Values)+len(w.Key)+w.size < s.Inline
		if fits && w.isPlainPut() && w.size <= request.MaxShortValue && w.Options.IsZero() {
			r.Keys, r.Values = request.AppendKey(r.Keys, w.Key), request.AppendValue(r.Values, w.index, w.Value)
			many.writes = append(many.writes, w)
		}
	}
	defer clear(many.writes)
	if len(many.writes) < minMany {
		return nil
	}
	answered, sent, err := s.Call(ctx, []request.Request{r}, func(_ int, reply request.Reply) error {
		return takeGenerations(many.writes, reply.Data) // a refusal has none
	})
	if sent > answered {
		for _, w := range many.writes {
			w.doubt = new(a)
		}
	}
	return err
}

// takeGenerations finishes the writes that the reply to their PutMany says are stored.
func takeGenerations(writes []*write, data []byte) error {
	const size = len(kvstore.Generation{})
	if len(data)%size != 0 || len(data) > len(writes)*size {
		return wire.ErrMalformed
	}
	for i, w := range writes[:len(data)/size] {
		w.generation = kvstore.Generation(data[i*size:])
		w.done = w.generation != kvstore.Generation{}
	}
	return nil
}
