//go:build ucx

package binding

import (
	"encoding/binary"

	"github.com/zeebo/xxh3"
)

// withChecksum prepares a worker address or an rkey for its peer. UCX parses
// both unchecked, and aborts the process on a bad one.
func withChecksum(packed []byte) []byte {
	return binary.LittleEndian.AppendUint64(packed, xxh3.Hash(packed))
}

func intact(packed []byte) bool {
	n := len(packed) - 8
	return n > 0 && binary.LittleEndian.Uint64(packed[n:]) == xxh3.Hash(packed[:n])
}
