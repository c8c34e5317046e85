package layout

// Fence keeps earlier loads before later loads, and earlier stores before later
// stores, as other processes and devices see them.
func Fence()
