//go:build ucx

package binding

import (
	"encoding/binary"

	"github.com/zeebo/xxh3"
)

// withChecksum appends a checksum to a worker address or an rkey that is about to be sent to the peer. UCX parses both
// without checks, and aborts the process on a bad one. The checksum detects damage, but not forgery.
func withChecksum(packed []byte) []byte {
	return binary.LittleEndian.AppendUint64(packed, xxh3.Hash(packed))
}

// hasValidChecksum checks the result of withChecksum. The checksum need not be cut off, since UCX ignores trailing
// bytes.
func hasValidChecksum(packed []byte) bool {
	n := len(packed) - 8
	return n > 0 && binary.LittleEndian.Uint64(packed[n:]) == xxh3.Hash(packed[:n])
}
