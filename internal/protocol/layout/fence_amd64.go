package layout

// Fence keeps earlier loads before later loads, and earlier stores before later
// stores, as other processes and devices see them. This processor does that by
// itself, so the call only holds the compiler back.
//
//go:noinline
func Fence() {}
