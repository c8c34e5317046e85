// Package request defines what a caller can ask of a node, and what each option of a read or a write means. Clients
// and nodes both use it, so they cannot disagree. It has no locks and no I/O.
//
// Requests travel in frames. A frame is one or more requests, back to back. Its reply frame answers the first of
// them, in order: at least one, and as many as fit. The node has not run the others, so the caller sends them again.
//
// A bulk call is a frame with a single [Get], [Put], [ReadAt] or [WriteAt], whose bytes travel beside the frame as its
// payload. The request's Value or Data is then empty.
//
// A frame has the version of the protocol that its session has agreed on, so the functions that code one take that
// version. The lists that are nested in a request or a reply, such as a listing's entries, are the same in all versions.
//
// Each operation is a type that implements [Request]. Those that only nodes may send are in peer.go, and the others in
// operations.go, get_many.go and put_many.go. Those for KV caches are in blocks.go, and those for backed prefixes in backing.go.
// "Add an operation" in docs/design.md has the steps for a new one.
package request

import (
	"math"

	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/internal/protocol/wire"
)

// Overhead is the most bytes that one request or reply takes beyond its value. A [List] and its reply take up to
// three times as much.
const Overhead = 8 << 10

// MaxWatches is the most keys that one session may wait for at once.
const MaxWatches = 1 << 14

// Request is one operation. The slices of a decoded request point into its frame.
type Request interface {
	op() op
	// code encodes or decodes the request's fields. The coder is passed by value, because a pointer
	// given to an interface's method would cost every request an allocation.
	code(c wire.Coder) wire.Coder
}

// op is the number that precedes a request's fields in a frame.
type op uint8

const (
	opGet op = iota + 1
	opPut
	opDelete
	opReserve
	opGrow
	opCommit
	opRelease
	opReadAt
	opWriteAt
	opList
	opCollect
	opReplicate
	opTouch
	opFlush
	opEvict
	opAttach
	opResolve
	opFilled
	opGetMany
	opPutMany
	opUseBlocks
	opFollowEviction
	opWriteBack
	opRefresh
	opCount
)

// blanks has, for each op, the function that gives a [Decoder] an empty request of that type.
var blanks = [opCount]func(reuse Request) Request{
	opGet: blank[Get], opGetMany: blank[GetMany], opPutMany: blank[PutMany],
	opPut: blank[Put], opDelete: blank[Delete], opList: blank[List],
	opReserve: blank[Reserve], opGrow: blank[Grow], opCommit: blank[Commit], opAttach: blank[Attach],
	opReadAt: blank[ReadAt], opWriteAt: blank[WriteAt], opFilled: blank[Filled], opRelease: blank[Release],
	opCollect: blank[Collect], opTouch: blank[Touch], opFlush: blank[Flush], opResolve: blank[Resolve],
	opReplicate: blank[Replicate], opEvict: blank[Evict], opUseBlocks: blank[UseBlocks], opFollowEviction: blank[FollowEviction],
	opWriteBack: blank[WriteBack], opRefresh: blank[Refresh],
}

// blank zeroes reuse, which is a *T, or allocates a T if reuse is nil.
func blank[T any, P interface {
	*T
	Request
}](reuse Request) Request {
	if reuse == nil {
		return P(new(T))
	}
	var zero T
	*reuse.(P) = zero
	return reuse
}

// maxFixedSize is more than any request takes beside its byte strings.
const maxFixedSize = 256

// Append adds a request to a frame.
func Append(frame []byte, r Request, v compat.Version) []byte {
	frame, _ = AppendWithin(frame, r, v, math.MaxInt)
	return frame
}

// AppendWithin adds a request to a frame, unless the frame might then be longer than size. It reports whether it did.
func AppendWithin(frame []byte, r Request, v compat.Version, size int) (_ []byte, fits bool) {
	c := wire.NewEncoder(frame, size-maxFixedSize)
	c.Protocol = v
	if c.Failed() {
		return frame, false
	}
	c.Uint(uint64(r.op()))
	c = r.code(c)
	if c.Failed() {
		return frame, false
	}
	return c.Buffer(), true
}

// Decoder reads requests. It reuses one request of each type, so that a node allocates none for a small get or put.
// The zero Decoder is ready to use.
type Decoder struct{ reused [opCount]Request }

// Decode reads the first request of a frame, and returns the rest of the frame. The request is valid until the next
// call. Any bytes are accepted: the error for bad ones is [wire.ErrMalformed].
func (d *Decoder) Decode(frame []byte, v compat.Version) (r Request, rest []byte, err error) {
	c := wire.NewDecoder(frame)
	c.Protocol = v
	kind := c.Uint(0)
	if kind == 0 || kind >= uint64(opCount) {
		return nil, nil, wire.ErrMalformed
	}
	r = blanks[kind](d.reused[kind])
	d.reused[kind] = r
	c = r.code(c)
	rest, err = c.Rest()
	return r, rest, err
}
