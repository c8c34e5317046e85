package alloc

import (
	"cmp"
	"slices"
	"time"
)

// pin is the state of a pinned block.
type pin struct {
	block, size uint64
	// since is when the count last rose from 0.
	since time.Duration
	count int32
	// allocated is whether the block has been pinned ever since it was allocated.
	allocated bool
	// freed is whether the block is to be freed when its last pin ends.
	freed bool
}

// pinTable has the pinned blocks of a shard. It is a hash table with linear probing. Every get and put adds an entry and
// removes it again, which takes a Go map several times as long.
type pinTable struct {
	// slots has a power of two of entries, of which at most half are in use. The others have the block 0.
	slots []pin
	// count is the number of pinned blocks, and bytes is their size.
	count, bytes uint64
}

const minPinSlots = 16

// home returns the slot at which the search for a block starts.
func (t *pinTable) home(block uint64) int {
	return int(block*0x9e3779b97f4a7c15>>32) & (len(t.slots) - 1)
}

// search returns the slot that has a block, or else the empty one in which it belongs.
func (t *pinTable) search(block uint64) int {
	i := t.home(block)
	for t.slots[i].block != block && t.slots[i].block != 0 {
		i = (i + 1) & (len(t.slots) - 1)
	}
	return i
}

// find returns a block's entry, or nil. An entry is valid until the next call of add or remove.
func (t *pinTable) find(block uint64) *pin {
	if entry := &t.slots[t.search(block)]; entry.block != 0 {
		return entry
	}
	return nil
}

// add returns a block's entry, and makes one if there is none.
func (t *pinTable) add(block, size uint64) *pin {
	if int(t.count) >= len(t.slots)/2 {
		t.resize(2 * len(t.slots))
	}
	entry := &t.slots[t.search(block)]
	if entry.block == 0 {
		entry.block, entry.size = block, size
		t.count++
		t.bytes += size
	}
	return entry
}

// remove deletes a block's entry, and moves later entries back so that a search still reaches them.
func (t *pinTable) remove(block uint64) {
	hole, mask := t.search(block), len(t.slots)-1
	t.count--
	t.bytes -= t.slots[hole].size
	for i := (hole + 1) & mask; t.slots[i].block != 0; i = (i + 1) & mask {
		if (i-t.home(t.slots[i].block))&mask >= (i-hole)&mask {
			t.slots[hole], hole = t.slots[i], i
		}
	}
	t.slots[hole] = pin{}
	// Only a table that a burst has made large shrinks, so that the usual batches cause no allocation.
	const keptSlots = 1 << 10
	if len(t.slots) > keptSlots && int(t.count) < len(t.slots)/16 {
		t.resize(len(t.slots) / 2)
	}
}

// appendTo appends a copy of each entry to pins.
func (t *pinTable) appendTo(pins []pin) []pin {
	for _, entry := range t.slots {
		if entry.block != 0 {
			pins = append(pins, entry)
		}
	}
	return pins
}

func sortPins(pins []pin) {
	slices.SortFunc(pins, func(a, b pin) int { return cmp.Compare(a.block, b.block) })
}

func (t *pinTable) resize(slots int) {
	old := t.slots
	t.slots = make([]pin, slots)
	for _, entry := range old {
		if entry.block != 0 {
			t.slots[t.search(entry.block)] = entry
		}
	}
}
