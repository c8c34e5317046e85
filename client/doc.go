// Package client reads and writes a remotedram store.
//
// A [Client] is safe for concurrent use. It goes straight to each key's node, and follows failovers and moves by
// itself. Its calls keep these rules:
//
//   - Operations on one key are linearizable, and a read returns the bytes of one write or an error.
//   - When a call returns, cancelled or not, nothing touches the caller's buffers any more, and the client keeps none
//     of them.
//   - A write is applied once, through any failover. If the call ends before the cluster can say whether it was, it
//     returns [kvstore.ErrOutcomeUnknown]; after any other error it was not applied.
//   - The buffers of values may be an accelerator's. Work on them must have finished before the call.
//
// Package kvstore has the options and errors.
//
// # Implementation
//
// The rest of this comment is for those who change the package. A Client's methods check their arguments and hand the
// work to these parts, which reach each node through package nodeconn:
//
//	routes.go           router: the current cluster map, and the loop that repeats a call until it finds its node
//	follow.go           mapFollower: the goroutine that fetches new maps, and opens and closes connections
//	rollback.go         rollbackDetector: notices a single node that restarts on an older copy of its data folder
//	read.go             read and readGroup: the state of the gets of one call
//	read_protocol.go    the get protocol, one-sided and by request
//	write_protocol.go   writeProtocol: the put protocol, for small and large values
//	read_many.go, write_many.go
//	                    their shortcuts for batches of short values; frames.go spreads a batch over frames
//	lanes.go            how a write is applied exactly once through a failover
//	busy.go             busyQueue: the backoff of writes that a node has refused as busy
//	flush.go            flushTracker: the writes that the next Flush answers for
//	backing.go          what a prefix that a bucket backs adds to listings and flushes
//	striped*.go         which values are striped, and their calls; stored.go gives package compound the keys beneath them
//	node_reservation.go the memory on one node behind a Writer or a Reservation
//	fallback*.go        the calls of the stable gRPC service, for a client that shares no version of the protocol with its cluster
//	arrays.go           arrayGuard: keeps TTLs off the chunks of Zarr arrays
//
// Each other file has one part of the public API.
//
// A get takes no lock in this package. Reservation.mu, pinnedValue.mu, stripedValue.mu and stableValue.mu are held across calls
// to a node, so they come before all other locks. Next are the turn of the busyQueue, which is held for one try of a write, and
// that of the linkPool, which is held to connect. lanePool.mu, linkPool.mu, flushTracker.mu and Reservation.filledMu are leaves.
package client
