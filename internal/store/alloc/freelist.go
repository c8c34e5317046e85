package alloc

import "math/bits"

// Free blocks are linked, through their own first bytes, into one list for each size class. Each power of two has 32
// classes, as in the TLSF allocator. A block that is too small for the links stays unlisted until a neighbour absorbs it.
const (
	classBits  = 5
	classCount = (sizeBits + 1) << classBits
	nextLink   = 2 * wordSize
	prevLink   = 3 * wordSize
	minListed  = 4 * wordSize
)

// classOf returns the size class of a block. Larger blocks never have a lower class.
func classOf(size uint64) int {
	grains := size / grain
	shift := max(bits.Len64(grains)-classBits-1, 0)
	return shift<<classBits + int(grains>>shift)
}

// list adds a free block to the list of its class.
func (a *arena) list(block uint64) {
	size := a.size(block)
	if size < minListed {
		return
	}
	class := classOf(size)
	head := a.heads[class]
	a.setWord(block+nextLink, head)
	a.setWord(block+prevLink, 0)
	if head != 0 {
		a.setWord(head+prevLink, block)
	}
	a.heads[class] = block
	a.nonEmpty[class/64] |= 1 << (class % 64)
}

// unlist takes a free block out of its list. The block's header must still have the size that it was listed with.
func (a *arena) unlist(block uint64) {
	size := a.size(block)
	if size < minListed {
		return
	}
	next, prev := a.word(block+nextLink), a.word(block+prevLink)
	if next != 0 {
		a.setWord(next+prevLink, prev)
	}
	if prev != 0 {
		a.setWord(prev+nextLink, next)
		return
	}
	class := classOf(size)
	a.heads[class] = next
	if next == 0 {
		a.nonEmpty[class/64] &^= 1 << (class % 64)
	}
}

// fit returns a free block of at least size bytes, and close to it, or 0. It takes constant time, because it tries only
// the first block of the size's own class, and then the next class that has any.
func (a *arena) fit(size uint64) uint64 {
	class := classOf(size)
	if head := a.heads[class]; head != 0 && a.size(head) >= size {
		return head
	}
	class++
	mask := ^uint64(0) << (class % 64)
	for i := class / 64; i < len(a.nonEmpty); i, mask = i+1, ^uint64(0) {
		if set := a.nonEmpty[i] & mask; set != 0 {
			return a.heads[i*64+bits.TrailingZeros64(set)]
		}
	}
	return 0
}

// largest returns a free block of the largest class, or 0.
func (a *arena) largest() uint64 {
	for i := len(a.nonEmpty) - 1; i >= 0; i-- {
		if set := a.nonEmpty[i]; set != 0 {
			return a.heads[i*64+bits.Len64(set)-1]
		}
	}
	return 0
}

// release makes [start, end) free, joined with free neighbours. The block
// below must be marked already.
func (a *arena) release(start, end uint64) {
	if start == end {
		return
	}
	if a.state(end) == free {
		a.unlist(end)
		end += a.size(end)
	}
	if below := a.below(start); a.state(below) == free {
		a.unlist(below)
		start = below
	}
	a.mark(start, end-start, free)
	a.list(start)
	a.walk.joined(start, end)
}

// carve makes a block of size bytes at start and frees the rest, up to end.
func (a *arena) carve(start, size, end uint64, s state) {
	a.mark(start, size, s)
	a.release(start+size, end)
}

// take makes a block of size bytes out of a free one, and returns 0 if none is large enough.
func (a *arena) take(size uint64, s state) uint64 {
	block := a.fit(size)
	if block != 0 {
		end := block + a.size(block)
		a.unlist(block)
		a.carve(block, size, end, s)
		if block+size < end {
			a.walk.shortened(block, block+size)
		}
	}
	return block
}
