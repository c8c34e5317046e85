package alloc

import (
	"errors"
	"time"
)

// These say why a pool could not make a block.
var (
	// ErrNoMemory means that too little is free.
	ErrNoMemory = errors.New("too little memory is free")
	// ErrObstructed means that enough is free, but pinned blocks keep it apart.
	ErrObstructed = errors.New("free memory lies between blocks that are in use by clients")
)

// An Owner keeps track of blocks while a pool moves them.
type Owner interface {
	// Moving is called before the block at addr is moved, and Moved after.
	Moving(addr uint64)
	Moved(from, to uint64)
	// Pause is called now and then between moves. It may let others use the pool, except for [Pool.Compact], [Pool.Grow],
	// [Pool.Shrink] and [Pool.Extend].
	Pause()
}

// Pool carves a range of bytes into blocks of any size. Allocation takes constant time, and rounds up only to 16 bytes.
// The pool moves blocks that are not pinned, so memory that was freed at one size serves any other.
//
// An address is the offset of a block's contents. It is a multiple of 16, and never 0. A Pool is not safe for concurrent
// use.
type Pool struct {
	arena
	owner Owner
	// top is the empty block that ends the pool.
	top uint64
	// pins has the blocks that are pinned.
	pins map[uint64]pin
	// now is what [Pool.SetTime] was last given.
	now time.Duration

	// used and pinned count bytes, with the blocks' headers.
	used, blocks, pinned uint64
	// moved counts the bytes that have been moved, and paused is what it was at the latest pause.
	moved, compactions, paused uint64
}

// pin is the state of a pinned block.
type pin struct {
	count int32
	// allocated is whether the block has been pinned ever since it was allocated.
	allocated bool
	// freed is whether the block is to be freed when its last pin ends.
	freed bool
	// since is when the count last rose from 0.
	since time.Duration
}

// Stats is a pool's use of its space, in bytes unless named otherwise.
type Stats struct {
	Capacity, Used, Pinned uint64
	Blocks                 uint64
	// Moved and Compactions count from the pool's start.
	Moved, Compactions uint64
}

// bottom is the first block. A fixed block of one grain lies below it.
const bottom = headerSize + grain

// NewPool returns a pool over b, whose length is a multiple of 16.
func NewPool(b []byte, owner Owner) *Pool {
	p := &Pool{arena: arena{bytes: b}, owner: owner, top: uint64(len(b)) - headerSize, pins: map[uint64]pin{}}
	p.setWord(p.top, uint64(fixed)<<stateShift)
	p.carve(bottom-grain, grain, p.top, fixed)
	return p
}

// Stats returns the pool's statistics.
func (p *Pool) Stats() Stats {
	return Stats{
		Capacity: p.top - bottom, Used: p.used, Pinned: p.pinned, Blocks: p.blocks,
		Moved: p.moved, Compactions: p.compactions,
	}
}

// Fits reports whether a block of n bytes would fit if the pool were empty.
func (p *Pool) Fits(n uint64) bool { return n < MaxSize && blockSize(n) <= p.top-bottom }

// Alloc returns a block of n bytes, if there is one without moving any. The block starts out pinned once.
func (p *Pool) Alloc(n uint64) (addr uint64, ok bool) {
	size := blockSize(n)
	block := p.take(size, fixed)
	if block == 0 {
		return 0, false
	}
	return p.addBlock(block, size), true
}

// addBlock counts a new fixed block, pins it, and returns its address.
func (p *Pool) addBlock(block, size uint64) uint64 {
	p.used += size
	p.pinned += size
	p.blocks++
	p.pins[block] = pin{count: 1, allocated: true, since: p.now}
	return block + headerSize
}

// Pin keeps a block where it is, even after [Pool.Free], until [Pool.Unpin]. Pins are counted.
func (p *Pool) Pin(addr uint64) {
	block := addr - headerSize
	entry := p.pins[block]
	entry.count++
	if entry.count == 1 {
		entry.since = p.now
		p.setState(block, fixed)
		p.pinned += p.size(block)
	}
	p.pins[block] = entry
}

// Unpin undoes one pin.
func (p *Pool) Unpin(addr uint64) {
	block := addr - headerSize
	entry := p.pins[block]
	entry.count--
	if entry.count > 0 {
		p.pins[block] = entry
		return
	}
	delete(p.pins, block)
	p.pinned -= p.size(block)
	p.setState(block, movable)
	if entry.freed {
		p.Free(addr)
	}
}

// Free gives a block back. If it is pinned, that happens when the last pin ends.
func (p *Pool) Free(addr uint64) {
	block := addr - headerSize
	if p.state(block) == fixed {
		entry := p.pins[block]
		entry.freed = true
		p.pins[block] = entry
		return
	}
	size := p.size(block)
	p.used -= size
	p.blocks--
	p.release(block, block+size)
}

// Size returns the bytes that a block takes, with its bookkeeping.
func (p *Pool) Size(addr uint64) uint64 { return p.size(addr - headerSize) }

// Trim cuts a pinned block down to n bytes.
func (p *Pool) Trim(addr, n uint64) {
	block := addr - headerSize
	old, size := p.size(block), blockSize(n)
	if size < old {
		p.used -= old - size
		p.pinned -= old - size
		p.carve(block, size, block+old, fixed)
	}
}
