//go:build !amd64

package shm

// copyOut copies from the node's memory to a buffer of the same length.
func copyOut(dst, src []byte) { copy(dst, src) }
