package alloc

// A gap is free space that a compaction is gathering. The compaction starts from one hole, which is a free block, and
// widens it in two ways until it is large enough:
//
//   - If a neighbour of the gap fits in a hole elsewhere, it is moved there. That copies no more bytes than it gains.
//   - Otherwise the nearest holes are brought to the gap, by sliding the blocks in between the other way.
//
// The compaction pauses often, and others allocate, pin and free meanwhile. A gap is marked as a fixed block, so that
// nobody takes it during a pause. An empty gap cannot be marked, so it must lie against a block that stays in place.
type gap struct{ start, end uint64 }

func (g gap) size() uint64 { return g.end - g.start }

// side is a direction from a gap: toward higher addresses, or toward lower ones.
type side int

const (
	up side = iota
	down
)

func (s side) opposite() side { return up + down - s }

// walk is the progress of a search for holes. The search pauses, and others may join or split free blocks meanwhile. So
// the arena keeps these offsets at the edges of blocks. All are 0 between searches.
type walk struct {
	// passed has the blocks that have been looked at.
	passed gap
	// holes has the farthest hole on each side, or 0. It may have been allocated since.
	holes [2]uint64
}

func (w *walk) end() { *w = walk{} }

// joined notes that [start, end) has become one free block. If a part of it had been passed, all of it is looked at again.
func (w *walk) joined(start, end uint64) {
	if w.passed.end == 0 {
		return
	}
	if start < w.passed.start && w.passed.start < end {
		w.passed.start = end
	}
	for _, at := range [...]*uint64{&w.passed.end, &w.holes[up], &w.holes[down]} {
		if start < *at && *at < end {
			*at = start
		}
	}
}

// shortened notes that only the part from rest on is left of a free block.
func (w *walk) shortened(block, rest uint64) {
	for s, hole := range w.holes {
		if hole == block {
			w.holes[s] = rest
		}
	}
}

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
		if size > max(want, pauseBytes) || p.fit(size) == 0 {
			continue
		}
		if shard := p.lockMovable(block); shard != nil {
			p.moveUnlocking(shard, p.take(size, shard.state), block, size)
			shard.mu.Unlock()
			p.absorb(g, s)
			p.pauseUnlocking()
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
	atFixed := p.inTheWay(p.neighbour(*g, up)) || p.inTheWay(p.neighbour(*g, down))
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
// between two blocks that are in the way. It returns the last hole on each side, or 0. It changes nothing.
func (p *Pool) findHoles(g gap, need uint64) (farthest [2]uint64, enough bool) {
	w := &p.walk
	defer w.end()
	w.passed = g
	var cost [2]uint64
	for found := uint64(0); found < need; p.pauseUnlocking() {
		above, below := p.neighbour(w.passed, up), p.neighbour(w.passed, down)
		openAbove, openBelow := !p.inTheWay(above), !p.inTheWay(below)
		if !openAbove && !openBelow {
			return w.holes, false
		}
		block, s := above, up
		if !openAbove || openBelow && cost[down]+p.moveCost(below) < cost[s]+p.moveCost(above) {
			block, s = below, down
		}
		cost[s] += p.moveCost(block)
		if p.state(block) == free {
			found += p.size(block)
			w.holes[s] = block
		}
		p.extend(&w.passed, block)
		p.work += walkWork
	}
	return w.holes, true
}

// moveCost returns the bytes that must be copied to slide a gap past a block.
func (p *Pool) moveCost(block uint64) uint64 {
	if p.state(block) == free {
		return 0
	}
	return p.size(block)
}

// carry brings the hole on side s of g, and those on the way, to g. It gives up at a block that has been pinned since the
// hole was found.
func (p *Pool) carry(g *gap, hole uint64, s side) {
	carried, back := gap{hole, hole}, s.opposite()
	if p.state(hole) == free {
		p.absorb(&carried, up)
	}
	for carried.start != g.end && carried.end != g.start {
		switch block := p.neighbour(carried, back); {
		case p.state(block) == free:
			p.absorb(&carried, back)
		case carried.size() > 0:
			if slid := p.slide(&carried, back); !slid {
				p.release(carried.start, carried.end)
				return
			}
			p.pauseUnlocking()
		// The hole has been allocated, so there is nothing to carry before the next one.
		case back == up:
			carried = gap{block + p.size(block), block + p.size(block)}
		default:
			carried = gap{block, block}
		}
	}
	if carried.size() > 0 {
		p.absorb(g, s)
	}
}

// slide swaps g with its neighbour on one side, and reports whether that was movable.
func (p *Pool) slide(g *gap, s side) bool {
	block := p.neighbour(*g, s)
	shard := p.lockMovable(block)
	if shard == nil {
		return false
	}
	defer shard.mu.Unlock()
	size, both := p.size(block), *g
	p.extend(&both, block)
	to := both.start
	if s == up {
		*g = gap{both.start + size, both.end}
	} else {
		to = both.end - size
		*g = gap{both.start, to}
	}
	if size > pauseBytes {
		// Others may look at the headers during the copy, which overwrites those between the two.
		p.mark(both.start, both.size(), fixed)
	}
	p.moveUnlocking(shard, to, block, size)
	p.mark(to, size, shard.state)
	p.mark(g.start, g.size(), fixed)
	return true
}
