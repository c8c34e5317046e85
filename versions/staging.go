package versions

import (
	"context"
	"sync"

	"github.com/google/btree"

	"github.com/remotedram/remotedram/internal/compound"
	"github.com/remotedram/remotedram/internal/protocol/hidden"
)

// staging is the keys of a version, with a transaction's changes laid over them. A snapshot has no changes.
type staging struct {
	tree *compound.Tree

	// mu guards the rest.
	mu sync.Mutex
	// root is that of the version. It is zero once a transaction has deleted all keys, which cleared says.
	root    hidden.Name
	cleared bool
	changes *btree.BTreeG[*change]
}

// change is a put or a delete that a transaction has staged. It never changes itself.
type change struct {
	compound.Entry
	// merged says that another writer has handed it over.
	merged bool
}

func (s *staging) init(tree *compound.Tree, root hidden.Name) {
	s.tree, s.root = tree, root
	s.changes = btree.NewG(32, func(a, b *change) bool { return a.Key < b.Key })
}

func changeAt(key string) *change { return &change{Entry: compound.Entry{Key: key}} }

// get returns a key's entry. That is nil or a delete if the key has no value.
func (s *staging) get(ctx context.Context, key string) (*compound.Entry, error) {
	s.mu.Lock()
	staged, found := s.changes.Get(changeAt(key))
	root := s.root
	s.mu.Unlock()
	if found {
		return &staged.Entry, nil
	}
	return s.tree.Get(ctx, root, key)
}

// seek returns the first entry that has a value and whose key is at least key, or nil.
func (s *staging) seek(ctx context.Context, key string) (*compound.Entry, error) {
	for {
		var staged *change
		s.mu.Lock()
		s.changes.AscendGreaterOrEqual(changeAt(key), func(first *change) bool {
			staged = first
			return false
		})
		root := s.root
		s.mu.Unlock()
		stored, err := s.tree.Seek(ctx, root, key)
		switch {
		case err != nil || staged == nil || stored != nil && stored.Key < staged.Key:
			return stored, err
		case staged.Exists():
			return &staged.Entry, nil
		}
		key = staged.Key + "\x00"
	}
}

// all returns what has been staged.
func (s *staging) all() compound.Changes {
	s.mu.Lock()
	defer s.mu.Unlock()
	all := compound.Changes{Clear: s.cleared, Entries: make([]compound.Entry, 0, s.changes.Len())}
	s.changes.Ascend(func(c *change) bool {
		all.Entries = append(all.Entries, c.Entry)
		return true
	})
	return all
}
