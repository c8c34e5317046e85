package alloc

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/remotedram/remotedram/internal/base/parallel"
)

// These say why a pool could not make a block.
var (
	// ErrNoMemory means that too little is free.
	ErrNoMemory = errors.New("too little memory is free")
	// ErrObstructed means that enough is free, but pinned blocks keep it apart.
	ErrObstructed = errors.New("free memory lies between blocks that are in use by clients")
	// ErrWouldWait means that the call may not wait, and needs a long compaction or the end of another.
	ErrWouldWait = errors.New("the call would have to wait")
	// ErrCompacting means that [Pool.Shrink] has met a compaction that is under way.
	ErrCompacting = errors.New("a compaction is under way")
)

// Pool carves a range of bytes into blocks of any size. Allocation takes constant time, and rounds up only to 8 bytes.
// The pool moves blocks that are not pinned, so memory that was freed at one size serves any other. It is safe for
// concurrent use.
//
// A block is named by an address, which is a multiple of 8 and never 0. Its contents are a prefix of a fixed length
// before the address, and the bytes that were asked for from the address on.
type Pool struct {
	owner  Owner
	shards []Shard
	// bottom is the first block. A fixed block of one grain lies below it.
	bottom uint64
	// now is what [Pool.SetTime] was last given.
	now atomic.Int64
	// capacity is the bytes from bottom to top, for readers that do not hold mu.
	capacity atomic.Uint64

	// arena is guarded by mu, except for its bytes and prefix, which never change.
	arena

	// withSpares has a bit for each shard that may have spare blocks.
	withSpares atomic.Uint64
	// compactor is held during every call that moves blocks or the top, also while that call releases mu.
	compactor sync.Mutex

	// mu guards the rest.
	mu parallel.BriefMutex
	// top is the empty block that ends the pool.
	top uint64
	// used counts the bytes of the shards' blocks, with their headers. It may be read without mu.
	used   atomic.Uint64
	blocks uint64
	// moved counts the bytes that have been moved.
	moved, compactions uint64
	// work is what a compaction has done since its latest pause, in bytes that take as long to copy.
	work uint64
	// budget is that of the compaction under way.
	budget budget
	// collected is the latest list of spares that were freed. It is kept only to reuse its memory.
	collected []uint64
}

// Stats is a pool's use of its space, in bytes unless named otherwise. Spare blocks count as free.
type Stats struct {
	Capacity, Used, Pinned uint64
	Blocks                 uint64
	// Moved and Compactions count from the pool's start.
	Moved, Compactions uint64
}

// NewPool returns a pool over b, with up to [MaxShards] shards. Each block has prefix bytes before its address.
func NewPool(b []byte, prefix uint64, shards int, owner Owner) *Pool {
	p := &Pool{arena: arena{bytes: b, prefix: prefix}, owner: owner, shards: make([]Shard, shards)}
	first := -(smallHeader + prefix) % grain
	p.bottom = first + grain
	p.setTop(first + (uint64(len(b))-smallHeader-first)/grain*grain)
	p.carve(first, grain, p.top, fixed)
	for number := range p.shards {
		p.shards[number].init(p, number)
	}
	return p
}

// setTop moves the end of the pool. The caller must mark the block below it.
func (p *Pool) setTop(top uint64) {
	p.top = top
	p.capacity.Store(top - p.bottom)
	p.markEnd(top)
}

// Shard returns the shard with a number.
func (p *Pool) Shard(number int) *Shard { return &p.shards[number] }

// Stats returns the pool's statistics.
func (p *Pool) Stats() Stats {
	p.mu.Lock()
	defer p.mu.Unlock()
	stats := Stats{Capacity: p.capacity.Load(), Used: p.used.Load(), Blocks: p.blocks, Moved: p.moved, Compactions: p.compactions}
	for i := range p.shards {
		s := &p.shards[i]
		s.mu.Lock()
		stats.Used -= s.spares.bytes
		stats.Blocks -= s.spares.count
		stats.Pinned += s.pins.bytes
		s.mu.Unlock()
	}
	return stats
}

// Available returns how many bytes are free, without those of spare blocks. It takes no lock.
func (p *Pool) Available() uint64 {
	capacity := p.capacity.Load()
	return capacity - min(capacity, p.used.Load())
}

// Fits reports whether a block of n bytes would fit if the pool were empty.
func (p *Pool) Fits(n uint64) bool { return n < MaxSize && p.blockSize(n) <= p.capacity.Load() }

// Size returns the bytes that a block takes, with its bookkeeping. The caller has its shard's lock, or its only pin.
func (p *Pool) Size(addr uint64) uint64 {
	_, size := p.blockAt(addr)
	return size
}

// Holds reports whether a block has at least n bytes. The caller has its shard's lock, or has pinned it as it was allocated.
func (p *Pool) Holds(addr, n uint64) bool { return p.blockSize(n) <= p.Size(addr) }

// Alloc returns a block of n bytes for a shard, if there is one without moving any. The block starts out pinned once.
func (p *Pool) Alloc(s *Shard, n uint64) (addr uint64, ok bool) {
	size := p.blockSize(n)
	addr = s.allocSpare(size)
	if addr == 0 {
		addr = p.allocFree(s, size)
	}
	if addr == 0 {
		p.CollectSpares()
		addr = p.allocFree(s, size)
	}
	return addr, addr != 0
}

// allocFree makes a block out of a free one, and returns its address or 0. It takes mu.
func (p *Pool) allocFree(s *Shard, size uint64) uint64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	block := p.take(size, s.state)
	if block == 0 {
		return 0
	}
	addr := p.addBlock(s, block, size)
	p.refill(s, size)
	return addr
}

// addBlock counts a new block of a shard, pins it, and returns its address. It takes the shard's lock.
func (p *Pool) addBlock(s *Shard, block, size uint64) uint64 {
	p.used.Add(size)
	p.blocks++
	s.mu.Lock()
	defer s.mu.Unlock()
	s.pin(block, size).allocated = true
	return p.addrOf(block, size)
}

// Trim cuts a shard's pinned block down to n bytes. Its address stays the same.
func (p *Pool) Trim(s *Shard, addr, n uint64) {
	block, old := p.blockAt(addr)
	size := p.blockSize(n)
	if size >= old {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	// A block that is no longer large has a shorter header, and so starts later.
	start := addr - p.addrOf(0, size)
	p.carve(start, size, block+old, s.state)
	p.release(block, start)
	p.used.Add(size - old)
	entry := *s.pins.find(block)
	s.pins.remove(block)
	entry.block, entry.size = start, size
	*s.pins.add(start, size) = entry
}
