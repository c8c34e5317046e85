package node

import (
	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/wire"
	"github.com/remotedram/remotedram/internal/replication"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
)

// These operations serve many keys each, and leave to ordinary requests whatever would have to wait or would fail.

// getMany answers the keys whose short values are in memory, for as long as the frame has space. It stops at a key that the
// session may not read, so that a Get tells the client why.
func (f *frame) getMany(r *request.GetMany) (err error) {
	limit, keys := int(f.maxData()), make([]string, 0, store.PrefetchKeys)
	f.entries = f.entries[:0]
	for rest := string(r.Keys); rest != "" && len(f.entries)+store.PrefetchKeys <= limit; {
		for keys = keys[:0]; rest != "" && len(keys) < store.PrefetchKeys; {
			var key string
			key, rest, err = request.CutKey(rest)
			if err != nil {
				return err
			}
			if f.session.grant.May(auth.ReadOnly, key) == nil {
				keys = append(keys, key)
			} else {
				rest = ""
			}
		}
		var answered int
		f.entries, answered = f.node.replicator.Primary.ReadShort(keys, f.entries, limit)
		f.node.counters.Reads.Add(uint64(answered))
	}
	return f.conclude(request.Reply{Data: f.entries})
}

// putMany stores the values that need no waiting. It stops at a key that the session may not write.
func (f *frame) putMany(r *request.PutMany) (err error) {
	const answerSize = len(kvstore.Generation{})
	if f.maxData() < uint64(request.MaxWritesPerCall*answerSize) {
		return errNextFrame
	}
	puts, keys := make([]replication.ShortPut, 0, store.PrefetchKeys), make([]string, 0, store.PrefetchKeys)
	f.entries = f.entries[:0]
	for rest, values, count := string(r.Keys), r.Values, 0; rest != ""; {
		for puts, keys = puts[:0], keys[:0]; rest != "" && len(puts) < store.PrefetchKeys; count++ {
			var put replication.ShortPut
			put.Key, rest, err = request.CutKey(rest)
			if err == nil {
				put.Index, put.Value, values, err = request.CutValue(values)
			}
			if err != nil || count == request.MaxWritesPerCall {
				return wire.ErrMalformed
			}
			if f.session.grant.May(auth.ReadWrite, put.Key) == nil {
				puts, keys = append(puts, put), append(keys, put.Key)
			} else {
				rest = ""
			}
		}
		f.node.replicator.Primary.Prefetch(keys)
		f.node.store.Prefetch(keys, true)
		f.node.replicator.Primary.PutShort(puts, r.Attempt)
		f.addGenerations(puts)
	}
	return f.conclude(request.Reply{Data: f.entries})
}

// addGenerations adds the results of some puts to the answer of a PutMany, and counts those that are stored.
func (f *frame) addGenerations(puts []replication.ShortPut) {
	var stored, bytes uint64
	for i := range puts {
		f.entries = append(f.entries, puts[i].Generation[:]...)
		if puts[i].Generation != (kvstore.Generation{}) {
			stored, bytes = stored+1, bytes+uint64(len(puts[i].Value))
		}
	}
	f.node.counters.Writes.Add(stored)
	f.node.counters.WrittenBytes.Add(bytes)
}
