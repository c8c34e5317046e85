package alloc

import (
	"errors"
	"time"
)

// Why a pool could not find room.
var (
	// ErrNoMemory means that too little is free.
	ErrNoMemory = errors.New("too little memory is free")
	// ErrObstructed means that enough is free, but held blocks keep it apart.
	ErrObstructed = errors.New("free memory lies between blocks that are in use by clients")
)

// An Owner keeps track of blocks while a pool moves them.
type Owner interface {
	// Moving is called before the block at addr is moved, and Moved after.
	Moving(addr uint64)
	Moved(from, to uint64)
	// Pause is called between moves, now and then. It may let others use the
	// pool, except for the methods that compact.
	Pause()
}

// Pool carves a space into blocks of any size, with constant-time allocation
// and no rounding beyond 16 bytes. It moves blocks that nobody holds, so space
// freed at one size serves any other. Addresses are multiples of 16, never 0.
//
// Its bookkeeping lies in the space, but for an entry per held block. It is
// not safe for concurrent use.
type Pool struct {
	bytes []byte
	owner Owner
	// top is the empty block that ends the pool.
	top   uint64
	lists freeLists
	holds map[uint64]hold
	// now is what [Pool.SetTime] was last given.
	now time.Duration

	used, blocks, held         uint64
	moved, compactions, paused uint64
}

type hold struct {
	count int32
	// allocated is whether the block has been held ever since it was allocated.
	allocated bool
	freed     bool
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
const bottom = tagSize + grain

// NewPool returns a pool over b, whose length is a multiple of 16.
func NewPool(b []byte, owner Owner) *Pool {
	p := &Pool{bytes: b, owner: owner, top: uint64(len(b)) - tagSize, holds: map[uint64]hold{}}
	p.setWord(p.top, uint64(fixed)<<stateShift)
	p.carve(bottom-grain, grain, p.top, fixed)
	return p
}

// Stats returns the pool's statistics.
func (p *Pool) Stats() Stats {
	return Stats{
		Capacity: p.top - bottom, Used: p.used, Pinned: p.held, Blocks: p.blocks,
		Moved: p.moved, Compactions: p.compactions,
	}
}

func (p *Pool) available() uint64 { return p.top - bottom - p.used }

// Fits reports whether a block of n bytes would fit if the pool were empty.
func (p *Pool) Fits(n uint64) bool { return n < MaxSize && blockSize(n) <= p.top-bottom }

// Alloc returns a block of n bytes, held once, if one is to be had without moving any.
func (p *Pool) Alloc(n uint64) (addr uint64, ok bool) {
	size := blockSize(n)
	block := p.take(size, fixed)
	if block == 0 {
		return 0, false
	}
	return p.admit(block, size), true
}

func (p *Pool) take(size uint64, s state) uint64 {
	block := p.fit(size)
	if block != 0 {
		p.unlist(block)
		p.carve(block, size, block+p.size(block), s)
	}
	return block
}

// admit counts a new fixed block and returns its address.
func (p *Pool) admit(block, size uint64) uint64 {
	p.used += size
	p.held += size
	p.blocks++
	p.holds[block] = hold{count: 1, allocated: true, since: p.now}
	return block + tagSize
}

// Pin keeps a block where it is, even past [Pool.Free], until [Pool.Unhold].
func (p *Pool) Pin(addr uint64) {
	block := addr - tagSize
	h := p.holds[block]
	if h.count++; h.count == 1 {
		h.since = p.now
		p.setState(block, fixed)
		p.held += p.size(block)
	}
	p.holds[block] = h
}

// Unpin undoes one hold.
func (p *Pool) Unpin(addr uint64) {
	block := addr - tagSize
	h := p.holds[block]
	if h.count--; h.count > 0 {
		p.holds[block] = h
		return
	}
	delete(p.holds, block)
	p.held -= p.size(block)
	p.setState(block, movable)
	if h.freed {
		p.Free(addr)
	}
}

// Free gives a block back, once nobody holds it.
func (p *Pool) Free(addr uint64) {
	block := addr - tagSize
	if p.state(block) == fixed {
		h := p.holds[block]
		h.freed = true
		p.holds[block] = h
		return
	}
	size := p.size(block)
	p.used -= size
	p.blocks--
	p.release(block, block+size)
}

// Size returns the bytes that a block takes, with its bookkeeping.
func (p *Pool) Size(addr uint64) uint64 { return p.size(addr - tagSize) }

// Trim cuts a held block down to n bytes.
func (p *Pool) Trim(addr, n uint64) {
	block := addr - tagSize
	old, size := p.size(block), blockSize(n)
	if size < old {
		p.used -= old - size
		p.held -= old - size
		p.carve(block, size, block+old, fixed)
	}
}
