// Package alloc is the allocator of a node's memory. A [Pool] carves one range of bytes into blocks, and moves blocks
// together when no free one is large enough. It knows nothing of keys: its [Owner] keeps track of what moves.
//
// # Invariants
//
//   - Blocks tile the pool, and no two free blocks are neighbours.
//   - A pinned block is neither moved nor reused, because a client may be reading or writing it directly.
//   - Only the entries of pinned blocks are on the Go heap. All other bookkeeping for a block lies in the pool's bytes.
//
// # Locks
//
// The package has none. The owner serializes all calls. A call that moves blocks pauses now and then, and the owner may
// let other calls run during a pause, except those in compact.go.
//
// # Files
//
//	pool.go       allocating, pinning and freeing
//	block.go      the header of a block
//	freelist.go   finding a free block of a size
//	compact.go    the calls that move blocks, or the end of the pool
//	gap.go        how those calls gather free space
//	forecast.go   whether a block that does not fit now may fit soon
package alloc
