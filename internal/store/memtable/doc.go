// Package memtable keeps the resident keys of one node: records in a pool, a hash index that clients read one-sided, and
// a tree that orders the keys. It knows no network and no disk. Package layout describes the bytes that clients read.
//
// # Invariants
//
//   - All state of a key lies in the node's space, and none on the Go heap.
//   - A record's key and value never change. A new value is written out of place.
//   - Clients take no lock, so a record is replaced in the order that they rely on: unseal the old record, change the
//     slot, seal the new record, and only then free the old one.
//   - A record that is pinned or reserved is neither moved nor freed.
//   - A key that is not in the index is absent, unless its home bucket is marked as Unindexed or Cold.
//
// # Locks
//
// Table.mu guards the pool, the index, the tree and all counts. Table.compactor is taken before it, and lets only one
// call at a time move records. A function whose name ends in Unlocking needs mu, releases it for a while, and holds it
// again when it returns. Other unexported methods need mu, unless they say otherwise.
//
// # Files
//
//	table.go            the Table, and the search for a key
//	read.go, write.go   pins and listings; reservations, commits and deletes
//	index.go, resize.go the hash index, and when it grows and shrinks
//	tree.go             the order of the keys
//	compact.go          moving records when no free block is large enough
//	cold.go             the marks that stand for keys on the disk
//	worth.go            which records to spill or evict
//	expiry.go           the search for expired records
//	prefetch.go         loading a batch's memory ahead of its use
package memtable
