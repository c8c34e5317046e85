// Package collective lets the processes of a job synchronize, exchange data and reduce it through a remotedram
// store, with no launcher and no connections to each other.
//
// Each process calls [Join] with the same name and size, and its own rank. Then all ranks make the same calls in the
// same order, on buffers in host memory.
//
// # Guarantees
//
//   - A call returns successfully only after every rank has begun it.
//   - Every rank gets the same bits from a reduction: the result of a loop over the ranks in order, rounded after
//     each step.
//   - Ranks that disagree on a call get [ErrMismatch]. If a rank is missing or dead, the others get a [RankError].
//   - After any error the output is unspecified, and the group has ended for all its ranks. Close it, and join again.
package collective

// Implementation
//
// The layers of the package, from the top:
//
//   - calls.go checks the arguments of a call, and Group.run picks an algorithm for it (algorithm.go).
//   - An algorithm (direct.go, pipelined.go, scattered.go) cuts the call into numbered steps, which it takes through
//     the primitives of an exchange. exchange.go describes the protocol of the steps.
//   - A medium carries the steps: shared memory if all ranks are on one node's host (window.go), and keys otherwise
//     (keymedium.go).
//
// Beside them, roster.go has the join protocol, failure.go detects and announces failed ranks, and scratch.go keeps
// the keys that a rank writes from expiring.
//
// Lock order: Group.callMu, then scratchKey.writeLock, then scratch.mu.
