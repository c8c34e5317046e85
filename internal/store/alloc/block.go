package alloc

import "encoding/binary"

// arena is a pool's bytes, seen as blocks, with the lists of the free ones. Its methods name a block by the offset of its
// header. The [Pool] adds the pins and the counts.
type arena struct {
	bytes []byte
	// heads has the first free block of each size class, and nonEmpty is a bitmap of the classes that have one.
	heads    [classCount]uint64
	nonEmpty [classCount/64 + 1]uint64
}

// Each block starts with a header of one word, 8 bytes before a multiple of 16, so that its contents are aligned:
//
//	bits  0..39  its size, in grains
//	bits 40..61  the size of the block below, or 0 if that block is large
//	bits 62..63  its state
//
// A large block repeats its size in its last word, so the pool can be walked
// both ways at a cost of 8 bytes for a small block.
const (
	grain      = 16
	headerSize = 8
	sizeBits   = 40
	belowBits  = 22
	sizeMask   = 1<<sizeBits - 1
	belowMask  = (1<<belowBits - 1) << sizeBits
	stateShift = sizeBits + belowBits
	largeBlock = grain << belowBits

	// MaxSize is the size of the largest space that a pool can carve.
	MaxSize = grain << sizeBits / 2
)

// state says whether a block is in use, and whether it may move.
type state uint8

const (
	free    state = iota
	movable       // in use, and compaction may move it
	fixed         // pinned, part of a compaction, or one of the pool's two ends
)

// blockSize returns the size of a block for n bytes of contents.
func blockSize(n uint64) uint64 {
	size := (n + headerSize + grain - 1) &^ (grain - 1)
	if size >= largeBlock {
		size += grain
	}
	return size
}

// capacity returns how many bytes of contents a block of a size has.
func capacity(size uint64) uint64 {
	if size >= largeBlock {
		return size - 2*headerSize
	}
	return size - headerSize
}

func (a *arena) word(at uint64) uint64 { return binary.LittleEndian.Uint64(a.bytes[at:]) }

func (a *arena) setWord(at, v uint64) { binary.LittleEndian.PutUint64(a.bytes[at:], v) }

func (a *arena) size(block uint64) uint64 { return a.word(block) & sizeMask * grain }

func (a *arena) state(block uint64) state { return state(a.word(block) >> stateShift) }

func (a *arena) setState(block uint64, s state) {
	a.setWord(block, a.word(block)&(sizeMask|belowMask)|uint64(s)<<stateShift)
}

// below returns the block that ends where block starts.
func (a *arena) below(block uint64) uint64 {
	if size := a.word(block) & belowMask >> sizeBits; size != 0 {
		return block - size*grain
	}
	return block - a.word(block-headerSize)
}

// mark writes the header of a block, and tells the block above how large it is. The caller must mark the block below too,
// earlier or later, unless that already ended here.
func (a *arena) mark(block, size uint64, s state) {
	a.setWord(block, a.word(block)&belowMask|size/grain|uint64(s)<<stateShift)
	next, hint := block+size, size/grain
	if size >= largeBlock {
		a.setWord(next-headerSize, size)
		hint = 0
	}
	a.setWord(next, a.word(next)&^belowMask|hint<<sizeBits)
}
