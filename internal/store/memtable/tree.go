package memtable

import (
	"bytes"
	"encoding/binary"

	"github.com/remotedram/remotedram/internal/protocol/layout"
)

// tree orders the records by key. It is an AVL tree whose links lie just before each record. So it needs no memory of its
// own, a delete cannot fail, and a record is replaced or moved without a search. A node is a record's address, and 0 is
// none. Clients never read the tree. The table's mu guards it.
//
// Each link is an address divided by 16, in 5 bytes. Relative to the record, the offsets are:
//
//	-16 left   -11 right   -6 parent   -1 height
type tree struct {
	space []byte
	root  uint64
}

const linksSize = 16

// link is the offset of one of a node's three links, from the start of its block.
type link uint64

const (
	left   link = 0
	right  link = 5
	parent link = 10
)

// opposite returns right for left, and left for right.
func (l link) opposite() link { return right - l }

// get returns the node that one of a node's links points to, or 0.
func (t *tree) get(node uint64, l link) uint64 {
	b := t.space[node-linksSize+uint64(l):]
	return (uint64(binary.LittleEndian.Uint32(b)) | uint64(b[4])<<32) * 16
}

func (t *tree) set(node uint64, l link, to uint64) {
	b := t.space[node-linksSize+uint64(l):]
	binary.LittleEndian.PutUint32(b, uint32(to/16))
	b[4] = byte(to / 16 >> 32)
}

func (t *tree) height(node uint64) int {
	if node == 0 {
		return 0
	}
	return int(t.space[node-1])
}

func (t *tree) updateHeight(node uint64) {
	t.space[node-1] = byte(1 + max(t.height(t.get(node, left)), t.height(t.get(node, right))))
}

func (t *tree) key(node uint64) []byte { return layout.Record(t.space[node:]).Key() }

func (t *tree) links(node uint64) []byte { return t.space[node-linksSize : node] }

// seek returns the first node whose key is at least key, or 0.
func (t *tree) seek(key string) (found uint64) {
	for node := t.root; node != 0; {
		if string(t.key(node)) >= key {
			found, node = node, t.get(node, left)
		} else {
			node = t.get(node, right)
		}
	}
	return found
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
	clear(t.links(node))
	t.updateHeight(node)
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
			t.rebalance(above)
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
	t.replaceChild(t.get(node, parent), old, node)
	t.attach(node, left, t.get(node, left))
	t.attach(node, right, t.get(node, right))
}

// remove takes a node out of the tree.
func (t *tree) remove(node uint64) {
	if t.get(node, left) != 0 && t.get(node, right) != 0 {
		// Taking the successor out may rotate node, so its links are copied afterwards.
		successor := t.next(node)
		t.remove(successor)
		t.replace(node, successor)
		return
	}
	above := t.get(node, parent)
	t.replaceChild(above, node, max(t.get(node, left), t.get(node, right)))
	t.rebalance(above)
}

// rebalance restores the heights and the balance after a change below node. It climbs toward the root for as long as
// heights change.
func (t *tree) rebalance(node uint64) {
	for ; node != 0; node = t.get(node, parent) {
		before := t.height(node)
		switch lean := t.height(t.get(node, left)) - t.height(t.get(node, right)); {
		case lean > 1:
			node = t.rotateTall(node, left)
		case lean < -1:
			node = t.rotateTall(node, right)
		default:
			t.updateHeight(node)
		}
		if t.height(node) == before {
			return
		}
	}
}

// rotateTall rotates a subtree that is too tall on one side and returns its new top.
func (t *tree) rotateTall(node uint64, tall link) uint64 {
	child := t.get(node, tall)
	if t.height(t.get(child, tall.opposite())) > t.height(t.get(child, tall)) {
		t.rotate(child, tall.opposite())
	}
	return t.rotate(node, tall)
}

// rotate rotates node's child on one side into its place and returns it.
func (t *tree) rotate(node uint64, side link) uint64 {
	child := t.get(node, side)
	t.replaceChild(t.get(node, parent), node, child)
	t.attach(node, side, t.get(child, side.opposite()))
	t.attach(child, side.opposite(), node)
	t.updateHeight(node)
	t.updateHeight(child)
	return child
}
