package alloc

import (
	"cmp"
	"slices"
)

const (
	// With less than 1/minFreeDivisor of the pool free, the pool counts as full. Gathering so little would move hundreds of
	// bytes for each one gained.
	minFreeDivisor = 256
	// maxQuickBlock is the largest block for which a call that may not wait moves others.
	maxQuickBlock = 1 << 20
	// maxStretches bounds the stretches that one compaction tries.
	maxStretches = 16
)

// Shortfall returns how much more must be free before the pool will move blocks to gather size bytes. It takes no lock.
func (p *Pool) Shortfall(size uint64) uint64 { return p.shortfallFrom(p.Available(), size) }

// shortfallFrom is Shortfall with so many bytes available.
func (p *Pool) shortfallFrom(available, size uint64) uint64 {
	needed := max(size, p.capacity.Load()/minFreeDivisor)
	return needed - min(needed, available)
}

// beginCompaction takes compactor and mu, and has the shards' spares freed. Without mayWait, the work has a budget.
func (p *Pool) beginCompaction(mayWait bool) error {
	if mayWait {
		p.compactor.Lock()
	} else if locked := p.compactor.TryLock(); !locked {
		return ErrWouldWait
	}
	p.CollectSpares()
	p.mu.Lock()
	p.budget.limited = !mayWait
	return nil
}

func (p *Pool) endCompaction() {
	p.budget = budget{}
	p.mu.Unlock()
	p.compactor.Unlock()
}

// Compact is for a caller whose [Pool.Alloc] has failed. It is like that, but moves blocks if no free one is large enough.
// It returns [ErrNoMemory] or [ErrObstructed] if that does not help. Without mayWait it may return [ErrWouldWait].
func (p *Pool) Compact(s *Shard, n uint64, mayWait bool) (uint64, error) {
	size := p.blockSize(n)
	if p.Shortfall(size) > 0 {
		return 0, ErrNoMemory
	}
	if err := p.beginCompaction(mayWait); err != nil {
		return 0, err
	}
	defer p.endCompaction()
	return p.compact(s, size, mayWait)
}

func (p *Pool) compact(s *Shard, size uint64, mayWait bool) (uint64, error) {
	if block := p.take(size, s.state); block != 0 {
		return p.addBlock(s, block, size), nil
	}
	if err := p.mayGather(size, size, mayWait); err != nil {
		return 0, err
	}
	if addr, ok := p.allocAround(s, p.largest(), size); ok {
		return addr, nil
	}
	// That block lay between pinned ones. Try the other stretches, longest first.
	for tried := range maxStretches {
		stretches := p.stretches(size, p.allPins())
		if tried >= len(stretches) || p.budget.exceeded {
			break
		}
		if addr, ok := p.allocAround(s, p.firstFree(stretches[tried]), size); ok {
			return addr, nil
		}
	}
	return 0, p.obstruction()
}

// mayGather says why a call must not move blocks to gather need bytes for a block of a size. If it may, that is counted.
func (p *Pool) mayGather(need, size uint64, mayWait bool) error {
	if p.Shortfall(need) > 0 {
		return ErrNoMemory
	} else if !mayWait && size > maxQuickBlock {
		return ErrWouldWait
	}
	p.compactions++
	return nil
}

// allocAround makes a block of size bytes by widening the free block anchor. It fails if anchor is 0.
func (p *Pool) allocAround(s *Shard, anchor, size uint64) (uint64, bool) {
	if anchor == 0 {
		return 0, false
	}
	g := gap{anchor, anchor}
	p.absorb(&g, up)
	if enough := p.widen(&g, size); !enough {
		p.release(g.start, g.end)
		return 0, false
	}
	p.carve(g.start, size, g.end, s.state)
	return p.addBlock(s, g.start, size), true
}

// allPins returns the pins of all shards, in the order of their blocks. It takes each shard's lock in turn. Unless the
// caller holds compactor and mu, a block may have changed by then.
func (p *Pool) allPins() (pins []pin) {
	for i := range p.shards {
		s := &p.shards[i]
		s.mu.Lock()
		pins = s.pins.appendTo(pins)
		s.mu.Unlock()
	}
	sortPins(pins)
	return pins
}

// stretches returns the ranges of at least size bytes between some pins, longest first. It needs no lock.
func (p *Pool) stretches(size uint64, pins []pin) (found []gap) {
	start := p.bottom
	for _, entry := range append(pins, pin{block: p.bottom + p.capacity.Load()}) {
		if entry.block >= start+size {
			found = append(found, gap{start, entry.block})
		}
		start = max(start, entry.block+entry.size)
	}
	slices.SortStableFunc(found, func(a, b gap) int { return cmp.Compare(b.size(), a.size()) })
	return found
}

