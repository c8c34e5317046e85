// Package node serves callers: clients, other nodes and operators. It owns a node's port and memory, builds the layers
// below it, keeps a session for each caller, and turns the caller's requests into calls of packages replication and store.
//
// A session starts as a gRPC stream, which also renews its read lease. The caller then attaches a link on one of the paths,
// and sends frames of requests over that. Each session has a handler that runs its frames, whatever the path. The comment
// on [handler] explains how a frame runs, and what happens when it has to wait.
//
// A small put passes [handler.Handle], [frame.run], [frame.put] and [frame.submit]. If its partition has backups, it is left
// pending, and [frame.startWrites] gives it to a [pipeline]. That sends it in a round on each backup's [stream]. There it
// arrives on a session like a client's and runs as [frame.replicateUnlocking]. A small get passes [handler.Handle], [frame.run] and
// [frame.get], unless the client reads the node's memory itself, in which case the node never sees it.
//
// # Invariants
//
//   - Memory that a client may still touch is never reused. What a session has pinned or reserved is freed when its client
//     says so, or once its link is fenced. Time alone frees nothing.
//   - The goroutine that reads a session's frames never waits for the disk or for another node.
//   - The replies in a frame are in the order of its requests. A request with no reply has had no effect.
//   - Every RPC has a rule in [rules], and every request passes [authorize]. The default of both is to refuse a client.
//   - Only clients are refused for lack of descriptors or memory, so that no crowd of them can stop the disk or replication.
//
// "Add an operation" in docs/design.md has the steps for a new request. A new RPC needs a method of [service] and a row in [rules].
//
// # Locks
//
// handler.mu comes first. It is held during calls that do not wait, so it precedes deferredReplies.mu, windowTable.mu and the
// locks of packages replication and store. windowTable.mu precedes the store's locks, and those precede watches.mu.
// sessionTable.mu and the lock of a [port.Conn] each precede budget.mu. handler.mu also precedes relay.mu and peers.mu, and
// that precedes stream.mu. pipeline.mu and handler.pumpMu are leaves.
//
// # Files
//
//	config.go, node.go    starting and closing a node
//	folder.go             the checks before a data folder is used
//	servers.go            what listens on the port and on the shared-memory socket
//	guard.go              who may begin an RPC, and how many may be under way
//	stable.go             the node's part in the stable gRPC service, and how a stop waits for its calls
//	budget.go             the division of descriptors and spare memory
//	service.go, status.go, watch.go
//	                      the RPCs of clients and operators
//	session.go            the table of sessions, and a link's life from its first frame to its fence
//	handler.go            running a frame; lookahead.go decodes it, and authorize.go checks its requests
//	bulk.go               running a bulk call
//	deferred.go           the replies of frames that wait for long
//	handles.go            a session's pins and reservations, and their limits
//	reads.go, writes.go, many.go, reservations.go, windows.go, peer_requests.go
//	                      the operations
//	pending.go, pipeline.go, stream.go
//	                      the writes that wait: from their frames into rounds, and on to the backups
//	backing.go            the waits and the goroutines of backed prefixes
//	relay.go              passing a large value on to the backups while it arrives
//	peers.go, peer_calls.go, background.go
//	                      the I/O, clocks and goroutines that package replication does without
//
// Package port accepts connections and routes them by protocol. Package monitor has the metrics and assesses a cluster's health.
package node
