package replication

import (
	"context"
	"errors"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/wire"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto/peer"
)

// A learner keeps what it has, and is sent only the keys that differ. It cuts its keys into spans and gives
// a digest of each. Of the spans whose digests are not the primary's, it then lists each key's generation.
// Writes go on meanwhile, but the learner gets those anyway, so they can only make a key be sent in vain.

const (
	// A round of copies holds up its partitions' writes, so it is short.
	copyBytes, copyKeys = 1 << 20, 256
	// After copyRetries in a row, memory is taken to be full for good.
	copyRetries = 32
)

// catchUp sends the keys that differ, and reports whether it came to the end. With pruneFirst,
// it goes over them twice, and the first time sends only deletes.
func (c *course) catchUp(ctx context.Context, pruneFirst bool) bool {
	for _, onlyDeletes := range []bool{true, false} {
		if c.differing == nil || onlyDeletes && !pruneFirst {
			continue
		}
		for start, more := "", true; more; more = start != "" {
			var err error
			if start, err = c.catchUpFrom(ctx, start, onlyDeletes); err != nil {
				return false
			}
		}
	}
	c.sendQueue(ctx)
	return ctx.Err() == nil
}

// catchUpFrom deals with some keys from start on, and returns where it stopped, or "" at the end.
func (c *course) catchUpFrom(ctx context.Context, start string, onlyDeletes bool) (next string, err error) {
	if len(c.running()) == 0 {
		return "", errLessonOver
	}
	digests, err := c.compare(ctx, &peer.CompareRequest{Start: []byte(start)})
	if err != nil {
		return "", err
	}
	next = string(digests.GetNext())
	spans := []*peer.Span{{Start: []byte(start), End: digests.GetNext()}}
	theirs := map[string]uint64{}
	if len(digests.GetKeys()) > 0 {
		if spans, err = c.differingSpans(ctx, start, digests); err != nil || len(spans) == 0 {
			return next, err
		}
		listing, err := c.compare(ctx, &peer.CompareRequest{Spans: spans})
		if err != nil {
			return "", err
		}
		for i, key := range listing.GetKeys() {
			theirs[string(key)] = listing.GetDigests()[i]
		}
		if len(listing.GetNext()) > 0 {
			next = string(listing.GetNext())
			spans = spansBefore(spans, next)
		}
	}
	if next != "" && next <= start {
		return "", wire.ErrMalformed
	}
	return next, c.sendDifferences(ctx, spans, theirs, onlyDeletes)
}

func (c *course) compare(ctx context.Context, req *peer.CompareRequest) (*peer.CompareResponse, error) {
	req.To, req.Partitions = uint64(c.learner), c.differing
	response, err := c.env.Compare(ctx, req)
	if err != nil {
		return nil, err
	}
	if len(response.GetKeys()) != len(response.GetDigests()) {
		return nil, wire.ErrMalformed
	}
	c.pace(0, int64(proto.Size(req)+proto.Size(response)))
	return response, nil
}

// differingSpans returns those whose digests are not the node's own. The first span begins at start, and neighbours are joined.
func (c *course) differingSpans(ctx context.Context, start string, theirs *peer.CompareResponse) (spans []*peer.Span, err error) {
	bounds := slices.Concat([][]byte{[]byte(start)}, theirs.GetKeys()[1:], [][]byte{theirs.GetNext()})
	own := make([]uint64, len(theirs.GetDigests()))
	var at int
	err = c.walk(ctx, &peer.Span{Start: bounds[0], End: theirs.GetNext()}, func(e kvstore.Entry) {
		for at+1 < len(own) && e.Key >= string(bounds[at+1]) {
			at++
		}
		own[at] += store.Fingerprint(e.Info.Generation)
	})
	for i, digest := range theirs.GetDigests() {
		switch {
		case digest == own[i]:
		case i > 0 && own[i-1] != theirs.GetDigests()[i-1]:
			spans[len(spans)-1].End = bounds[i+1]
		default:
			spans = append(spans, &peer.Span{Start: bounds[i], End: bounds[i+1]})
		}
	}
	return spans, err
}

