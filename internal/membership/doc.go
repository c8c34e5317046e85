// Package membership makes a node a member of a cluster. It finds the other nodes, keeps the node's lease and cluster
// map up to date, runs the node's Raft server, and leads when that server is elected.
//
// The decisions are made in packages coordinator and placement, which have no I/O. This package gives them clocks,
// sockets and goroutines. It is not on the path of a get or a put: those check the map and the lease that it has
// handed to the [Replicator].
//
// # The life of a member
//
//  1. The node greets the addresses that it knows, until it finds a cluster or bootstraps one (discovery.go).
//  2. It sends the leader a report. The answer has the cluster map and a lease, and the node may serve only while it
//     has a lease. It repeats this several times in each lease (lease.go).
//  3. With its first map it starts a Raft server, which is idle until the leader makes it a voter (eras.go, voter.go).
//  4. While that server leads, the node answers all reports and admin commands (leader.go).
//  5. When it is told to stop, it waits for the leader to move its partitions away (leave.go).
//
// # Invariants
//
//   - The leader grants a lease only after a majority has confirmed its term, later than the report arrived. The lease
//     runs from when the report was sent. So it began before any later leader was elected (leader.go).
//   - A node that has heard of an era takes no lease from an earlier one, and no longer votes in it (eras.go).
//   - A node belongs to at most one cluster in its life. Of two nodes that know of each other, at most one
//     bootstraps a cluster (discovery.go).
//   - A slow disk ends no lease. Renewals write nothing, and go on while a Raft commit is pending.
//   - No guarantee depends on gossip, or on which node is believed to lead. Both only say where to ask.
//
// # Files
//
// [Member] wires the parts together. Each part owns its state, and uses only parts that come earlier in this list.
//
//	local_node.go     localNode: what all parts share, such as the identity, the connections and the goroutines
//	peers_file.go     peersFile: keeps a restarted first node from starting a second cluster
//	addresses.go      addressBook: where the voters and the members of earlier eras are
//	progress.go       folderProgress: what a voter remembers, to detect data folders that were rolled back
//	find_leader.go    leaderTracker: which node to ask for a lease
//	eras.go           eraManager: fences earlier eras, and starts the Raft server of each new one
//	greeter.go        greeter: says hello, and admits or refuses the nodes that it hears from
//	voter.go          voter: supervises the Raft server, and confirms leaders' terms
//	leader.go         leaderState: the leader's loop, with requests.go, confirm.go and announce.go
//	forced_quorum.go  quorumForcer: starts a new era when no majority can be elected
//	join_list.go      joinList: which of the addresses to join are worth a hello
//	discovery.go      discovery: looks for the cluster, or bootstraps it
//	lease.go          renewer: renews the node's own lease
//	member.go         Member, with admin.go, leave.go, service.go (gRPC) and streams.go (gossip and Raft)
//
// There are two calls in the other direction: eraManager hands each Raft server to voter.run, and the renewer calls
// the gRPC service directly when this node leads.
//
// # Lock order
//
//   - eraManager.enterMu is held while a Raft server starts, which waits for the disk. It comes before
//     eraManager.fenceMu, addressBook.mu, localNode.spawnMu and the locks of package consensus.
//   - eraManager.fenceMu comes before the replicator's lock.
//   - greeter.mu comes before leaderTracker.mu, and both come before Gossip.mu.
//   - folderProgress.mu comes before the store's lock.
//   - addressBook.mu, refusalLog.mu and localNode.spawnMu are leaves.
//
// greeter.mu makes sure that only one node bootstraps. No guarantee rests on leaderTracker.mu, addressBook.mu or
// refusalLog.mu: what they guard may be out of date, so nothing needs to read two of them at the same moment.
//
// Gossip calls greeter.admitGossiped with memberlist's lock held, and that takes fenceMu and leaderTracker.mu. So
// nothing may call into memberlist while it holds one of those.
package membership
