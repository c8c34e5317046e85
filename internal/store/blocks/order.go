// Package blocks keeps a node's blocks of KV caches in the order of their priorities, which package block explains. The store tells
// it of every change, and it does no I/O.
//
// A sample would not do here as it does for other keys: each block that is evicted out of turn makes all blocks after it useless.
// So this is an exact order, and it lies on the Go heap. It has a limit. A block that does not fit has no priority, and is evicted
// like any other key.
//
// [Order.mu] is the only lock. It comes after the store's and the ledger's, and before a shard's and any that the
// caller's accept takes.
package blocks

import (
	"cmp"
	"strings"
	"sync"
	"time"

	"github.com/google/btree"

	"github.com/remotedram/remotedram/internal/protocol/block"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

const (
	// A node orders one block for each bytesPerPriority of its memory, and at least minPriorities. A priority takes about 300 bytes.
	bytesPerPriority, minPriorities = 8 << 10, 1 << 16
	// maxAhead is how far a use may lie in the future. A later one is ignored, since it would keep its block for that long.
	maxAhead = time.Hour
	// degree is that of the B-trees.
	degree = 16
)

// Block describes one block.
type Block struct {
	Key        string
	Generation kvstore.Generation
	// Payload is the bytes of its key, meta and value.
	Payload  int64
	Priority block.Priority
}

// tier says where a block's value is.
type tier uint8

const (
	resident tier = iota
	cold
	tiers
)

type entry struct {
	Block
	id   block.ID
	tier tier
}

func less(a, b *entry) bool {
	return cmp.Or(a.Priority.Compare(b.Priority), cmp.Compare(a.id, b.id)) < 0
}

// namespace has the blocks of one cache. No prompt spans two, so each has an order of its own.
type namespace struct {
	byID map[block.ID]*entry
	// The order between classes changes with time, and that within one does not. So each class has its own trees.
	trees [tiers][block.Classes]*btree.BTreeG[*entry]
}

func (n *namespace) treeOf(e *entry) *btree.BTreeG[*entry] {
	tree := &n.trees[e.tier][e.Priority.Class]
	if *tree == nil {
		*tree = btree.NewG(degree, less)
	}
	return *tree
}

// place gives an entry another priority or tier.
func (n *namespace) place(e *entry, priority block.Priority, to tier) {
	n.treeOf(e).Delete(e)
	e.Priority, e.tier = priority, to
	n.treeOf(e).ReplaceOrInsert(e)
}

// Order has the blocks of one node, resident or cold. It is safe for concurrent use.
type Order struct {
	limit int

	// mu guards the rest.
	mu         sync.Mutex
	namespaces map[string]*namespace
	count      int
	bytes      int64
}

// NewOrder returns an empty order for a node with so many bytes of memory.
func NewOrder(memory uint64) *Order {
	return &Order{limit: int(max(memory/bytesPerPriority, minPriorities)), namespaces: map[string]*namespace{}}
}

// find returns a key's entry and its namespace, or a nil entry. It needs mu.
func (o *Order) find(key string) (*namespace, *entry) {
	n := o.namespaces[block.Namespace(key)]
	if n == nil {
		return nil, nil
	}
	if e := n.byID[block.IDOf(key)]; e != nil && e.Key == key {
		return n, e
	}
	return n, nil
}

func isPlausible(r block.Priority, now time.Time) bool {
	return r.UsedAt < now.Add(maxAhead).UnixNano()
}

// Add orders a block, as a resident one. It does nothing if the key has a priority already, or if the order is at its limit.
func (o *Order) Add(b Block) {
	if !isPlausible(b.Priority, time.Now()) {
		b.Priority.UsedAt = 0
	}
	b.Key = strings.Clone(b.Key)
	e := &entry{Block: b, id: block.IDOf(b.Key)}
	o.mu.Lock()
	defer o.mu.Unlock()
	n := o.namespaces[block.Namespace(b.Key)]
	if o.count >= o.limit || n != nil && n.byID[e.id] != nil {
		return
	}
	if n == nil {
		n = &namespace{byID: map[block.ID]*entry{}}
		o.namespaces[block.Namespace(b.Key)] = n
	}
	n.byID[e.id] = e
	n.treeOf(e).ReplaceOrInsert(e)
	o.count++
	o.bytes += e.Payload
}

// Remove forgets a block, if it is ordered.
func (o *Order) Remove(key string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	n, e := o.find(key)
	if e == nil {
		return
	}
	n.treeOf(e).Delete(e)
	delete(n.byID, e.id)
	if len(n.byID) == 0 {
		delete(o.namespaces, block.Namespace(key))
	}
	o.count--
	o.bytes -= e.Payload
}

// SetCold records that a key's value has left memory, or has come back. It does nothing unless the key is in the order.
func (o *Order) SetCold(key string, isCold bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	n, e := o.find(key)
	switch {
	case e == nil:
	case isCold:
		n.place(e, e.Priority, cold)
	default:
		n.place(e, e.Priority, resident)
	}
}

// Use raises the priorities of some blocks of a namespace. It ignores those that it does not have.
func (o *Order) Use(name string, uses []request.BlockUse) {
	now := time.Now()
	o.mu.Lock()
	defer o.mu.Unlock()
	n := o.namespaces[name]
	if n == nil {
		return
	}
	for _, use := range uses {
		if e := n.byID[use.ID]; e != nil && isPlausible(use.Priority, now) {
			n.place(e, e.Priority.Raised(use.Priority), e.tier)
		}
	}
}

// PriorityOf returns a key's priority, and whether it has one.
func (o *Order) PriorityOf(key string) (block.Priority, bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if _, e := o.find(key); e != nil {
		return e.Priority, true
	}
	return block.Priority{}, false
}

// Bytes returns the payload of all ordered blocks.
func (o *Order) Bytes() int64 {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.bytes
}

// Lowest returns the block that should be evicted first, of those in a namespace that accept takes. accept must not use the order.
func (o *Order) Lowest(name string, now time.Time, accept func(*Block) bool) (Block, bool) {
	return o.lowest(name, now, accept, resident, cold)
}

// LowestResident is [Order.Lowest] among the blocks that are in memory.
func (o *Order) LowestResident(name string, now time.Time, accept func(*Block) bool) (Block, bool) {
	return o.lowest(name, now, accept, resident)
}

func (o *Order) lowest(name string, now time.Time, accept func(*Block) bool, among ...tier) (best Block, found bool) {
	o.ascend(name, among, func(b *Block) bool {
		if found && !b.Priority.GoesBefore(best.Priority, now) {
			return false
		}
		if !accept(b) {
			return true
		}
		best, found = *b, true
		return false
	})
	return best, found
}

// Covered returns up to limit blocks of a namespace that a horizon covers and that accept takes. accept must not use the order.
func (o *Order) Covered(name string, horizon block.Horizon, limit int, accept func(*Block) bool) (covered []Block) {
	o.ascend(name, []tier{resident, cold}, func(b *Block) bool {
		if len(covered) == limit || !horizon.Covers(b.Priority) {
			return false
		}
		if accept(b) {
			covered = append(covered, *b)
		}
		return true
	})
	return covered
}

// ascend passes visit the blocks of each of a namespace's trees from the lowest, and goes on to the next tree when it returns false.
func (o *Order) ascend(name string, among []tier, visit func(*Block) bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	n := o.namespaces[name]
	if n == nil {
		return
	}
	for _, t := range among {
		for _, tree := range n.trees[t] {
			if tree != nil {
				tree.Ascend(func(e *entry) bool { return visit(&e.Block) })
			}
		}
	}
}
