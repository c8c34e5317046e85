// Package replication keeps the copies of each partition the same on all its replicas. It is one node's part in
// primary-backup replication, and lies between package node, which decodes requests, and package store, which has the
// keys. The cluster map says which node has which role. This package follows the map and never changes it. To have it
// changed, it tells the Raft leader in a report.
//
// The package starts no goroutine, and has no I/O or clock of its own. All that it waits for goes through an [Env]
// and a [Store], so tests/simulation can run a whole cluster deterministically. Anything that can change the order
// of messages must therefore not depend on the order of a Go map.
//
// # Terms
//
//   - A follower is a node that receives a partition's writes: a backup, or the learner.
//   - A copy is the keys that one node has of one partition, whether or not the node is a replica at present.
//   - An epoch is the time for which one node is a partition's primary. Its number is the version of the map that began
//     it, so an epoch can be compared with a map's version.
//   - A round is a set of mutations that the primary sends together. Its position is the partition's epoch and a
//     sequence number, much like Raft's term and index. There is no log: only the latest round is remembered.
//   - A claim is a primary's first message to a follower. It shuts out all messages with earlier positions.
//   - An unsettled key is one in which the replicas may differ. A repair makes them agree on it again.
//   - A lost key is one whose latest write a copy is known to lack, after a crash or damage to the disk.
//   - An unreplicated value is one of a cache that only its primary keeps. The followers get a delete in its place.
//   - A note is a small named record that the store writes to the disk in order with the keys.
//
// # Invariants
//
//   - A node answers for a partition only while its map makes it the primary, it has finished its takeover in that
//     epoch, and its lease has not ended. A read checks this again after it has read.
//   - A partition has one round at a time, each with a higher position. A follower accepts only its own map's epoch,
//     and no position before the latest that it has seen. So a late or repeated message changes nothing.
//   - The primary stores a write last, once every replica has it. Replicas can therefore differ only in the keys of
//     the latest round, which they remember.
//   - Each copy knows the position of its latest round, so copies can be compared after a restart. No copy that has
//     been complete is dropped until the partition has all its replicas elsewhere.
//   - A write's result is stored with the write on every replica, so a client can find out whether it was applied.
//   - A lost key is never answered with an older value or a miss, until it is recovered, overwritten or given up.
//
// # Locks
//
// They are taken in this order:
//
//  1. partitionState.lock, called the partition's lock. It serializes all changes to one copy, and is the only lock
//     that is held while waiting for another node or for the disk. Whoever waits for several takes them in the order
//     of their numbers. A follower only tries it for a round or a claim, and refuses if it is taken, so two primaries
//     that are each other's backups cannot deadlock.
//  2. readLeases.mu, which guards the clients' read leases and serializes changes of the map and of the node's lease.
//  3. partitionDetails.mu, laneShard.mu, holds.mu, unstoredLeases.mu, horizons.mu, complaints.mu and Backing.mu.
//     No other lock of this package is taken under any of these.
//
// The store may be called under the first two, and may queue a note under laneShard.mu. A get takes none of the
// locks, unless its key is lost, has expired, is to be held, or has to come from a bucket.
//
// # A get and a put
//
// A get that reaches the node as a request runs [Primary.Pin], which checks the epoch and the lease around the store's
// Pin. Most gets never reach this package: the client reads the node's memory itself, under a [ReadLease].
//
// A put with one backup goes like this. Package node is at both ends, and carries the request between them.
//
//	primary                                     backup
//	Primary.Reserve      memory for the value
//	Primary.Write        the partition's lock
//	  runRound
//	    prepare          condition, generation
//	    sender.replicate ------ Env.Send -----> Follower.HandleReplicate
//	                                              apply       fence, store, result
//	      handleAck      <--------------------- PrepareAck    as durable as required
//	    commit           store, result
//
// The mutation is a [request.Mutation] all the way. A [store.Change] wraps it for a store, and a [request.Replicate] for
// the network.
//
// # Files
//
// Each protocol is told at the top of its file.
//
//	replicator.go     the parts of a Replicator, and grants from the leader
//	env.go            what the package needs from the node and the store
//	node_state.go     the state that all parts share
//	partition.go      the state of one partition
//	notes.go          that state on the disk, and the restart from it
//	read.go           Primary: gets and listings
//	read_leases.go    the leases under which clients read memory themselves
//	write.go          Primary: a write round
//	round.go          Round: the same in steps that do not wait
//	short.go          Primary: shortcuts for batches of short values
//	sender.go         sending a round of writes, repairs or backfill to the followers
//	follower.go       Follower: receiving rounds and claims
//	results.go        exactly-once writes; results_notes.go has their form on the disk
//	roles.go          Roles: takeover and handover
//	backfill.go       Backfiller: the primary's side; backfill_keys.go finds and sends the keys that differ
//	learner.go        Follower: the learner's side of a backfill
//	lost.go           the marks of lost keys
//	lost_recovery.go  LostKeys: finding their values on other nodes
//	evict.go          Evictor: eviction and expiry; evict_blocks.go keeps the prompts of KV caches whole
//	unreplicated.go   Unreplicated: the values that only their primary keeps
//	backing.go        Backing: the keys of prefixes that a bucket backs. backing_*.go and evict_backed.go have its parts
//	holds.go          the keys that clients have exempted from both
//	compound.go       what striped values and versions need; unstored_leases.go keeps readers' leases on a full node
//	stale_copies.go   StaleCopies: dropping the copies that nobody needs
//	report.go         what the node tells the leader
package replication
