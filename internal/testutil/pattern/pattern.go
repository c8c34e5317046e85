// Package pattern makes values that identify the write that made them. A value starts with its id and its size, and
// the rest follows from those two, so [Identify] detects a value that is mixed with another, shifted or truncated.
package pattern

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
)

// period is the length after which a value's bytes repeat. It is prime, so a piece that is misplaced by a round number
// of bytes does not match.
const period = 4099

// MinSize is the length of the shortest value that can be identified.
const MinSize = 16

// New returns the value of this id and size.
func New(id uint64, size int) []byte {
	b := make([]byte, size)
	Fill(b, id)
	return b
}

// Fill overwrites b with the value of this id and b's size.
func Fill(b []byte, id uint64) {
	for n := copy(b, block(id, len(b))); n < len(b); {
		n += copy(b[n:], b[:n])
	}
}

func block(id uint64, size int) []byte {
	var seed [32]byte
	binary.LittleEndian.PutUint64(seed[:], id)
	binary.LittleEndian.PutUint64(seed[8:], uint64(size))
	b := make([]byte, min(size, period))
	_, _ = rand.NewChaCha8(seed).Read(b)
	copy(b, seed[:MinSize])
	return b
}

// Identify returns the id of a value, or 0 if no write made these bytes.
func Identify(b []byte) uint64 {
	if len(b) < MinSize {
		return 0
	}
	id := binary.LittleEndian.Uint64(b)
	if !bytes.HasPrefix(b, block(id, len(b))) || len(b) > period && !bytes.Equal(b[period:], b[:len(b)-period]) {
		return 0
	}
	return id
}