// firstFree returns the first free block in a stretch, or 0 if it finds none within the budget.
func (p *Pool) firstFree(stretch gap) uint64 {
	defer p.walk.end()
	passed := &p.walk.passed
	for passed.end = stretch.start; passed.end < stretch.end && p.mayDo(walkWork); p.pauseUnlocking() {
		if p.state(passed.end) == free {
			return passed.end
		}
		passed.end += p.size(passed.end)
		p.work += walkWork
	}
	return 0
}

// Grow enlarges a shard's block that is pinned once to n bytes, and returns its new address. If that is another, it calls
// move, with no lock but compactor, to copy the contents. The two places may overlap. A large block needs only the
// difference to be free, because space can be gathered on both sides of it. After an error the block is unchanged.
func (p *Pool) Grow(s *Shard, addr, n uint64, mayWait bool, move func(from, to uint64)) (uint64, error) {
	if p.Holds(addr, n) {
		return addr, nil
	}
	if err := p.beginCompaction(mayWait); err != nil {
		return 0, err
	}
	to, isNew, err := p.grow(s, addr, p.blockSize(n), mayWait, move)
	p.endCompaction()
	if err == nil && isNew {
		move(addr, to)
		s.Lock()
		s.Free(addr)
		s.Unpin(addr)
		s.Unlock()
	}
	return to, err
}

// grow either enlarges a block, or returns a new one, to which the caller must move the contents.
func (p *Pool) grow(s *Shard, addr, size uint64, mayWait bool, move func(from, to uint64)) (to uint64, isNew bool, err error) {
	block, old := p.blockAt(addr)
	need := size - old
	// Both gaps start empty, against the block, which stays pinned. If enough is free just above it, nothing has to move.
	above, below := gap{block + old, block + old}, gap{block, block}
	roomAbove := p.state(above.end) == free && p.size(above.end) >= need
	if old < largeBlock || !roomAbove && p.fit(size) != 0 {
		if !mayWait && old > maxQuickBlock {
			return 0, false, ErrWouldWait
		}
		to, err = p.compact(s, size, mayWait)
		return to, true, err
	}
	if !roomAbove {
		if err := p.mayGather(need, size, mayWait); err != nil {
			return 0, false, err
		}
	}
	enough := p.widen(&above, need)
	if !enough {
		enough = p.widen(&below, need-above.size())
	}
	if !enough {
		// The pins around the block are too close together, so it must go somewhere else.
		p.release(above.start, above.end)
		p.release(below.start, below.end)
		to, err = p.compact(s, size, mayWait)
		if err != nil {
			return 0, false, p.obstruction()
		}
		return to, true, nil
	}
	// The block slides down into the space that was gathered below it.
	if below.start != block {
		p.mark(below.start, above.end-below.start, fixed)
		p.runUnlocking(func() { move(addr, p.addrOf(below.start, size)) })
		p.moved += old
	}
	s.mu.Lock()
	s.pins.remove(block)
	p.carve(below.start, size, above.end, s.state)
	s.pin(below.start, size).allocated = true
	s.mu.Unlock()
	p.used.Add(need)
	return p.addrOf(below.start, size), false, nil
}

// Shrink gives up the last n bytes of the pool, after moving any blocks out of them. n is a multiple of 8. It returns
// [ErrCompacting] instead of waiting for a compaction. Without mayWait, it returns [ErrWouldWait] if much would have to move.
func (p *Pool) Shrink(n uint64, mayWait bool) error {
	if err := p.beginCompaction(false); err != nil {
		return ErrCompacting
	}
	defer p.endCompaction()
	p.budget.limited = !mayWait
	if p.Shortfall(n) > 0 {
		return ErrNoMemory
	}
	g := gap{p.top, p.top}
	if enough := p.widen(&g, n); !enough {
		p.release(g.start, g.end)
		return p.obstruction()
	}
	p.setTop(p.top - n)
	p.release(g.start, p.top)
	return nil
}

// Extend takes back the lowest n of the bytes that [Pool.Shrink] has given up, as free memory. n is a multiple of 8. It
// moves no block, but it waits for a compaction, which relies on the end of the pool staying where it is.
func (p *Pool) Extend(n uint64) {
	_ = p.beginCompaction(true) // it fails only if it may not wait
	defer p.endCompaction()
	oldTop := p.top
	p.setTop(p.top + n)
	p.release(oldTop, p.top)
}
