package alloc

// A gap is free space that a compaction has gathered. It is marked as a fixed
// block, so nobody takes it during a pause. An empty gap lies against a block
// that stays fixed.
type gap struct{ start, end uint64 }

func (g gap) size() uint64 { return g.end - g.start }

type side bool

const (
	up   side = true
	down side = false
)

// pauseBytes is how much is moved, about, between pauses.
const pauseBytes = 256 << 10

func (p *Pool) neighbour(g gap, s side) uint64 {
	if s == up {
		return g.end
	}
	return p.below(g.start)
}

// extend adds the block beside g to it.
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

// widen makes g at least size bytes long, or as long as it can.
func (p *Pool) widen(g *gap, size uint64) bool {
	for g.size() < size {
		if !p.clearNeighbour(g, size) && !p.gather(g, size) {
			return false
		}
	}
	return true
}

// clearNeighbour absorbs a neighbour that is free or fits in a hole elsewhere.
// That moves no more bytes than it gains.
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
		farthest, enough := p.survey(*g, size-g.size())
		if hole := farthest[s.index()]; hole != 0 && (enough || atFixed) {
			p.carry(g, hole, s)
		}
	}
	return g.size() > before
}

func (s side) index() int {
	if s == up {
		return 0
	}
	return 1
}

// survey walks outwards from g, always on the side that costs less to move,
// until it has passed need free bytes. It returns the last hole on each side.
func (p *Pool) survey(g gap, need uint64) (farthest [2]uint64, enough bool) {
	var cost [2]uint64
	for found := uint64(0); found < need; {
		above, below := p.neighbour(g, up), p.neighbour(g, down)
		openAbove, openBelow := p.state(above) != fixed, p.state(below) != fixed
		if !openAbove && !openBelow {
			return farthest, false
		}
		block, i := above, up.index()
		if !openAbove || openBelow && cost[down.index()]+p.moveCost(below) < cost[i]+p.moveCost(above) {
			block, i = below, down.index()
		}
		cost[i] += p.moveCost(block)
		if p.state(block) == free {
			found += p.size(block)
			farthest[i] = block
		}
		p.extend(&g, block)
	}
	return farthest, true
}

func (p *Pool) moveCost(block uint64) uint64 {
	if p.state(block) == free {
		return 0
	}
	return p.size(block)
}

// carry brings the hole on side s of g, and those on the way, to g. It gives
// up at a block that became held during a pause.
func (p *Pool) carry(g *gap, hole uint64, s side) {
	carried := gap{hole, hole}
	p.absorb(&carried, up)
	for carried.start != g.end && carried.end != g.start {
		switch p.state(p.neighbour(carried, !s)) {
		case free:
			p.absorb(&carried, !s)
		case movable:
			p.slide(&carried, !s)
			p.pause()
		case fixed:
			p.release(carried.start, carried.end)
			return
		}
	}
	p.absorb(g, s)
}

// slide swaps g with its neighbour.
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

func (p *Pool) move(to, from, size uint64) {
	p.owner.Moving(from + tagSize)
	p.copyContents(to, from, size)
	p.owner.Moved(from+tagSize, to+tagSize)
}

func (p *Pool) copyContents(to, from, size uint64) {
	copy(p.bytes[to+tagSize:], p.bytes[from+tagSize:][:capacity(size)])
	p.moved += size
}

func (p *Pool) pause() {
	if p.moved-p.paused >= pauseBytes {
		p.paused = p.moved
		p.owner.Pause()
	}
}
