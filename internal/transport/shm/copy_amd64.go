package shm

import (
	"golang.org/x/sys/cpu"

	"github.com/remotedram/remotedram/internal/base/memory"
)

// beatsCopy reports whether the routines in this file are faster than Go's copy for a value of this size. Shorter values
// gain little. For longer ones, Go's own copy bypasses the cache, or on newer Intel processors uses a string instruction.
func beatsCopy(size int) bool { return size >= 32<<10 && size < 1<<20 && cpu.X86.HasAVX2 }

const cacheLine = 64

// copyFourStreams copies 4 × stream bytes. stream is a positive multiple of cacheLine.
//
//go:noescape
func copyFourStreams(dst, src *byte, stream int)

// copyOut copies from the node's memory to a buffer of the same length. It reads four parts of the value side by side.
// A value is seldom in this core's cache, and the processor prefetches each part separately, so more loads from DRAM are in
// flight at once.
func copyOut(dst, src []byte) {
	if !beatsCopy(len(src)) {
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

// copyPastCache copies length bytes with non-temporal stores. dst starts a cache line, and length is a positive multiple of one.
//
//go:noescape
func copyPastCache(dst, src *byte, length int)

// copyIn copies from a buffer to as many bytes of the node's memory. It writes straight to DRAM. An ordinary store would
// first load the line that it overwrites, and then fill the writer's cache with bytes that it does not read.
func copyIn(dst, src []byte) {
	if !beatsCopy(len(src)) {
		copy(dst, src)
		return
	}
	dst = dst[:len(src)]
	head := int(-memory.Address(dst) % cacheLine)
	lines := (len(src) - head) / cacheLine * cacheLine
	copy(dst[:head], src)
	copyPastCache(&dst[head], &src[head], lines)
	copy(dst[head+lines:], src[head+lines:])
}
