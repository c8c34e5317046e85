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
	// searching is kept only to reuse its memory.
	searching []*run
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
	// search finds, or has found, the node after the entries. It is valid while the tree has had this many changes.
	search  search
	changes uint64
	// keys and meta have the bytes of the entries.
	keys, meta []byte
}

// Seek copies only one key of each shard, since a listing that seeks may want no more. It searches all trees side by side,
// so that their cache misses overlap.
func (c *cursor) Seek(key string) bool {
	c.searching = c.searching[:0]
	for _, r := range c.heap {
		for r.next < len(r.entries) && r.entries[r.next].Key < key {
			r.next++
		}
		if r.exhausted() {
			r.beginSearch()
			c.searching = append(c.searching, r)
		}
	}
	for len(c.searching) > 0 {
		c.searching = slices.DeleteFunc(c.searching, func(r *run) bool { return !r.descend(key) })
	}
	c.heap = slices.DeleteFunc(c.heap, func(r *run) bool {
		if r.exhausted() {
			r.fill(key, false, 1)
		}
		return !r.settle()
	})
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

// sink restores the order of the heap after the key at top has risen. That key most likely belongs near the bottom. So it
// goes all the way down and then back up, which takes about half the comparisons.
func (c *cursor) sink(top int) {
	h, i := c.heap, top
	for child := 2*i + 1; child < len(h); i, child = child, 2*child+1 {
		if child+1 < len(h) && h[child+1].key < h[child].key {
			child++
		}
		h[i], h[child] = h[child], h[i]
	}
	for above := (i - 1) / 2; i > top && h[i].key < h[above].key; i, above = above, (above-1)/2 {
		h[i], h[above] = h[above], h[i]
	}
}

// exhausted reports whether the run must be filled again.
func (r *run) exhausted() bool { return r.next == len(r.entries) && r.more }

func (r *run) beginSearch() {
	r.shard.Lock()
	defer r.shard.Unlock()
	r.search, r.changes = search{next: r.shard.tree.root}, r.shard.tree.changes
}

// descend takes the run's search one level down, and reports whether it goes on. It gives up if the tree has changed.
func (r *run) descend(key string) bool {
	s := r.shard
	s.Lock()
	defer s.Unlock()
	if r.search.next == 0 || r.changes != s.tree.changes {
		return false
	}
	s.tree.descend(&r.search, key)
	s.table.load(r.search.next-maxLinksSize, cacheLine)
	return true
}

// advance goes to the next key, and reports whether there is one.
func (r *run) advance() bool {
	r.next++
	if r.exhausted() {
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
	at := r.search.found
	if r.changes != s.tree.changes {
		at = s.tree.seek(from)
		if after && at != 0 && string(s.tree.key(at)) == from {
			at = s.tree.next(at)
		}
	}
	var stride uint64
	for i := 0; at != 0 && i < count; i++ {
		r.entries = r.entries[:i+1]
		info := &r.entries[i].Info
		s.describe(at, info)
		r.meta = append(r.meta, info.Meta...)
		info.Meta = slices.Clip(r.meta[len(r.meta)-len(info.Meta):])
		r.keys = append(r.keys, s.tree.key(at)...)
		keyEnds[i] = len(r.keys)
		next := s.tree.next(at)
		at, stride = next, next-at
	}
	r.search, r.changes, r.more = search{found: at}, s.tree.changes, at != 0
	s.Unlock()
	// Keys that were written in order lie at equal distances, and the other shards' turns come before the next fill.
	for i := range uint64(maxRun) {
		s.table.load(at+i*stride-maxLinksSize, cacheLine)
	}
	// The keys share one allocation.
	keys, start := string(r.keys), 0
	for i := range r.entries {
		r.entries[i].Key, start = keys[start:keyEnds[i]], keyEnds[i]
	}
}
