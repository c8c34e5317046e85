// Package collective has the processes of a job agree, share and sum through a remotedram store, with no launcher.
//
// Each process calls [Join] with the same name and size, and its own rank. Then all make the same
// calls in the same order, on buffers in the host's memory.
//
//   - A call returns only once every rank has begun it. Every rank gets the same bits: those of
//     a loop over the ranks in order, rounded after each step.
//   - Ranks that disagree on a call get [ErrMismatch]. A rank that is missing or dead gives the others a [RankError].
//   - After any error the output is unspecified, and the group is over for all its ranks. Close it, and join again.
package collective
