// Package kvcache keeps the KV caches of LLM servers in a cluster, so that a prompt which one server has computed need not be
// computed again by any. docs/kvcache.md is its manual.
//
// A prompt is a chain of blocks. The caller names each by a hash that covers its tokens and all before them, so a hash always
// means the same bytes. A block is one ordinary key, and package block explains how the nodes evict them without breaking chains.
//
// # Invariants
//
//   - A call returns how many leading blocks it has dealt with. That number holds even if an error comes with it, so a server can
//     treat every error as a miss.
//   - A block is loaded only into buffers of exactly its size, and only from its own key or from a copy of that very write.
//   - No call waits for a failover of a primary. One that waits in vain for a node is the last to do so, until that node answers again.
//   - Once a call has returned, nothing touches its buffers.
//
// # Locks
//
// outages.mu, reporter.mu and nearCopies.mu each guard their own struct. None is held with another, or during a call to a node.
//
// # Files
//
//	cache.go      the Cache, and its options
//	keys.go       namespaces, and the keys of blocks
//	lookup.go     finding out which blocks are there
//	load.go       Load
//	store.go      Store
//	report.go     telling the nodes which blocks are in use
//	exchange.go   how long a call waits
//	outages.go    the nodes that calls do not wait for
//	near.go       copies on the reader's host
package kvcache
