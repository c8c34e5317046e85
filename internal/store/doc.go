// Package store keeps all the keys of one node: those in memory, and those in its data folder, if it has one. It knows
// no network and no other node. The layers above use only this package, and not the ones below it:
//
//   - memtable has the resident keys, in the memory that clients read one-sided. alloc is its allocator.
//   - disk is the data folder. A key that is only there is cold.
//   - quota counts the keys by partition and by prefix, and enforces the quotas.
//
// # Invariants
//
//   - The caller serializes the changes of one key, from [Store.Stat] until the change is applied or cancelled.
//   - A resident value is never older than the disk's. A record leaves memory only once the disk has it.
//   - Changes reach the disk through one queue, in order, so a crash leaves a prefix of them.
//   - No change is acknowledged before [Store.PrepareAck], so the next incarnation knows what that prefix lacks.
//   - A call with the zero [Wait] never touches the disk, so no read of memory waits behind it.
//
// # Locks
//
// In the order in which they are taken:
//
//  1. intentLog.mu guards the intents and the dirty note. It is held while they are written.
//  2. shared.mu guards the write queue, the disk budget, and the cold reads and listings under way. A change of a store
//     with a disk is queued and made readable under it, in one short step, because the queue is one sequence. It is never
//     held while the disk is used. Without a disk, a write takes it only to walk the keys for victims to evict.
//  3. The lock of the key's stripe in package quota.
//  4. The memtable's locks.
//
// The lock of a stripe of the waiters is held with no other of the store's.
//
// A function whose name ends in Unlocking needs shared.mu, releases it for a while, and holds it again when it returns.
//
// # Files
//
//	store.go, open.go   the Store and its parts; opening and closing it
//	read.go, list.go    reads of one key, and listings
//	write.go            the steps of a write
//	waiters.go          callbacks for a key's next change
//	reserve.go          finding memory for a value, and when a write is refused as full or busy
//	spill.go, warm.go   moving values from memory to the disk, and back
//	victims.go          choosing the keys that a cache evicts
//	queue.go, commit.go the write queue, and the goroutine that commits it to the disk
//	intents.go          how a write can be acknowledged before it is synced
//	recover.go          what previous incarnations have left in the folder
//	scrub.go            checking the values on the disk
//	counts.go           keeping the counts of package quota complete
//	budget.go           the limit on disk space
//	status.go           figures for reports
package store
