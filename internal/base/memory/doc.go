// Package memory gets memory from the kernel, outside the Go heap, for nodes, transports and clients. It only provides
// pages. Package alloc carves a node's pages into records.
//
// A node has one contiguous [Space], and an address is an offset in it. The space is a sealed file, so that clients on the
// same host can map it, and no process can shrink it under another. All its pages are taken at the start, so that a shortage
// shows then and not under load.
//
// The package has no locks. Whoever closes a mapping must first make sure that nothing uses its bytes.
//
// # Files
//
//	space.go      a node's space
//	populate.go   how it gets huge, resident and pinned pages
//	mapping.go    anonymous mappings, and sealed files that processes share
//	numa.go       policies that place pages on NUMA nodes
//	topology.go   the NUMA nodes and CPUs that the process may use
//	placement.go  which CPUs work on which pieces of a space
//	threads.go    the threads that do so
//	limit.go      the limits of the cgroup, the process and the host
//	counter.go    a counter in shared memory that processes can sleep on
//	cast.go       viewing bytes as numbers, and their address
package memory
