package memtable

import (
	"bytes"
	"encoding/binary"

	"github.com/remotedram/remotedram/internal/protocol/layout"
)

// tree orders one shard's records by key. It is an AVL tree whose links lie just before each record. So it needs no memory
// of its own, a commit or a delete cannot fail, and a record is replaced or moved without a search. A node is a record's
// address, and 0 is none. Clients never read the tree. The shard's lock guards it.
//
// Each link is an address divided by 8, in the lower 31 bits of a word. The top bit of the left or the right link is set
// if that side is the taller one. A space of over 16 GiB needs a fourth word, with 10 more bits of each link. Relative to
// the record, the offsets are:
//
//	-16 upper bits   -12 left   -8 right   -4 parent
type tree struct {
	space []byte
	// wide is whether nodes have the fourth word.
	wide bool
	root uint64
	// changes counts the changes of the tree. While it stays the same, so do all nodes.
	changes uint64
}

const (
	maxLinksSize         = 16
	lowerBits, upperBits = 31, 10
	tallerBit            = 1 << lowerBits
)

func newTree(space []byte) tree {
	return tree{space: space, wide: uint64(len(space)) > layout.RecordAlignment<<lowerBits}
}

// linksSize returns how many bytes before a record belong to the tree.
func (t *tree) linksSize() uint64 {
	if t.wide {
		return maxLinksSize
	}
	return maxLinksSize - 4
}

// link is the number of one of a node's three links.
type link uint64

const (
	left link = iota
	right
	parent
	// neither is the taller side of a node whose two sides are equally tall.
	neither
)

// opposite returns right for left, and left for right.
func (l link) opposite() link { return right - l }

// lower returns the offset of a link's word.
func (l link) lower(node uint64) uint64 { return node - 12 + 4*uint64(l) }

func (t *tree) word(at uint64) uint32       { return binary.LittleEndian.Uint32(t.space[at:]) }
func (t *tree) setWord(at uint64, w uint32) { binary.LittleEndian.PutUint32(t.space[at:], w) }

// target returns the node that a link points to, given its word and the word of upper bits.
func (l link) target(lower, upper uint32) uint64 {
	return (uint64(lower&^tallerBit) | uint64(upper>>(upperBits*l)&(1<<upperBits-1))<<lowerBits) * layout.RecordAlignment
}

// get returns the node that one of a node's links points to, or 0.
func (t *tree) get(node uint64, l link) uint64 {
	var upper uint32
	if t.wide {
		upper = t.word(node - maxLinksSize)
	}
	return l.target(t.word(l.lower(node)), upper)
}

func (t *tree) set(node uint64, l link, to uint64) {
	to /= layout.RecordAlignment
	t.setWord(l.lower(node), t.word(l.lower(node))&tallerBit|uint32(to)&^tallerBit)
	if t.wide {
		others := t.word(node-maxLinksSize) &^ ((1<<upperBits - 1) << (upperBits * l))
		t.setWord(node-maxLinksSize, others|uint32(to>>lowerBits)<<(upperBits*l))
	}
}

// guessNeighbours returns what a node's links point to. It needs no lock, and any offset past the links may be given.
//
//go:norace
func (t *tree) guessNeighbours(node uint64) (neighbours [neither]uint64) {
	var upper uint32
	if t.wide {
		upper = binary.LittleEndian.Uint32(t.space[node-maxLinksSize:])
	}
	for l := range neither {
		neighbours[l] = l.target(binary.LittleEndian.Uint32(t.space[l.lower(node):]), upper)
	}
	return neighbours
}

// taller returns the side of a node that is one level taller than the other, or neither.
func (t *tree) taller(node uint64) link {
	for _, side := range [...]link{left, right} {
		if t.word(side.lower(node))&tallerBit != 0 {
			return side
		}
	}
	return neither
}

func (t *tree) setTaller(node uint64, taller link) {
	for _, side := range [...]link{left, right} {
		w := t.word(side.lower(node)) &^ tallerBit
		if side == taller {
			w |= tallerBit
		}
		t.setWord(side.lower(node), w)
	}
}

func (t *tree) key(node uint64) []byte { return layout.Record(t.space[node:]).Key() }

func (t *tree) links(node uint64) []byte { return t.space[node-t.linksSize() : node] }

// seek returns the first node whose key is at least key, or 0.
func (t *tree) seek(key string) uint64 {
	s := search{next: t.root}
	for s.next != 0 {
		t.descend(&s, key)
	}
	return s.found
}

// search is the progress of a seek: the next node to compare, or 0 at the end, and the result so far.
type search struct{ next, found uint64 }