// spansBefore cuts spans off at a key.
func spansBefore(spans []*peer.Span, end string) (cut []*peer.Span) {
	for _, span := range spans {
		switch {
		case string(span.GetStart()) >= end:
		case len(span.GetEnd()) == 0 || string(span.GetEnd()) > end:
			cut = append(cut, &peer.Span{Start: span.GetStart(), End: []byte(end)})
		default:
			cut = append(cut, span)
		}
	}
	return cut
}

// walk visits the node's keys in a span, of the partitions that differ. visit may use the store.
func (c *course) walk(ctx context.Context, span *peer.Span, visit func(kvstore.Entry)) error {
	q := kvstore.Query{Start: string(span.GetStart()), End: string(span.GetEnd())}
	for ctx.Err() == nil {
		entries, next, err := c.page(ctx, c.m, c.differing, q)
		for _, e := range entries {
			visit(e)
		}
		if err != nil || next == "" {
			return err
		}
		if len(c.running()) == 0 {
			return errLessonOver
		}
		q.Start = next
	}
	return ctx.Err()
}

// sendDifferences sends the keys in spans of which the learner has another write, or none, and deletes those that only it has.
func (c *course) sendDifferences(ctx context.Context, spans []*peer.Span, theirs map[string]uint64, onlyDeletes bool) error {
	for _, span := range spans {
		err := c.walk(ctx, span, func(e kvstore.Entry) {
			if !onlyDeletes && theirs[e.Key] != store.Fingerprint(e.Info.Generation) {
				c.send(ctx, e.Key, e.Info.Size)
			}
			delete(theirs, e.Key)
		})
		if err != nil {
			return err
		}
	}
	for _, key := range slices.Sorted(maps.Keys(theirs)) {
		c.send(ctx, key, 0)
	}
	return nil
}

func (c *course) ticketFor(key string) ticketed {
	number := c.m.PartitionOf(key)
	return ticketed{ticket: ticket{number, c.lessons[number].epoch}, unsettled: unsettled{key: key}}
}

// send queues a key whose value has about that size. The learner gets whatever the key has when its round comes.
func (c *course) send(ctx context.Context, key string, size int64) {
	if !c.isRunning(c.m.PartitionOf(key)) {
		return
	}
	c.queue = append(c.queue, c.ticketFor(key))
	c.queuedBytes += size
	if len(c.queue) >= copyKeys || c.queuedBytes >= copyBytes {
		c.sendQueue(ctx)
	}
}

func (c *course) sendQueue(ctx context.Context) {
	for keys := range slices.Chunk(c.queue, copyKeys) {
		for rest := c.copyRound(ctx, keys); len(rest) > 0; {
			c.env.Sleep(ctx, c.m.Lease/32)
			c.retries++
			if len(c.copyRound(ctx, rest[:1])) > 0 {
				continue
			}
			rest = rest[1:]
			if c.retries < copyRetries {
				c.retries = 0
			}
		}
	}
	c.queue, c.queuedBytes = nil, 0
}

// copyRound ends the lessons of the keys that it could not copy. While retries are left it returns
// instead those that found no memory, at either end: writes that it held up may have had that.
func (c *course) copyRound(ctx context.Context, keys []ticketed) (crowdedOut []ticketed) {
	numbers := make([]int, len(keys))
	for i, k := range keys {
		numbers[i] = k.number
	}
	unlock := c.lockAll(numbers)
	// A copy tells the learner that all rounds before it were complete.
	for _, k := range keys {
		if s := &c.shares[k.number]; s.serving.Load() != k.epoch {
			s.lesson.Store(nil)
		}
	}
	var bytes int64
	for i, u := range c.sendCurrent(ctx, keys, request.RoundBackfill) {
		switch {
		case c.retries < copyRetries && errors.Is(u.err, kvstore.ErrFull):
			crowdedOut = append(crowdedOut, keys[i])
		case u.err != nil:
			c.shares[u.number].lesson.Store(nil)
		case u.pinned != nil:
			bytes += int64(len(u.request.Key)+len(u.pinned.Info.Meta)) + u.pinned.Info.Size
		default:
			bytes += int64(len(u.request.Key))
		}
	}
	unlock()
	c.pace(len(keys)-len(crowdedOut), bytes)
	return crowdedOut
}
