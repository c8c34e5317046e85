package alloc

// A gap is free space that a compaction is gathering. The compaction starts from one hole, which is a free block, and
// widens it in two ways until it is large enough:
//
//   - If a neighbour of the gap fits in a hole elsewhere, it is moved there. That copies no more bytes than it gains.
//   - Otherwise the nearest holes are brought to the gap, by sliding the blocks in between the other way.
//
// The compaction pauses often, and others allocate, pin and free meanwhile. A gap is marked as a fixed block, so that
// nobody takes it during a pause. An empty gap cannot be marked, so it must lie against a block that stays fixed.
type gap struct{ start, end uint64 }

func (g gap) size() uint64 { return g.end - g.start }

// side is a direction from a gap: toward higher addresses, or toward lower ones.
type side int

const (
	up side = iota
	down
)

func (s side) opposite() side { return up + down - s }

// pauseBytes is about how much is moved between two pauses.
const pauseBytes = 256 << 10

// neighbour returns the block on one side of g.
func (p *Pool) neighbour(g gap, s side) uint64 {
	if s == up {
		return g.end
	}
	return p.below(g.start)
}

// extend changes g's bounds to include a block beside it. It writes nothing to the pool.
func (p *Pool) extend(g *gap, block uint64) {
	g.start, g.end = min(g.start, block), max(g.end, block+p.size(block))
}

// absorb adds the neighbour, which is free or no longer used, to g.
func (p *Pool) absorb(g *gap, s side) {
	block := p.neighbour(*g, s)
	if p.state(block) == free {
		p.unlist(block)
	}
	p.extend(g, block)
	p.mark(g.start, g.size(), fixed)
}

// widen makes g at least size bytes long, and reports whether it could. Otherwise g is as long as it could get.
func (p *Pool) widen(g *gap, size uint64) bool {
	for g.size() < size {
		if cleared := p.clearNeighbour(g, size); cleared {
			continue
		}
		if grew := p.gather(g, size); !grew {
			return false
		}
	}
	return true
}

// clearNeighbour absorbs one neighbour that is free or fits in a hole elsewhere, and reports whether there was one.
func (p *Pool) clearNeighbour(g *gap, want uint64) bool {
	for _, s := range []side{up, down} {
		if p.state(p.neighbour(*g, s)) == free {
			p.absorb(g, s)
			return true
		}
	}
	for _, s := range []side{up, down} {
		block := p.neighbour(*g, s)
		size := p.size(block)
		if p.state(block) != movable || size > max(want, pauseBytes) {
			continue
		}
		if to := p.take(size, movable); to != 0 {
			p.move(to, block, size)
			p.absorb(g, s)
			p.pause()
			return true
		}
	}
	return false
}

// gather finds the nearest holes that would make g size bytes long and slides
// the blocks between out of the way. It reports whether g grew.
func (p *Pool) gather(g *gap, size uint64) bool {
	before := g.size()
	// Sliding is in vain if the holes are too few, unless g lies against one
	// side of a block that grows: then the other side may have the rest.
	atFixed := p.state(p.neighbour(*g, up)) == fixed || p.state(p.neighbour(*g, down)) == fixed
	for _, s := range []side{up, down} {
		if g.size() >= size {
			break
		}
		farthest, enough := p.findHoles(*g, size-g.size())
		if hole := farthest[s]; hole != 0 && (enough || atFixed) {
			p.carry(g, hole, s)
		}
	}
	return g.size() > before
}

// findHoles walks outwards from g, always on the side that costs less to move, until it has passed need free bytes or is
// between two fixed blocks. It returns the last hole on each side, or 0. It changes nothing.
func (p *Pool) findHoles(g gap, need uint64) (farthest [2]uint64, enough bool) {
	var cost [2]uint64
	for found := uint64(0); found < need; {
		above, below := p.neighbour(g, up), p.neighbour(g, down)
		openAbove, openBelow := p.state(above) != fixed, p.state(below) != fixed
		if !openAbove && !openBelow {
			return farthest, false
		}
		block, s := above, up
		if !openAbove || openBelow && cost[down]+p.moveCost(below) < cost[s]+p.moveCost(above) {
			block, s = below, down
		}
		cost[s] += p.moveCost(block)
		if p.state(block) == free {
			found += p.size(block)
			farthest[s] = block
		}
		p.extend(&g, block)
	}
	return farthest, true
}

// moveCost returns the bytes that must be copied to slide a gap past a block.
func (p *Pool) moveCost(block uint64) uint64 {
	if p.state(block) == free {
		return 0
	}
	return p.size(block)
}

// carry brings the hole on side s of g, and those on the way, to g. It gives
// up at a block that became pinned during a pause.
func (p *Pool) carry(g *gap, hole uint64, s side) {
	carried := gap{hole, hole}
	p.absorb(&carried, up)
	for carried.start != g.end && carried.end != g.start {
		switch p.state(p.neighbour(carried, s.opposite())) {
		case free:
			p.absorb(&carried, s.opposite())
		case movable:
			p.slide(&carried, s.opposite())
			p.pause()
		case fixed:
			p.release(carried.start, carried.end)
			return
		}
	}
	p.absorb(g, s)
}

// slide swaps g with its neighbour on one side.
func (p *Pool) slide(g *gap, s side) {
	block := p.neighbour(*g, s)
	size := p.size(block)
	to := g.start
	if s == up {
		g.start, g.end = g.start+size, g.end+size
	} else {
		to = g.end - size
		g.start, g.end = block, to
	}
	p.move(to, block, size)
	p.mark(to, size, movable)
	p.mark(g.start, g.size(), fixed)
}

// move copies a block's contents, and tells the owner before and after. The caller sees to both headers.
func (p *Pool) move(to, from, size uint64) {
	p.owner.Moving(from + headerSize)
	p.copyContents(to, from, size)
	p.owner.Moved(from+headerSize, to+headerSize)
}

func (p *Pool) copyContents(to, from, size uint64) {
	copy(p.bytes[to+headerSize:], p.bytes[from+headerSize:][:capacity(size)])
	p.moved += size
}

// pause lets the owner release its lock, if enough has been moved since it last did.
func (p *Pool) pause() {
	if p.moved-p.paused >= pauseBytes {
		p.paused = p.moved
		p.owner.Pause()
	}
}
