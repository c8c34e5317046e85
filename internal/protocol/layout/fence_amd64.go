package layout

// Fence is a memory barrier, and has nothing to do with fencing a client. It keeps earlier loads before later loads,
// and earlier stores before later stores, as other processes and devices see them. An amd64 processor keeps that order
// by itself, so the call only stops the compiler from reordering.
//
//go:noinline
func Fence() {}
