package alloc

import "encoding/binary"

// arena is a pool's bytes, seen as blocks, with the lists of the free ones. Its methods name a block by the offset of its
// header. The [Pool] adds the shards and the counts.
type arena struct {
	bytes []byte
	// prefix is how many bytes of a block's contents lie before its address.
	prefix uint64
	// heads has the first free block of each size class, and nonEmpty is a bitmap of the classes that have one.
	heads    [classCount]uint64
	nonEmpty [classCount/64 + 1]uint64
	// walk is how far a compaction has come in its search for free blocks.
	walk walk
}

// Each block starts with a header of three bytes:
//
//	0  the size of the block below in grains, or 0 if that block is large
//	1  its own size in grains, or 0 if it is large
//	2  its state (2 bits), and the number of its shard (6 bits)
//
// A large block has its size in a word after that, and again in its last word. So the pool can be walked both ways.
//
// The last byte but one of a header says which form it has, and so leads from an address to its block. In a small block
// that byte is the size in grains, which is never 0. In a large one it is bits 48 to 55 of the size, which are always 0
// because no block is larger than MaxSize.
const (
	grain                    = 8
	belowAt, sizeAt, stateAt = 0, 1, 2
	smallHeader, largeHeader = 3, 3 + wordSize
	wordSize                 = 8
	largeBlock               = 256 * grain
	stateBits                = 2
	sizeBits                 = 40

	// MaxSize is the size of the largest space that a pool can carve.
	MaxSize = grain << sizeBits
	// MaxShards is the most shards that a pool can have.
	MaxShards = 1 << (8 - stateBits)
)

// state says whether a block is in use. That of a used block also has the number of its shard, above the stateBits.
type state uint8

const (
	free  state = iota
	used        // it belongs to a shard, and compaction may move it unless it is pinned
	fixed       // part of a compaction, or one of the pool's two ends
)

// blockSize returns the size of a block with n bytes from its address on.
func (a *arena) blockSize(n uint64) uint64 {
	size := (smallHeader + a.prefix + n + grain - 1) &^ (grain - 1)
	if size >= largeBlock {
		size += 2 * wordSize
	}
	return size
}

// addrOf returns the address of a block of a size.
func (a *arena) addrOf(block, size uint64) uint64 {
	if size >= largeBlock {
		return block + largeHeader + a.prefix
	}
	return block + smallHeader + a.prefix
}

// blockAt returns the block that has an address, and its size.
func (a *arena) blockAt(addr uint64) (block, size uint64) {
	block = addr - a.prefix - smallHeader
	if grains := a.bytes[block+sizeAt]; grains != 0 {
		return block, uint64(grains) * grain
	}
	block -= wordSize
	return block, a.word(block + smallHeader)
}

func (a *arena) word(at uint64) uint64 { return binary.LittleEndian.Uint64(a.bytes[at:]) }

func (a *arena) setWord(at, v uint64) { binary.LittleEndian.PutUint64(a.bytes[at:], v) }

func (a *arena) size(block uint64) uint64 {
	if grains := a.bytes[block+sizeAt]; grains != 0 {
		return uint64(grains) * grain
	}
	return a.word(block + smallHeader)
}

func (a *arena) state(block uint64) state { return state(a.bytes[block+stateAt] & (1<<stateBits - 1)) }

// shardNumber returns that of a used block.
func (a *arena) shardNumber(block uint64) int { return int(a.bytes[block+stateAt] >> stateBits) }

// below returns the block that ends where block starts.
func (a *arena) below(block uint64) uint64 {
	if grains := a.bytes[block+belowAt]; grains != 0 {
		return block - uint64(grains)*grain
	}
	return block - a.word(block-wordSize)
}

// mark writes the header of a block, and tells the block above how large it is. The caller must mark the block below too,
// earlier or later, unless that already ended here.
func (a *arena) mark(block, size uint64, s state) {
	grains := byte(size / grain)
	if size >= largeBlock {
		grains = 0
		a.setWord(block+smallHeader, size)
		a.setWord(block+size-wordSize, size)
	}
	a.bytes[block+sizeAt], a.bytes[block+stateAt] = grains, byte(s)
	a.bytes[block+size+belowAt] = grains
}

// markEnd writes the header that ends the pool. Nothing lies above it.
func (a *arena) markEnd(top uint64) { a.bytes[top+sizeAt], a.bytes[top+stateAt] = 1, byte(fixed) }
