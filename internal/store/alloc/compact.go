package alloc

import (
	"cmp"
	"maps"
	"slices"
)

// The methods exported here move blocks. Only one may run at a time, pauses included.

// minFreeShare: with less than this part of the pool free, gathering it would
// move hundreds of bytes for each one gained, so the pool counts as full.
const minFreeShare = 256

// Shortfall returns how much more must be free before blocks are moved to make room for size bytes.
func (p *Pool) Shortfall(size uint64) uint64 {
	needed := max(size, (p.top-bottom)/minFreeShare)
	return needed - min(needed, p.available())
}

func (p *Pool) worthCompacting(size uint64) bool { return p.Shortfall(size) == 0 }

// Spans reports whether a block of n bytes would fit between the held ones, if all others were freed. The
// block at growing, unless that is 0, is in nobody's way.
func (p *Pool) Spans(n, growing uint64) bool {
	if h, held := p.holds[growing-tagSize]; held {
		delete(p.holds, growing-tagSize)
		defer func() { p.holds[growing-tagSize] = h }()
	}
	size := blockSize(n)
	return (p.top-bottom-p.held)/uint64(len(p.holds)+1) >= size || len(p.stretches(size)) > 0
}

// Compact is [Pool.Alloc] that moves blocks to make room.
func (p *Pool) Compact(n uint64) (uint64, error) {
	if addr, ok := p.Alloc(n); ok {
		return addr, nil
	}
	size := blockSize(n)
	if !p.worthCompacting(size) {
		return 0, ErrNoMemory
	}
	p.compactions++
	if addr, ok := p.allocAround(p.largest(), size); ok {
		return addr, nil
	}
	// That block lay between held ones. Try the other stretches, longest first.
	for tried := range maxStretches {
		stretches := p.stretches(size)
		if tried >= len(stretches) {
			break
		}
		if addr, ok := p.allocAround(p.firstFree(stretches[tried]), size); ok {
			return addr, nil
		}
	}
	return 0, ErrObstructed
}

const maxStretches = 16

func (p *Pool) allocAround(anchor, size uint64) (uint64, bool) {
	if anchor == 0 {
		return 0, false
	}
	g := gap{anchor, anchor}
	p.absorb(&g, up)
	if !p.widen(&g, size) {
		p.release(g.start, g.end)
		return 0, false
	}
	p.carve(g.start, size, g.end, fixed)
	return p.admit(g.start, size), true
}

// stretches returns the runs of at least size bytes with no held block, longest first.
func (p *Pool) stretches(size uint64) []gap {
	var found []gap
	start := uint64(bottom)
	for _, block := range append(slices.Sorted(maps.Keys(p.holds)), p.top) {
		if block-start >= size {
			found = append(found, gap{start, block})
		}
		start = block + p.size(block)
	}
	slices.SortStableFunc(found, func(a, b gap) int { return cmp.Compare(b.size(), a.size()) })
	return found
}

func (p *Pool) firstFree(stretch gap) uint64 {
	for block := stretch.start; block < stretch.end; block += p.size(block) {
		if p.state(block) == free {
			return block
		}
	}
	return 0
}

// Grow enlarges a block that is held once to n bytes, keeping its contents,
// and returns where it now is. It needs only the difference to be free.
func (p *Pool) Grow(addr, n uint64) (uint64, error) {
	block := addr - tagSize
	old, size := p.size(block), blockSize(n)
	if size <= old {
		return addr, nil
	}
	need := size - old
	above, below := gap{block + old, block + old}, gap{block, block}
	if p.state(above.end) != free || p.size(above.end) < need {
		if to, ok := p.Alloc(n); ok {
			return p.relocate(addr, to), nil
		}
		if !p.worthCompacting(need) {
			return 0, ErrNoMemory
		}
		p.compactions++
	}
	if !p.widen(&above, need) && !p.widen(&below, need-above.size()) {
		p.release(above.start, above.end)
		p.release(below.start, below.end)
		to, err := p.Compact(n)
		if err != nil {
			return 0, ErrObstructed
		}
		return p.relocate(addr, to), nil
	}
	if below.start != block {
		p.copyContents(below.start, block, old)
	}
	p.carve(below.start, size, above.end, fixed)
	delete(p.holds, block)
	p.used, p.held, p.blocks = p.used-old, p.held-old, p.blocks-1
	return p.admit(below.start, size), nil
}

// relocate may pause in the middle, since both blocks are held.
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

// Shrink gives up the last n bytes of the pool, until [Pool.Reclaim]. n is a multiple of 16.
func (p *Pool) Shrink(n uint64) error {
	if !p.worthCompacting(n) {
		return ErrNoMemory
	}
	g := gap{p.top, p.top}
	if !p.widen(&g, n) {
		p.release(g.start, g.end)
		return ErrObstructed
	}
	p.top -= n
	p.setWord(p.top, p.word(p.top)&belowMask|uint64(fixed)<<stateShift)
	p.release(g.start, p.top)
	return nil
}

// Extend takes back the lowest n of the bytes that were ceded, as free memory. n is a
// multiple of 16. It moves no block, but it must not run during another method's pause
// either, because a compaction relies on the end of the pool staying where it is.
func (p *Pool) Extend(n uint64) {
	if n == 0 {
		return
	}
	oldTop := p.top
	p.top += n
	p.setWord(p.top, uint64(fixed)<<stateShift)
	p.release(oldTop, p.top)
}
