package alloc

import "encoding/binary"

// Blocks tile a pool. Each starts 8 bytes before a multiple of 16, so that its
// contents are aligned, with one word:
//
//	bits  0..39  its size, in grains
//	bits 40..61  the size of the block below, or 0 if that block is large
//	bits 62..63  its state
//
// A large block repeats its size in its last word, so the pool can be walked
// both ways at a cost of 8 bytes for a small block.
const (
	grain      = 16
	tagSize    = 8
	sizeBits   = 40
	belowBits  = 22
	sizeMask   = 1<<sizeBits - 1
	belowMask  = (1<<belowBits - 1) << sizeBits
	stateShift = sizeBits + belowBits
	largeBlock = grain << belowBits

	// MaxSize is the size of the largest space that a pool can carve.
	MaxSize = grain << sizeBits / 2
)

type state uint8

const (
	free    state = iota
	movable       // in use, and compaction may move it
	fixed         // held, part of a compaction, or one of the pool's two ends
)

// blockSize returns the size of a block that holds n bytes.
func blockSize(n uint64) uint64 {
	size := (n + tagSize + grain - 1) &^ (grain - 1)
	if size >= largeBlock {
		size += grain
	}
	return size
}

// capacity returns how many bytes a block holds.
func capacity(size uint64) uint64 {
	if size >= largeBlock {
		return size - 2*tagSize
	}
	return size - tagSize
}

func (p *Pool) word(at uint64) uint64 { return binary.LittleEndian.Uint64(p.bytes[at:]) }

func (p *Pool) setWord(at, v uint64) { binary.LittleEndian.PutUint64(p.bytes[at:], v) }

func (p *Pool) size(block uint64) uint64 { return p.word(block) & sizeMask * grain }

func (p *Pool) state(block uint64) state { return state(p.word(block) >> stateShift) }

func (p *Pool) setState(block uint64, s state) {
	p.setWord(block, p.word(block)&(sizeMask|belowMask)|uint64(s)<<stateShift)
}

// below returns the block that ends where block starts.
func (p *Pool) below(block uint64) uint64 {
	if size := p.word(block) & belowMask >> sizeBits; size != 0 {
		return block - size*grain
	}
	return block - p.word(block-tagSize)
}

// mark makes a block. The block below it must be marked too, earlier or later,
// unless it already ended here.
func (p *Pool) mark(block, size uint64, s state) {
	p.setWord(block, p.word(block)&belowMask|size/grain|uint64(s)<<stateShift)
	next, hint := block+size, size/grain
	if size >= largeBlock {
		p.setWord(next-tagSize, size)
		hint = 0
	}
	p.setWord(next, p.word(next)&^belowMask|hint<<sizeBits)
}
