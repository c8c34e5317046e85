package alloc

import "math/bits"

// Free blocks are linked, through their own first bytes, into one list for
// each size class: 32 classes to a power of two. A block of one grain has no
// room for links and waits for a neighbour to absorb it.
const (
	classBits  = 5
	classCount = (sizeBits + 1) << classBits
	nextLink   = tagSize
	prevLink   = tagSize + 8
	minListed  = 2 * grain
)

type freeLists struct {
	heads    [classCount]uint64
	nonEmpty [classCount/64 + 1]uint64
}

func classOf(size uint64) int {
	grains := size / grain
	shift := max(bits.Len64(grains)-classBits-1, 0)
	return shift<<classBits + int(grains>>shift)
}

func (p *Pool) list(block uint64) {
	size := p.size(block)
	if size < minListed {
		return
	}
	class := classOf(size)
	head := p.lists.heads[class]
	p.setWord(block+nextLink, head)
	p.setWord(block+prevLink, 0)
	if head != 0 {
		p.setWord(head+prevLink, block)
	}
	p.lists.heads[class] = block
	p.lists.nonEmpty[class/64] |= 1 << (class % 64)
}

func (p *Pool) unlist(block uint64) {
	size := p.size(block)
	if size < minListed {
		return
	}
	next, prev := p.word(block+nextLink), p.word(block+prevLink)
	if next != 0 {
		p.setWord(next+prevLink, prev)
	}
	if prev != 0 {
		p.setWord(prev+nextLink, next)
		return
	}
	class := classOf(size)
	if p.lists.heads[class] = next; next == 0 {
		p.lists.nonEmpty[class/64] &^= 1 << (class % 64)
	}
}

// fit returns a free block of at least size bytes, and close to it, or 0.
func (p *Pool) fit(size uint64) uint64 {
	class := classOf(size)
	if head := p.lists.heads[class]; head != 0 && p.size(head) >= size {
		return head
	}
	class++
	mask := ^uint64(0) << (class % 64)
	for i := class / 64; i < len(p.lists.nonEmpty); i, mask = i+1, ^uint64(0) {
		if set := p.lists.nonEmpty[i] & mask; set != 0 {
			return p.lists.heads[i*64+bits.TrailingZeros64(set)]
		}
	}
	return 0
}

// largest returns a free block of the largest class, or 0.
func (p *Pool) largest() uint64 {
	for i := len(p.lists.nonEmpty) - 1; i >= 0; i-- {
		if set := p.lists.nonEmpty[i]; set != 0 {
			return p.lists.heads[i*64+bits.Len64(set)-1]
		}
	}
	return 0
}

// release makes [start, end) free, joined with free neighbours. The block
// below must be marked already.
func (p *Pool) release(start, end uint64) {
	if start == end {
		return
	}
	if p.state(end) == free {
		p.unlist(end)
		end += p.size(end)
	}
	if below := p.below(start); p.state(below) == free {
		p.unlist(below)
		start = below
	}
	p.mark(start, end-start, free)
	p.list(start)
}

// carve makes a block of size bytes at start and frees the rest, up to end.
func (p *Pool) carve(start, size, end uint64, s state) {
	p.mark(start, size, s)
	p.release(start+size, end)
}
