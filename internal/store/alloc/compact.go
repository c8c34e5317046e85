package alloc

import (
	"cmp"
	"maps"
	"slices"
)

// Compact, Grow, Shrink and Extend move blocks or the end of the pool. Only one of them may be under way at a time, pauses
// included.

// With less than 1/minFreeDivisor of the pool free, the pool counts as full. Gathering so little would move hundreds of
// bytes for each one gained.
const minFreeDivisor = 256

// Shortfall returns how much more must be free before the pool will move blocks to gather size bytes.
func (p *Pool) Shortfall(size uint64) uint64 {
	needed := max(size, (p.top-bottom)/minFreeDivisor)
	return needed - min(needed, p.top-bottom-p.used)
}

// FitsBetweenPins reports whether a block of n bytes would fit between the pinned blocks, if all others were freed. The
// block at the address growing, unless that is 0, is not in the way.
func (p *Pool) FitsBetweenPins(n, growing uint64) bool {
	// With few pins the answer follows from the totals: some stretch between them is at least as long as their mean.
	size := blockSize(n)
	if (p.top-bottom-p.pinned)/uint64(len(p.pins)+1) >= size {
		return true
	}
	return len(p.stretches(size, func(block uint64) bool { return block+headerSize != growing })) > 0
}

// Compact is like [Pool.Alloc], but moves blocks if no free one is large enough. It returns [ErrNoMemory] or
// [ErrObstructed] if that does not help.
func (p *Pool) Compact(n uint64) (uint64, error) {
	if addr, ok := p.Alloc(n); ok {
		return addr, nil
	}
	size := blockSize(n)
	if p.Shortfall(size) > 0 {
		return 0, ErrNoMemory
	}
	p.compactions++
	if addr, ok := p.allocAround(p.largest(), size); ok {
		return addr, nil
	}
	// That block lay between pinned ones. Try the other stretches, longest first.
	for tried := range maxStretches {
		stretches := p.stretches(size, func(uint64) bool { return true })
		if tried >= len(stretches) {
			break
		}
		if addr, ok := p.allocAround(p.firstFree(stretches[tried]), size); ok {
			return addr, nil
		}
	}
	return 0, ErrObstructed
}

// maxStretches bounds the stretches that one compaction tries.
const maxStretches = 16

// allocAround makes a block of size bytes by widening the free block anchor. It fails if anchor is 0.
func (p *Pool) allocAround(anchor, size uint64) (uint64, bool) {
	if anchor == 0 {
		return 0, false
	}
	g := gap{anchor, anchor}
	p.absorb(&g, up)
	if enough := p.widen(&g, size); !enough {
		p.release(g.start, g.end)
		return 0, false
	}
	p.carve(g.start, size, g.end, fixed)
	return p.addBlock(g.start, size), true
}

// stretches returns the ranges of at least size bytes between the pinned blocks that are in the way, longest first.
func (p *Pool) stretches(size uint64, inTheWay func(block uint64) bool) (found []gap) {
	start := uint64(bottom)
	for _, block := range append(slices.Sorted(maps.Keys(p.pins)), p.top) {
		if block != p.top && !inTheWay(block) {
			continue
		}
		if block-start >= size {
			found = append(found, gap{start, block})
		}
		start = block + p.size(block)
	}
	slices.SortStableFunc(found, func(a, b gap) int { return cmp.Compare(b.size(), a.size()) })
	return found
}

// firstFree returns the first free block in a stretch, or 0.
func (p *Pool) firstFree(stretch gap) uint64 {
	for block := stretch.start; block < stretch.end; block += p.size(block) {
		if p.state(block) == free {
			return block
		}
	}
	return 0
}

// Grow enlarges a block that is pinned once to n bytes, keeps its contents, and returns its new address. It needs only the
// difference to be free, because it can gather space on both sides of the block. After an error the block is unchanged.
func (p *Pool) Grow(addr, n uint64) (uint64, error) {
	block := addr - headerSize
	old, size := p.size(block), blockSize(n)
	if size <= old {
		return addr, nil
	}
	need := size - old
	// Both gaps start empty, against the block, which stays fixed. If enough is free just above it, nothing has to move.
	above, below := gap{block + old, block + old}, gap{block, block}
	if p.state(above.end) != free || p.size(above.end) < need {
		if to, ok := p.Alloc(n); ok {
			return p.relocate(addr, to), nil
		}
		if p.Shortfall(need) > 0 {
			return 0, ErrNoMemory
		}
		p.compactions++
	}
	enough := p.widen(&above, need)
	if !enough {
		enough = p.widen(&below, need-above.size())
	}
	if !enough {
		// The pins around the block are too close together, so it must go somewhere else.
		p.release(above.start, above.end)
		p.release(below.start, below.end)
		to, err := p.Compact(n)
		if err != nil {
			return 0, ErrObstructed
		}
		return p.relocate(addr, to), nil
	}
	// The block slides down into the space that was gathered below it.
	if below.start != block {
		p.copyContents(below.start, block, old)
	}
	p.carve(below.start, size, above.end, fixed)
	delete(p.pins, block)
	p.used, p.pinned, p.blocks = p.used-old, p.pinned-old, p.blocks-1
	return p.addBlock(below.start, size), nil
}

// relocate copies a block's contents to a new block, and frees the old one. Both are pinned, so it may pause in the
// middle.
func (p *Pool) relocate(from, to uint64) uint64 {
	at := to
	for piece := range slices.Chunk(p.bytes[from:][:capacity(p.Size(from))], pauseBytes) {
		at += uint64(copy(p.bytes[at:], piece))
		p.moved += uint64(len(piece))
		p.pause()
	}
	p.Free(from)
	p.Unpin(from)
	return to
}

// Shrink gives up the last n bytes of the pool, after moving any blocks out of them. n is a multiple of 16.
func (p *Pool) Shrink(n uint64) error {
	if p.Shortfall(n) > 0 {
		return ErrNoMemory
	}
	g := gap{p.top, p.top}
	if enough := p.widen(&g, n); !enough {
		p.release(g.start, g.end)
		return ErrObstructed
	}
	p.top -= n
	p.setWord(p.top, p.word(p.top)&belowMask|uint64(fixed)<<stateShift)
	p.release(g.start, p.top)
	return nil
}

// Extend takes back the lowest n of the bytes that [Pool.Shrink] has given up, as free memory. n is a multiple of 16. It
// moves no block, but it must not run during a pause either, because a compaction relies on the end of the pool staying
// where it is.
func (p *Pool) Extend(n uint64) {
	if n == 0 {
		return
	}
	oldTop := p.top
	p.top += n
	p.setWord(p.top, uint64(fixed)<<stateShift)
	p.release(oldTop, p.top)
}
