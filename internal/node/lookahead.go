package node

import (
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
)

// lookahead decodes a frame several requests at a time, so that the CPU can fetch the memory of all their keys at once. Run one
// by one, small requests would spend most of their time on cache misses.
type lookahead struct {
	// The first filled places of queue are in use, and the first taken of those have been run.
	queue         []decoded
	filled, taken int
}

// decoded is the result of decoding one request. Each has its own decoder, because a decoder reuses its requests.
type decoded struct {
	decoder request.Decoder
	request request.Request
	rest    []byte
	err     error
}

func (a *lookahead) reset() { a.filled, a.taken = 0, 0 }

// next returns the first request of a frame, and the rest of the frame, which the next call must be given. A nil lookahead
// only decodes.
func (a *lookahead) next(frame []byte, v compat.Version, n *Node) (request.Request, []byte, error) {
	if a == nil {
		return new(request.Decoder).Decode(frame, v)
	}
	if a.taken == a.filled {
		a.refill(frame, v, n)
	}
	d := &a.queue[a.taken]
	a.taken++
	return d.request, d.rest, d.err
}

// refill decodes the next requests, and prefetches the keys of those that come in large batches. The others, such as a
// reservation, take far longer than a cache miss.
func (a *lookahead) refill(frame []byte, v compat.Version, n *Node) {
	keys, writes := make([]string, 0, store.PrefetchKeys), false
	a.reset()
	for ; len(frame) > 0 && a.filled < store.PrefetchKeys; a.filled++ {
		if a.filled == len(a.queue) {
			a.queue = append(a.queue, decoded{})
		}
		d := &a.queue[a.filled]
		d.request, d.rest, d.err = d.decoder.Decode(frame, v)
		frame = d.rest
		switch r := d.request.(type) {
		case *request.Get:
			keys = append(keys, r.Key)
		case *request.Put:
			keys, writes = append(keys, r.Key), true
		case *request.Delete:
			keys, writes = append(keys, r.Key), true
		case *request.Replicate:
			keys, writes = append(keys, r.Key), true
		}
	}
	if len(keys) > 1 {
		n.replicator.Primary.Prefetch(keys)
		n.store.Prefetch(keys, writes)
	}
}
