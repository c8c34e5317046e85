// Package memtable keeps the resident keys of one node: records in a pool, a hash index that clients read one-sided, and
// trees that order the keys. It knows no network and no disk. Package layout describes the bytes that clients read.
//
// The lowest bits of a key's hash select its shard. They also select its segment of the index, so each segment belongs to
// one shard. A shard has its own lock, tree and spare blocks, and a get or a put of a small value uses no others.
//
// # Invariants
//
//   - All state of a key lies in the node's space, and none on the Go heap. extras.go has the one, bounded, exception.
//   - A record's key and value never change. A new value is written out of place.
//   - Clients take no lock, so a record is replaced in the order that they rely on: unseal the old record, change the
//     slot, seal the new record, and only then free the old one.
//   - A record that is pinned or reserved is neither moved nor freed.
//   - A key that is not in the index is absent, unless its home bucket is marked as Unindexed or Cold.
//
// # Locks
//
// In the order in which they are taken:
//
//  1. resizer.mu is the right to change the size of the index. No write waits for it. expiry.mu and usage.agingMu each
//     guard the position of a walk. None of the three is held with another.
//  2. The pool's locks, which package alloc describes.
//  3. A shard's lock guards its segments, its tree, its records and its counts. Nobody holds two, and each step of a
//     listing, a compaction or a resize holds one only briefly. To release it may take the pool's lock.
//
// The methods of a shard need its lock, and those of the Table take what they need, unless they say otherwise.
//
// # Files
//
//	table.go            the Table
//	shard.go            a shard, and the search for a key
//	read.go, write.go   pins; reservations, commits and deletes
//	extras.go           room for the fields that are known only at commit
//	index.go, resize.go the hash index, and when it grows and shrinks
//	tree.go, list.go    the order of one shard's keys, and of all
//	compact.go          moving records when no free block is large enough
//	cold.go             the marks that stand for keys on the disk
//	worth.go            which records to spill or evict
//	expiry.go           the search for expired records
//	prefetch.go         loading a batch's memory ahead of its use
package memtable
