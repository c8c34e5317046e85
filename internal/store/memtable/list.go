package memtable

import (
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// List is [request.ListPage] over the resident keys. A key that is resident throughout the call is seen, in a state that
// it had during the call, and any other may be. An entry's Meta is valid only during the call of keep or take that is given
// it. Those two run with no lock held.
func (t *Table) List(q kvstore.Query, keep, take func(kvstore.Entry) bool) (next string) {
	c, _ := t.cursors.Get().(*cursor)
	if c == nil {
		c = &cursor{runs: make([]run, len(t.shards))}
	}
	defer t.cursors.Put(c)
	c.heap = c.heap[:0]
	for i := range c.runs {
		r := &c.runs[i]
		r.shard, r.entries, r.next, r.more = &t.shards[i], r.entries[:0], 0, true
		c.heap = append(c.heap, r)
	}
	return request.ListPage(c, q, keep, take)
}

// maxRun is the most keys that a listing copies while it holds a shard's lock. That takes about as long as a few puts.
const maxRun = 8

// cursor is a [request.Cursor] that merges the keys of all shards. It only moves forward.
type cursor struct {
	runs []run
	// heap has the runs that are at an entry, as a binary heap with the lowest key first.
	heap []*run
}

// run is a copy of a few consecutive keys of one shard.
type run struct {
	shard   *shard
	entries []kvstore.Entry
	// next is the index of the entry that the run is at, and key is that entry's.
	next int
	key  string
	// more is whether the shard had keys after the entries.
	more bool
	// keys and meta have the bytes of the entries.
	keys, meta []byte
}

// Seek copies only one key of each shard, since a listing that seeks may want no more.
func (c *cursor) Seek(key string) bool {
	c.heap = slices.DeleteFunc(c.heap, func(r *run) bool { return !r.seek(key) })
	for i := len(c.heap)/2 - 1; i >= 0; i-- {
		c.sink(i)
	}
	return len(c.heap) > 0
}

func (c *cursor) Next() bool {
	if found := c.heap[0].advance(); !found {
		last := len(c.heap) - 1
		c.heap[0], c.heap = c.heap[last], c.heap[:last]
	}
	c.sink(0)
	return len(c.heap) > 0
}

func (c *cursor) Entry() kvstore.Entry { return c.heap[0].entries[c.heap[0].next] }

// sink restores the order of the heap after the key at i has risen.
func (c *cursor) sink(i int) {
	for h, child := c.heap, 2*i+1; child < len(h); i, child = child, 2*child+1 {
		if child+1 < len(h) && h[child+1].key < h[child].key {
			child++
		}
		if h[i].key < h[child].key {
			return
		}
		h[i], h[child] = h[child], h[i]
	}
}

// seek goes forward to the first key that is at least key, and reports whether there is one.
func (r *run) seek(key string) bool {
	for r.next < len(r.entries) && r.entries[r.next].Key < key {
		r.next++
	}
	if r.next == len(r.entries) && r.more {
		r.fill(key, false, 1)
	}
	return r.settle()
}

// advance goes to the next key, and reports whether there is one.
func (r *run) advance() bool {
	r.next++
	if r.next == len(r.entries) && r.more {
		r.fill(r.key, true, min(4*len(r.entries), maxRun))
	}
	return r.settle()
}

// settle sets key, and reports whether the run is at an entry.
func (r *run) settle() bool {
	if r.next == len(r.entries) {
		return false
	}
	r.key = r.entries[r.next].Key
	return true
}

// fill replaces the entries with up to count keys of the shard, starting at from or just after it.
func (r *run) fill(from string, after bool, count int) {
	r.entries, r.next, r.keys, r.meta = slices.Grow(r.entries[:0], maxRun), 0, r.keys[:0], r.meta[:0]
	var keyEnds [maxRun]int
	s := r.shard
	s.Lock()
	at := s.tree.seek(from)
	if after && at != 0 && string(s.tree.key(at)) == from {
		at = s.tree.next(at)
	}
	for i := 0; at != 0 && i < count; i++ {
		r.entries = r.entries[:i+1]
		info := &r.entries[i].Info
		s.describe(at, info)
		r.meta = append(r.meta, info.Meta...)
		info.Meta = slices.Clip(r.meta[len(r.meta)-len(info.Meta):])
		r.keys = append(r.keys, s.tree.key(at)...)
		keyEnds[i] = len(r.keys)
		at = s.tree.next(at)
	}
	s.Unlock()
	r.more = at != 0
	// The keys share one allocation.
	keys, start := string(r.keys), 0
	for i := range r.entries {
		r.entries[i].Key, start = keys[start:keyEnds[i]], keyEnds[i]
	}
}
