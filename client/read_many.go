package client

import (
	"context"
	"io"
	"slices"
	"sync"

	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/wire"
	"github.com/remotedram/remotedram/kvstore"
)

// minMany is the fewest keys for which [request.GetMany] or [request.PutMany] saves more than a second round trip may cost.
const minMany = 4

// manyScratch is the scratch space of readMany: its request, and the read of each key in that.
type manyScratch struct {
	request request.GetMany
	reads   []*read
}

var manyScratches = sync.Pool{New: func() any { return new(manyScratch) }}

// suitsGetMany reports whether the read is a plain one of a whole value that may well be short.
func (r *read) suitsGetMany() bool {
	mayBeShort := r.into == intoNew || r.into == intoDst && len(r.dst) <= request.MaxShortValue
	return !r.done && mayBeShort && r.devices == nil && r.options == request.ReadOptions{}
}

// readMany finishes those of the reads that one [request.GetMany] can, and leaves the others as they were.
func readMany(ctx context.Context, s *nodeconn.Session, reads []*read) error {
	many := manyScratches.Get().(*manyScratch)
	defer manyScratches.Put(many)
	keys := many.request.Keys[:0]
	many.reads = many.reads[:0]
	for _, r := range reads {
		if r.suitsGetMany() && len(keys) < s.Inline {
			keys, many.reads = request.AppendKey(keys, r.key), append(many.reads, r)
		}
	}
	many.request.Keys = keys
	defer clear(many.reads)
	if len(many.reads) < minMany {
		return nil
	}
	_, _, err := s.Call(ctx, []request.Request{&many.request}, func(_ int, reply request.Reply) error {
		return takeAnswers(many.reads, reply.Data) // a refusal has none
	})
	return err
}

// takeAnswers gives reads the results that are in the reply to their GetMany.
func takeAnswers(reads []*read, data []byte) error {
	for _, r := range reads {
		if len(data) == 0 {
			break
		}
		answer, value, rest, err := request.CutAnswer(data, &r.info)
		switch {
		case err != nil:
			return err
		case answer == request.Missing:
			r.fail(kvstore.ErrNotFound)
		case answer == request.Found:
			r.takeWhole(value)
		}
		data = rest
	}
	if len(data) > 0 {
		return wire.ErrMalformed
	}
	return nil
}

// takeWhole finishes such a read with the value that r.info describes. It is a faster resolve and fill.
func (r *read) takeWhole(value []byte) {
	r.info.Meta, r.value, r.err, r.done = slices.Clone(r.info.Meta), nil, nil, true
	switch {
	case r.into == intoNew:
		r.value = append(make([]byte, 0, len(value)), value...)
	case len(value) > len(r.dst):
		r.err = io.ErrShortBuffer
	default:
		r.value = r.dst[:copy(r.dst, value)]
	}
}
