//go:build !amd64

package shm

// copyOut copies from the node's memory to a buffer of the same length.
func copyOut(dst, src []byte) { copy(dst, src) }

// copyIn copies from a buffer to as many bytes of the node's memory.
func copyIn(dst, src []byte) { copy(dst, src) }
