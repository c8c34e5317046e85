// Package random makes numbers that must differ between processes. It has no locks.
//
// math/rand cannot make those. Go seeds it from bytes that the kernel gives a program at exec, so a shared library gets the same
// seed in every child that one parent forks.
package random

import (
	"crypto/rand"
	"encoding/binary"
)

// ID returns a random number that is not 0.
func ID() uint64 {
	var b [8]byte
	_, _ = rand.Read(b[:]) // It never fails.
	return binary.LittleEndian.Uint64(b[:]) | 1
}