// descend takes a search one level down.
func (t *tree) descend(s *search, key string) {
	if string(t.key(s.next)) >= key {
		s.found, s.next = s.next, t.get(s.next, left)
	} else {
		s.next = t.get(s.next, right)
	}
}

// next returns the node after node, or 0.
func (t *tree) next(node uint64) uint64 {
	if below := t.get(node, right); below != 0 {
		for t.get(below, left) != 0 {
			below = t.get(below, left)
		}
		return below
	}
	above := t.get(node, parent)
	for above != 0 && t.get(above, right) == node {
		node, above = above, t.get(above, parent)
	}
	return above
}

// attach makes child, which may be 0, a child of node.
func (t *tree) attach(node uint64, side link, child uint64) {
	t.set(node, side, child)
	if child != 0 {
		t.set(child, parent, node)
	}
}

// replaceChild puts node, which may be 0, where old hangs from above. If above is 0, node becomes the root.
func (t *tree) replaceChild(above, old, node uint64) {
	switch {
	case above == 0:
		t.root = node
		if node != 0 {
			t.set(node, parent, 0)
		}
	case t.get(above, left) == old:
		t.attach(above, left, node)
	default:
		t.attach(above, right, node)
	}
}

// insert adds a node whose key is not in the tree.
func (t *tree) insert(node uint64) {
	t.changes++
	clear(t.links(node))
	if t.root == 0 {
		t.root = node
		return
	}
	key := t.key(node)
	for above := t.root; ; {
		side := right
		if bytes.Compare(key, t.key(above)) < 0 {
			side = left
		}
		below := t.get(above, side)
		if below == 0 {
			t.attach(above, side, node)
			t.grew(above, side)
			return
		}
		above = below
	}
}

// replace puts node in old's place.
func (t *tree) replace(old, node uint64) {
	copy(t.links(node), t.links(old))
	t.moved(old, node)
}

// moved repairs the links to a node that was copied, links and all, from old.
func (t *tree) moved(old, node uint64) {
	t.changes++
	t.replaceChild(t.get(node, parent), old, node)
	t.attach(node, left, t.get(node, left))
	t.attach(node, right, t.get(node, right))
}

// remove takes a node out of the tree.
func (t *tree) remove(node uint64) {
	t.changes++
	if t.get(node, left) != 0 && t.get(node, right) != 0 {
		// Taking the successor out may rotate node, so its links are copied afterwards.
		successor := t.next(node)
		t.remove(successor)
		t.replace(node, successor)
		return
	}
	above, side := t.above(node)
	t.replaceChild(above, node, max(t.get(node, left), t.get(node, right)))
	t.shrank(above, side)
}

// above returns a node's parent, or 0, and the side on which the node hangs from it.
func (t *tree) above(node uint64) (uint64, link) {
	above := t.get(node, parent)
	if above != 0 && t.get(above, right) == node {
		return above, right
	}
	return above, left
}

// grew restores the balance after one side of node has become taller. It climbs for as long as heights change.
func (t *tree) grew(node uint64, side link) {
	for ; node != 0; node, side = t.above(node) {
		switch t.taller(node) {
		case neither:
			t.setTaller(node, side)
		case side:
			t.rotateTall(node, side)
			return
		default:
			t.setTaller(node, neither)
			return
		}
	}
}

// shrank is grew for a side that has become shorter.
func (t *tree) shrank(node uint64, side link) {
	for ; node != 0; node, side = t.above(node) {
		switch t.taller(node) {
		case neither:
			t.setTaller(node, side.opposite())
		case side:
			t.setTaller(node, neither)
		default:
			node = t.rotateTall(node, side.opposite())
		}
		if t.taller(node) != neither {
			return
		}
	}
}

// rotateTall rotates a subtree that is two levels taller on one side, and returns its new top.
func (t *tree) rotateTall(node uint64, tall link) uint64 {
	child, short := t.get(node, tall), tall.opposite()
	nodeTaller, childTaller := neither, neither
	switch t.taller(child) {
	case neither:
		nodeTaller, childTaller = tall, short
	case short:
		// The inner grandchild becomes the top, and its two sides go to node and child.
		top := t.rotate(child, short)
		if t.taller(top) == tall {
			nodeTaller = short
		} else if t.taller(top) == short {
			childTaller = tall
		}
		t.setTaller(top, neither)
	}
	t.setTaller(node, nodeTaller)
	t.setTaller(child, childTaller)
	return t.rotate(node, tall)
}

// rotate rotates node's child on one side into its place and returns it.
func (t *tree) rotate(node uint64, side link) uint64 {
	child := t.get(node, side)
	t.replaceChild(t.get(node, parent), node, child)
	t.attach(node, side, t.get(child, side.opposite()))
	t.attach(child, side.opposite(), node)
	return child
}
