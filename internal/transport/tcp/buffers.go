package tcp

import "sync"

// A connection keeps small buffers for what it sends, and borrows a large one only while it has that much to send. So a burst
// leaves no memory behind, and small calls never touch the pool. The buffer for receiving is apart: it has room for at most one frame.
const (
	// maxOwned is the largest buffer that a connection keeps for itself.
	maxOwned = 16 << 10
	// maxPooled is the largest buffer that is kept for reuse.
	maxPooled = 4 * frameSize
)

var largeBuffers = sync.Pool{New: func() any { return new([]byte) }}

// roomFor returns b, or a copy of it in a large buffer if appending n bytes would make b itself large.
func roomFor(b []byte, n int) []byte {
	if len(b)+n <= max(cap(b), maxOwned) || cap(b) > maxOwned {
		return b
	}
	large := *largeBuffers.Get().(*[]byte)
	return append(large, b...)
}

// emptied returns an empty buffer to use in place of b, whose bytes the caller has finished with.
func emptied(b []byte) []byte {
	if cap(b) <= maxOwned {
		return b[:0]
	}
	if cap(b) <= maxPooled {
		large := b[:0]
		largeBuffers.Put(&large)
	}
	return nil
}
