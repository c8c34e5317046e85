// Command librdram is the C library. Build it with -buildmode=c-shared; rdram.h is its contract.
//
// A call from C first reaches entry.c, which refuses it in a forked child. It then enters Go in exports.go, or in
// group.go or blocks.go for the private functions of the Python package. rdram_run and rdram_submit go on to run.go, which checks
// each op (op.go) and hands it to the client, or to a snapshot or a transaction (versions.go). The fork*.c files decide what a forked child inherits.
//
// To add a verb, give it a number and a description in rdram.h, and a row in the table verbs of run.go. The row says which
// flags and fields the verb accepts, and op.go refuses all others.
//
// # Invariants
//
//   - C sees Go objects only as handles, which are never reused. So a stale handle is an error, and not a crash.
//   - Every pointer and size from C is checked as far as possible before it is used.
//   - Every panic in a call is caught before it reaches C, and becomes RDRAM_FAILED.
//   - Go memory whose address C keeps, as for a view, is pinned until its handle is released.
//
// # Locks
//
// A queue, a writer, a reservation and a transaction each have a mutex. All but the queue's are held across calls of the
// client, which may take the fork lock of fork.c. That lock comes last.
package main

import "github.com/remotedram/remotedram/internal/transport/device"

// The host program may replace Go's handler of memory faults, so pointers cannot be probed by touching them.
func init() { device.ProbeWithoutFaults() }

func main() {}
