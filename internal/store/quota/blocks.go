package quota

import (
	"github.com/remotedram/remotedram/internal/protocol/block"
	"github.com/remotedram/remotedram/internal/store/blocks"
	"github.com/remotedram/remotedram/internal/store/memtable"
)

// The order of the blocks needs what the counts need: to see every key exactly once, although keys change while those of a
// data folder are being listed. So the ledger keeps it up.

// orderChange follows the change of a key in the order of the blocks. It needs the lock of the key's stripe.
func (l *Ledger) orderChange(key string, old, next *memtable.Summary) {
	if old.IsBlock {
		l.blocks.Remove(key)
	}
	if next.IsBlock {
		l.blocks.Add(blocks.Block{Key: key, Generation: next.Generation, Payload: next.Payload, Priority: next.Priority})
	}
}

// orderListed orders a key that the node has found in its data folder. The folder has only the priority of a block's write, by which a
// prompt's first blocks would be the oldest. So all such blocks count as never used, and the deepest go first.
//
// It counts as resident, which it may be by now. A spill finds out if it is not.
func (l *Ledger) orderListed(key string, listed *memtable.Summary) {
	if listed.IsBlock {
		priority := block.Priority{Depth: listed.Priority.Depth, Class: block.Last}
		l.blocks.Add(blocks.Block{Key: key, Generation: listed.Generation, Payload: listed.Payload, Priority: priority})
	}
}
