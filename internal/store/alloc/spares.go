package alloc

import (
	"math/bits"
	"slices"
)

const (
	// All shards together keep at most 1/spareDivisor of the pool as spares, and one keeps at most maxSpareBytes.
	spareDivisor, maxSpareBytes = 512, 256 << 10
	// maxSpareSize is the largest block that is kept. A larger one takes far longer to fill than the pool's lock to take.
	maxSpareSize = 16 << 10
	// A shard has binCount bins, each of up to binBlocks blocks.
	binCount, binBlocks = 256, 64
)

// spares are the blocks that a shard has and does not use. To the pool they are used blocks, which it moves like any
// other. An overwrite frees a block of about the size that it has allocated, so a shard seldom needs the pool.
type spares struct {
	// limit bounds binBytes, the size of the blocks in all bins.
	limit, binBytes uint64
	// bytes and count include the surplus.
	bytes, count uint64
	// surplus has the blocks that are on their way back to the pool.
	surplus []uint64
	// announced is whether the pool's withSpares has the shard's bit.
	announced bool
	// inUse is a bitmap of the bins that may have blocks.
	inUse [binCount / 64]uint64
	bins  [binCount]bin
}

// bin has blocks of one size. Sizes that share a bin displace each other.
type bin struct {
	size   uint64
	blocks []uint64
	// refill is how many spares the bin gets when it is next found empty. It grows for as long as they are all used.
	refill int
}

func binOf(size uint64) uint64 { return size / grain % binCount }

func (s *spares) keeps(size uint64) bool { return size <= min(maxSpareSize, s.limit/2) }

// binFor returns the bin for a size, after it has moved any blocks of another size to the surplus.
func (s *spares) binFor(size uint64) *bin {
	number := binOf(size)
	b := &s.bins[number]
	if b.size != size {
		s.empty(b)
		b.size = size
	}
	s.inUse[number/64] |= 1 << (number % 64)
	return b
}

// empty moves a bin's blocks to the surplus.
func (s *spares) empty(b *bin) {
	s.surplus = append(s.surplus, b.blocks...)
	s.binBytes -= b.size * uint64(len(b.blocks))
	b.blocks, b.refill = b.blocks[:0], 0
}

func (s *spares) emptyAll() {
	for i, set := range s.inUse {
		for ; set != 0; set &= set - 1 {
			s.empty(&s.bins[i*64+bits.TrailingZeros64(set)])
		}
		s.inUse[i] = 0
	}
}

// find returns where a block is listed, or nil if it is not a spare.
func (s *spares) find(block, size uint64) *uint64 {
	for _, list := range [...][]uint64{s.bins[binOf(size)].blocks, s.surplus} {
		if i := slices.Index(list, block); i >= 0 {
			return &list[i]
		}
	}
	return nil
}

// keepSpare takes a block that is no longer used or pinned.
func (s *Shard) keepSpare(block, size uint64) {
	spares := &s.spares
	spares.bytes += size
	spares.count++
	if !spares.announced {
		spares.announced = true
		s.pool.withSpares.Or(1 << s.number)
	}
	if !spares.keeps(size) {
		spares.surplus = append(spares.surplus, block)
		return
	}
	if spares.binBytes+size > spares.limit {
		spares.emptyAll()
	}
	b := spares.binFor(size)
	if len(b.blocks) == binBlocks {
		spares.empty(b)
	}
	b.blocks = append(b.blocks, block)
	spares.binBytes += size
}

// allocSpare pins a spare block of a size, and returns its address or 0. It takes the shard's lock.
func (s *Shard) allocSpare(size uint64) (addr uint64) {
	s.mu.Lock()
	if b := &s.spares.bins[binOf(size)]; b.size == size && len(b.blocks) > 0 {
		block := b.blocks[len(b.blocks)-1]
		b.blocks = b.blocks[:len(b.blocks)-1]
		s.spares.binBytes -= size
		s.spares.bytes -= size
		s.spares.count--
		s.pin(block, size).allocated = true
		addr = s.pool.addrOf(block, size)
	}
	s.mu.Unlock()
	return addr
}

// refill gives spares of a size to a shard that has found none. It takes the shard's lock.
func (p *Pool) refill(s *Shard, size uint64) {
	if !s.spares.keeps(size) {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	b := s.spares.binFor(size)
	for len(b.blocks) < b.refill && s.spares.binBytes+size <= s.spares.limit/2 {
		block := p.take(size, s.state)
		if block == 0 {
			break
		}
		p.used.Add(size)
		p.blocks++
		s.keepSpare(block, size)
	}
	// Blocks are given out from the end, and the CPU fetches rising addresses ahead.
	slices.Reverse(b.blocks)
	b.refill = min(2*b.refill+1, binBlocks/2)
}

// CollectSpares takes back the spare blocks of all shards, so that they can join their free neighbours.
func (p *Pool) CollectSpares() {
	for set := p.withSpares.Load(); set != 0; set &= set - 1 {
		p.collect(&p.shards[bits.TrailingZeros64(set)], true)
	}
}

// collect frees a shard's surplus, or all its spares. It takes mu and the shard's lock.
func (p *Pool) collect(s *Shard, all bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	s.mu.Lock()
	if all {
		s.spares.emptyAll()
	}
	// The shard gets another list, so that its lock need not be held while the blocks are freed.
	blocks := s.spares.surplus
	s.spares.surplus, p.collected = p.collected[:0], blocks
	bytes := s.spares.bytes - s.spares.binBytes
	s.spares.bytes -= bytes
	s.spares.count -= uint64(len(blocks))
	// used falls first, so that a CollectSpares which skips this shard returns with its spares counted as free.
	p.used.Add(-bytes)
	if all {
		s.spares.announced = false
		p.withSpares.And(^(1 << s.number))
	}
	s.mu.Unlock()
	for _, block := range blocks {
		p.release(block, block+p.size(block))
	}
	p.blocks -= uint64(len(blocks))
}
