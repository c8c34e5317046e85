package compound

import (
	"context"
	"sort"

	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/kvstore"
)

// pageBytes is the weight above which a page is split. Pages are never merged, but one that becomes empty is dropped.
const pageBytes = 8 << 10

// branch is a child of a page that is being rewritten. If it is new too, it has no name until it has been written.
type branch struct {
	Ref
	// unwritten is nil for a page that is shared with the old tree. below has the children of an unwritten page.
	unwritten *page
	below     []*branch
}

func (b *branch) weight() int { return len(b.First) + 32 }

// update writes the tree that has changes applied to that of root, and returns its root. The changes must be in the order of
// their keys, which must be distinct.
func (t *Tree) update(ctx context.Context, u *Upload, root Ref, changes []Entry) (Ref, error) {
	if len(changes) == 0 {
		return root, nil
	}
	top := new(page)
	if root.Name != (hidden.Name{}) {
		pages, err := t.load(ctx, maxLevel, root.Name)
		if err != nil {
			return Ref{}, err
		}
		top = pages[0]
	}
	branches, err := t.rewrite(ctx, top, changes)
	if err != nil || len(branches) == 0 {
		return Ref{}, err
	}
	for level := top.level + 1; len(branches) > 1; level++ {
		branches = newParents(level, branches)
	}
	newRoot := branches[0]
	for len(newRoot.below) == 1 {
		newRoot = newRoot.below[0]
	}
	err = t.write(ctx, u, []*branch{newRoot})
	return newRoot.Ref, err
}

// rewrite returns the pages that take the place of one, after changes that all belong beneath it.
func (t *Tree) rewrite(ctx context.Context, p *page, changes []Entry) ([]*branch, error) {
	if p.level == 0 {
		return newLeaves(merge(p.entries, changes)), nil
	}
	changesOf := make([][]Entry, len(p.children))
	var touched []hidden.Name
	for len(changes) > 0 {
		i := p.childFor(changes[0].Key)
		count := sort.Search(len(changes), func(n int) bool { return p.childFor(changes[n].Key) > i })
		changesOf[i], changes, touched = changes[:count], changes[count:], append(touched, p.children[i].Name)
	}
	pages, err := t.load(ctx, p.level, touched...)
	if err != nil {
		return nil, err
	}
	var children []*branch
	for i, child := range p.children {
		if changesOf[i] == nil {
			children = append(children, &branch{Ref: child})
			continue
		}
		replacements, err := t.rewrite(ctx, pages[0], changesOf[i])
		if err != nil {
			return nil, err
		}
		children, pages = append(children, replacements...), pages[1:]
	}
	return newParents(p.level, children), nil
}

// merge returns entries with changes applied. Both are in order.
func merge(entries, changes []Entry) []Entry {
	merged := make([]Entry, 0, len(entries)+len(changes))
	for _, change := range changes {
		for len(entries) > 0 && entries[0].Key <= change.Key {
			if entries[0].Key < change.Key {
				merged = append(merged, entries[0])
			}
			entries = entries[1:]
		}
		if change.Exists() {
			merged = append(merged, change)
		}
	}
	return append(merged, entries...)
}

func newLeaves(entries []Entry) (leaves []*branch) {
	for _, group := range split(entries, Entry.weight) {
		p := &page{entries: group}
		leaves = append(leaves, &branch{Ref: p.summary(), unwritten: p})
	}
	return leaves
}

func newParents(level uint64, children []*branch) (parents []*branch) {
	for _, group := range split(children, (*branch).weight) {
		p := &page{level: level}
		for _, child := range group {
			p.children = append(p.children, child.Ref)
		}
		parents = append(parents, &branch{Ref: p.summary(), unwritten: p, below: group})
	}
	return parents
}

// split cuts items into groups of about equal weight, as few as pageBytes allows. Each but the last has at least two items,
// so that a tree of the longest keys still narrows toward its root.
func split[T any](items []T, weight func(T) int) (groups [][]T) {
	var total int
	for _, item := range items {
		total += weight(item)
	}
	share := total / (total/pageBytes + 1)
	for len(items) > 0 {
		var count, sum int
		for count < len(items) && (count < 2 || sum < share) {
			sum += weight(items[count])
			count++
		}
		groups, items = append(groups, items[:count]), items[count:]
	}
	return groups
}

// write stores those of one level's branches that are new, and names them. It stores the levels below first, since a page
// has its children's names.
func (t *Tree) write(ctx context.Context, u *Upload, level []*branch) error {
	var unwritten, below []*branch
	for _, b := range level {
		if b.unwritten != nil {
			unwritten, below = append(unwritten, b), append(below, b.below...)
		}
	}
	if len(unwritten) == 0 {
		return nil
	} else if err := t.write(ctx, u, below); err != nil {
		return err
	}
	writes := make([]Write, len(unwritten))
	for i, b := range unwritten {
		for n, child := range b.below {
			b.unwritten.children[n].Name = child.Name
		}
		writes[i] = Write{Parts: [][]byte{encode(b.unwritten.code)}, Memory: kvstore.MemoryHost}
	}
	if err := u.write(ctx, hidden.Page, writes); err != nil {
		return err
	}
	for i, b := range unwritten {
		b.Name = hidden.NameOf(writes[i].Key)
	}
	return nil
}
