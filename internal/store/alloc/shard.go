package alloc

import (
	"sync"
	"time"

	"github.com/remotedram/remotedram/internal/base/parallel"
)

// Shard is a part of a pool's blocks, with a lock. The pool takes that lock to move one of them, so the owner can use it to
// guard whatever points to them. The exported methods need the lock.
type Shard struct {
	pool   *Pool
	number int
	// state is that of the shard's blocks.
	state state

	// mu guards the rest.
	mu   parallel.BriefMutex
	pins pinTable
	// moving is the address of a block whose body is being copied without the lock, or 0. moved is signalled after that.
	moving uint64
	moved  sync.Cond
	spares spares
}

func (s *Shard) init(p *Pool, number int) {
	s.pool, s.number, s.state = p, number, used|state(number)<<stateBits
	s.moved.L = &s.mu
	s.pins.resize(minPinSlots)
	s.spares.limit = min(p.capacity.Load()/spareDivisor/uint64(len(p.shards)), maxSpareBytes)
}

// Lock takes the shard's lock.
func (s *Shard) Lock() { s.mu.Lock() }

// Unlock releases the shard's lock. It then takes the pool's, if blocks have been freed that the shard does not keep. So
// the caller must not hold the pool's.
func (s *Shard) Unlock() {
	hasSurplus := len(s.spares.surplus) > 0
	s.mu.Unlock()
	if hasSurplus {
		s.pool.collect(s, false)
	}
}

// Pin keeps a block where it is, even after [Shard.Free], until [Shard.Unpin]. Pins are counted. The block must not be
// [Shard.Moving].
func (s *Shard) Pin(addr uint64) { s.pin(s.pool.blockAt(addr)) }

// pin returns the block's entry, which is valid until the next change of the pins.
func (s *Shard) pin(block, size uint64) *pin {
	entry := s.pins.add(block, size)
	entry.count++
	if entry.count == 1 {
		entry.since = time.Duration(s.pool.now.Load())
	}
	return entry
}

// Unpin undoes one pin.
func (s *Shard) Unpin(addr uint64) {
	block, size := s.pool.blockAt(addr)
	entry := s.pins.find(block)
	entry.count--
	if entry.count > 0 {
		return
	}
	freed := entry.freed
	s.pins.remove(block)
	if freed {
		s.keepSpare(block, size)
	}
}

// Free gives a block back. If it is pinned, that happens when the last pin ends.
func (s *Shard) Free(addr uint64) {
	block, size := s.pool.blockAt(addr)
	if entry := s.pins.find(block); entry != nil {
		entry.freed = true
		return
	}
	s.keepSpare(block, size)
}

// Moving reports whether the body of a block is being moved. Its head is valid meanwhile, and it may be freed.
func (s *Shard) Moving(addr uint64) bool { return s.moving == addr }

// AwaitMoveUnlocking waits until the block that is [Shard.Moving] has arrived. It may then have another address.
func (s *Shard) AwaitMoveUnlocking() { s.moved.Wait() }
