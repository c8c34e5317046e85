// Package alloc is the allocator of a node's memory. A [Pool] carves one range of bytes into blocks, and moves blocks
// together when no free one is large enough. It knows nothing of keys: its [Owner] keeps track of what moves.
//
// Every block that is in use belongs to a [Shard], which has the block's pins. A shard also keeps a few freed blocks as
// spares, and gives them out again. So most small blocks are allocated, pinned and freed without the pool's lock.
//
// # Invariants
//
//   - Blocks tile the pool, and no two free blocks are neighbours.
//   - A pinned block is neither moved nor reused, because a client may be reading or writing it directly.
//   - The pool takes back all spare blocks before it says that a block does not fit.
//   - Only the entries of pinned and spare blocks are on the Go heap. All other bookkeeping lies in the pool's bytes.
//
// # Locks
//
// In the order in which they are taken:
//
//  1. Pool.compactor is the right to move blocks or the end of the pool. It is held for a whole compaction.
//  2. Pool.mu guards the free blocks, and the headers of all blocks. A compaction releases it after each short step.
//  3. A Shard's lock guards its pins and spares, and the contents of its blocks that are not pinned. Nobody holds two.
//
// Code that holds Pool.mu must release a shard with s.mu.Unlock. [Shard.Unlock] may take Pool.mu, and would deadlock.
//
// The size of a block that is in use changes only under both Pool.mu and its shard's lock. So it may be read under either,
// and also by the only holder of a pin. The exported methods of a Pool take the locks that they need, and those of a Shard
// need its lock. The others need Pool.mu, or the shard's lock, unless they say otherwise. A compaction's steps may release
// Pool.mu for a while.
//
// # Files
//
//	pool.go       the Pool, and allocating from it
//	shard.go      pinning and freeing
//	pins.go       the table of a shard's pins
//	spares.go     the freed blocks that a shard keeps
//	block.go      the header of a block
//	freelist.go   finding a free block of a size
//	compact.go    the calls that move blocks, or the end of the pool
//	gap.go        how those calls gather free space
//	budget.go     how much a call that may not wait moves
//	move.go       how one block moves
//	forecast.go   whether a block that does not fit now may fit soon
package alloc
