// Package binding wraps the UCX library, and is the only code that uses its communication API. It is empty without the
// build tag "ucx". UCX's own Go binding has no RMA.
//
// A [Context] is UCX configured for one set of devices and transports. A [Link] is a UCX worker with a single endpoint,
// and serves one session. It carries frames (message.go) and RMA (rma.go), and wait.go
// explains how it makes progress. accelerator.go and domain.go use UCT, the layer below, to identify and copy device
// memory.
//
// The package keeps these invariants:
//
//   - UCX's callbacks are written in C, and only update the link's C struct, which Go then reads. So C never calls Go,
//     and Go enters C once for a whole batch of operations.
//   - Memory that UCX keeps a pointer to is off the Go heap, or is pinned for as long as UCX may use it. Memory for RMA
//     is registered explicitly, because UCX's memory hooks cannot see Go's allocator.
//   - A link that fails destroys its worker before it reports the error. That ends its transfers in both directions,
//     and is the fence that both ends rely on. It has been tested only with TCP and with reliable connections (RC). The
//     DC and SRD transports keep no connection for each peer, so it may not hold for them.
//
// Link.mu and accelerator.mu are the only locks. Both are leaves.
package binding
