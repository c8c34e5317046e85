package compound

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"sort"
	"sync"

	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// Tree reads the keys of versions. They form a B+ tree whose pages never change: a commit writes a new page for each that
// it would change, up to a new root, and shares all others with the version before it. So its cost grows with the keys that
// it changes, and only by the logarithm with the others.
//
// A Tree remembers the pages that it has read, and is safe for concurrent use. The entries that it returns are read-only.
type Tree struct {
	store Store
	owner string

	mu    sync.Mutex // guards pages
	pages map[hidden.Name]*page
}

// maxCachedPages bounds a Tree's memory to about 64 MiB.
const maxCachedPages = 2048

// NewTree returns a reader of a name's pages.
func NewTree(s Store, owner string) *Tree {
	return &Tree{store: s, owner: owner, pages: map[hidden.Name]*page{}}
}

// anyReplica is for the pieces and pages of a version, whose many readers should share the work among the replicas.
var anyReplica = request.ReadOptions{AnyReplica: true}

var errBadTree = fmt.Errorf("%w: the version's pages do not form a tree", kvstore.ErrDataLost)

// readPages returns pages, with nil for each that is gone.
func readPages(ctx context.Context, s Store, owner string, names []hidden.Name) ([]*page, error) {
	reads := make([]Read, len(names))
	for i, name := range names {
		reads[i] = Read{Key: name.Key(owner), Memory: kvstore.MemoryHost}
	}
	_ = ReadPieces(ctx, s, reads) // Each read has its own error.
	pages := make([]*page, len(names))
	for i, r := range reads {
		if errors.Is(r.Err, ErrPieceGone) {
			continue
		} else if r.Err != nil {
			return nil, r.Err
		}
		pages[i] = new(page)
		if err := decode(r.Value, "a page of the version", pages[i].code); err != nil {
			return nil, err
		}
	}
	return pages, nil
}

// load returns pages whose level must be below that of their parent. It reads those that it does not remember together.
func (t *Tree) load(ctx context.Context, parentLevel uint64, names ...hidden.Name) ([]*page, error) {
	pages := make([]*page, len(names))
	var unknown []hidden.Name
	t.mu.Lock()
	for i, name := range names {
		pages[i] = t.pages[name]
		if pages[i] == nil {
			unknown = append(unknown, name)
		}
	}
	t.mu.Unlock()
	read, err := readPages(ctx, t.store, t.owner, unknown)
	if err != nil {
		return nil, err
	}
	for i, name := range names {
		if pages[i] == nil {
			pages[i], read = read[0], read[1:]
			if pages[i] == nil {
				return nil, ErrPieceGone
			}
			t.remember(name, pages[i])
		}
		if pages[i].level >= parentLevel {
			return nil, errBadTree
		}
	}
	return pages, nil
}

func (t *Tree) remember(name hidden.Name, p *page) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.pages) == maxCachedPages {
		clear(t.pages)
	}
	t.pages[name] = p
}

// childFor returns the index of the child that has key, or would have it.
func (p *page) childFor(key string) int {
	return max(sort.Search(len(p.children), func(i int) bool { return p.children[i].First > key })-1, 0)
}

// descend returns the entries, from key on, of the leaf that has key or would have it. next is the first key of the leaf after
// that one, or "" for the last.
func (t *Tree) descend(ctx context.Context, root hidden.Name, key string) (entries []Entry, next string, _ error) {
	for name, level := root, uint64(maxLevel); name != (hidden.Name{}); {
		pages, err := t.load(ctx, level, name)
		if err != nil {
			return nil, "", err
		}
		p := pages[0]
		if p.level == 0 {
			return p.entries[sort.Search(len(p.entries), func(i int) bool { return p.entries[i].Key >= key }):], next, nil
		}
		i := p.childFor(key)
		if i+1 < len(p.children) {
			next = p.children[i+1].First
		}
		name, level = p.children[i].Name, p.level
	}
	return nil, "", nil
}

// Get returns a key's entry in the tree with a root, or nil.
func (t *Tree) Get(ctx context.Context, root hidden.Name, key string) (*Entry, error) {
	entries, _, err := t.descend(ctx, root, key)
	if len(entries) == 0 || entries[0].Key != key {
		return nil, err
	}
	return &entries[0], nil
}

// Seek returns the first entry whose key is at least key, or nil.
func (t *Tree) Seek(ctx context.Context, root hidden.Name, key string) (*Entry, error) {
	entries, next, err := t.descend(ctx, root, key)
	if len(entries) == 0 && next != "" {
		entries, _, err = t.descend(ctx, root, next)
	}
	if len(entries) == 0 {
		return nil, err
	}
	return &entries[0], nil
}

// AppendReads appends the reads that fill parts of an entry's value, which must be in pieces.
func (t *Tree) AppendReads(reads []Read, e *Entry, parts []kvstore.Part, memory kvstore.MemoryType) []Read {
	return e.Layout.AppendReads(reads, t.owner, parts, Read{Options: anyReplica, Memory: memory})
}

// NewReader returns a reader of an entry's value, into the host's memory. It reads ahead, into buffers of its own.
func (t *Tree) NewReader(ctx context.Context, e *Entry) io.Reader {
	if len(e.Layout.Numbers) == 0 {
		return bytes.NewReader(e.Inline)
	}
	source := pieceReader{ctx, t.store, t.owner, &e.Layout, Read{Options: anyReplica, Memory: kvstore.MemoryHost}}
	return io.NewSectionReader(NewReadAhead(ctx, t.store, source, e.Layout.PieceSize, e.Layout.Size), 0, e.Layout.Size)
}
