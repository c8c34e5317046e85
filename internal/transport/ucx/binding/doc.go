// Package binding wraps the UCX library, and is the only code that uses its communication API. It is empty without the
// build tag "ucx". UCX's own Go binding has no RMA.
//
// A [Context] is UCX configured for one device. A [Worker] belongs to a context, and is shared by many sessions. Each
// session has an [Endpoint] on it, which sends messages and reads the peer's memory. Nothing here writes a peer's memory.
// wait.go explains how a worker makes progress. accelerator.go and domain.go use UCT, the layer below, to learn what a
// device can do, and to identify and copy device memory.
//
// The package keeps these invariants:
//
//   - UCX's callbacks are written in C, and only queue events, which Go then takes. So C never calls Go, and Go enters C
//     once for many operations.
//   - Memory that UCX keeps a pointer to is off the Go heap, or is pinned for as long as UCX may use it. Memory for RMA
//     is registered explicitly, because UCX's memory hooks cannot see Go's allocator.
//   - A read is reported as finished, well or not, only when the device can no longer write to its buffers.
//
// The locks are Worker.mu and those of the accelerators. The functions that a caller gives to a worker or an endpoint run
// under Worker.mu, so they must not call any worker or endpoint.
package binding
