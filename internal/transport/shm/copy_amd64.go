package shm

import (
	"golang.org/x/sys/cpu"

	"github.com/remotedram/remotedram/internal/base/memory"
)

// Between these sizes, copyOut reads four parts of a value side by side. A value is seldom in this core's cache, and
// the processor prefetches each part separately, so more loads from DRAM are in flight at once. Shorter values gain
// little. For longer ones, Go's own copy bypasses the cache.
const streamsFrom, streamsBelow = 32 << 10, 1 << 20

const cacheLine = 64

// copyFourStreams copies 4 × stream bytes. stream is a positive multiple of cacheLine.
//
//go:noescape
func copyFourStreams(dst, src *byte, stream int)

// copyOut copies from the node's memory to a buffer of the same length.
func copyOut(dst, src []byte) {
	if len(src) < streamsFrom || len(src) >= streamsBelow || !cpu.X86.HasAVX2 {
		copy(dst, src)
		return
	}
	dst = dst[:len(src)]
	// The head is copied separately, so that the streams start on a cache line of dst.
	head := int(-memory.Address(dst) % cacheLine)
	// An odd number of KiB keeps the streams in different sets of the cache.
	stream := ((len(src)-head)/4-1024)/2048*2048 + 1024
	tail := head + 4*stream
	copy(dst[:head], src)
	copyFourStreams(&dst[head], &src[head], stream)
	copy(dst[tail:], src[tail:])
}
