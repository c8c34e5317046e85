package replication

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto/peer"
)

// This file finds the keys in which a learner differs from its primary, and sends them.
//
// A generation names one write for good, so two nodes have the same value if they have the same generation. A digest is
// a sum of fingerprints of generations. The learner cuts its keys into spans, in the order of the keys, and gives a digest
// of each. The primary computes the digests of the same spans. For those that differ, it asks for each key's own digest,
// and sends the keys that the learner lacks, has in another generation, or should not have.
//
// The comparison takes no lock, and writes go on during it. The learner gets those writes anyway, so the worst that they
// can do is to have a key sent in vain.

const (
	// A backfill's round blocks the writes of its partitions, so it has at most about so many bytes, and so many keys.
	roundBytes, roundKeys = 1 << 20, 256
	// After maxMemoryRetries in a row, memory is taken to be full for good.
	maxMemoryRetries = 32
)

// copyKeys sends the keys that differ, and reports whether it came to the end. With deletesFirst it goes over the keys
// twice, and the first time sends only deletes.
func (b *backfill) copyKeys(ctx context.Context, deletesFirst bool) bool {
	for _, onlyDeletes := range []bool{true, false} {
		if b.differing == nil || onlyDeletes && !deletesFirst {
			continue
		}
		// "" is both the first key of a pass and the sign of its end.
		for start, more := "", true; more; more = start != "" {
			var err error
			start, err = b.copyFrom(ctx, start, onlyDeletes)
			if err != nil {
				return false
			}
		}
	}
	b.sendQueue(ctx)
	return ctx.Err() == nil
}

// copyFrom deals with as many keys from start on as the learner describes at once. It returns where to go on, or "" at the end.
func (b *backfill) copyFrom(ctx context.Context, start string, onlyDeletes bool) (next string, err error) {
	if len(b.running()) == 0 {
		return "", errBackfillEnded
	}
	digests, err := b.compare(ctx, &peer.CompareRequest{Start: []byte(start)})
	if err != nil {
		return "", err
	}
	next = string(digests.GetNext())
	// If the learner has no keys here, the whole range is one span that differs.
	spans := []*peer.Span{{Start: []byte(start), End: digests.GetNext()}}
	theirs := map[string]uint64{}
	if len(digests.GetKeys()) > 0 {
		spans, err = b.differingSpans(ctx, start, digests)
		if err != nil || len(spans) == 0 {
			return next, err
		}
		listing, err := b.compare(ctx, &peer.CompareRequest{Spans: spans})
		if err != nil {
			return "", err
		}
		for i, key := range listing.GetKeys() {
			theirs[string(key)] = listing.GetDigests()[i]
		}
		// The listing may have stopped before the digests did.
		next = cmp.Or(string(listing.GetNext()), next)
	}
	// Otherwise the pass would go on for ever.
	if next != "" && next <= start {
		return "", errors.New("the learner's comparison did not move past its start")
	}
	return next, b.queueDifferences(ctx, spans, next, theirs, onlyDeletes)
}

// compare has the learner run [Follower.HandleCompare] on the partitions that differ.
func (b *backfill) compare(ctx context.Context, req *peer.CompareRequest) (*peer.CompareResponse, error) {
	req.To, req.Partitions = uint64(b.learner), b.differing
	response, err := b.env.Compare(ctx, req)
	if err != nil {
		return nil, err
	}
	if len(response.GetKeys()) != len(response.GetDigests()) {
		return nil, errors.New("the learner's comparison has different numbers of keys and digests")
	}
	b.pace(0, int64(proto.Size(req)+proto.Size(response)))
	return response, nil
}

// differingSpans returns the learner's spans whose digests are not the node's own, with neighbours joined. The first
// span reaches back to start, to take in any keys before the learner's first.
func (b *backfill) differingSpans(ctx context.Context, start string, theirs *peer.CompareResponse) (spans []*peer.Span, err error) {
	bounds := slices.Concat([][]byte{[]byte(start)}, theirs.GetKeys()[1:], [][]byte{theirs.GetNext()})
	// Span i reaches from bounds[i] to bounds[i+1], and own[i] is this node's digest of it.
	own := make([]uint64, len(theirs.GetDigests()))
	var at int
	err = b.walk(ctx, start, string(theirs.GetNext()), func(e kvstore.Entry) {
		for at+1 < len(own) && e.Key >= string(bounds[at+1]) {
			at++
		}
		own[at] += replicatedFingerprint(e.Info.Generation)
	})
	for i, digest := range theirs.GetDigests() {
		switch {
		case digest == own[i]:
		case i > 0 && own[i-1] != theirs.GetDigests()[i-1]:
			spans[len(spans)-1].End = bounds[i+1] // the span before differs too
		default:
			spans = append(spans, &peer.Span{Start: bounds[i], End: bounds[i+1]})
		}
	}
	return spans, err
}

// walk visits the node's keys from start on and before end, of the partitions that differ. visit may use the store.
func (b *backfill) walk(ctx context.Context, start, end string, visit func(kvstore.Entry)) error {
	for ctx.Err() == nil {
		entries, next, err := b.listPage(ctx, b.differing, start, end)
		for _, e := range entries {
			visit(e)
		}
		if err != nil || next == "" {
			return err
		}
		if len(b.running()) == 0 {
			return errBackfillEnded
		}
		start = next
	}
	return ctx.Err()
}

// queueDifferences queues the keys within spans that differ from theirs, which has the learner's digest of each key.
// Unless limit is "", theirs covers only the keys before it, and so the spans are cut off there.
func (b *backfill) queueDifferences(ctx context.Context, spans []*peer.Span, limit string, theirs map[string]uint64, onlyDeletes bool) error {
	for _, span := range spans {
		start, end := string(span.GetStart()), string(span.GetEnd())
		if limit != "" && start >= limit {
			continue
		} else if limit != "" && (end == "" || end > limit) {
			end = limit
		}
		err := b.walk(ctx, start, end, func(e kvstore.Entry) {
			if !onlyDeletes && theirs[e.Key] != replicatedFingerprint(e.Info.Generation) {
				b.enqueue(ctx, e.Key, e.Info.Size)
			}
			delete(theirs, e.Key)
		})
		if err != nil {
			return err
		}
	}
	// Only the learner has the keys that are left, so they go as deletes.
	for _, key := range slices.Sorted(maps.Keys(theirs)) {
		b.enqueue(ctx, key, 0)
	}
	return nil
}

// enqueue queues a key whose value has about that size, and sends the queue if it is full. The learner gets whatever the
// key has when its round comes.
func (b *backfill) enqueue(ctx context.Context, key string, size int64) {
	if !b.isRunning(b.m.PartitionOf(key)) {
		return
	}
	b.queue = append(b.queue, key)
	b.queuedBytes += size
	if len(b.queue) >= roundKeys || b.queuedBytes >= roundBytes {
		b.sendQueue(ctx)
	}
}

// sendQueue sends all queued keys. Those that find no memory are tried again one at a time, each after a pause.
func (b *backfill) sendQueue(ctx context.Context) {
	for keys := range slices.Chunk(b.queue, roundKeys) {
		for rest := b.sendRound(ctx, keys); len(rest) > 0; {
			b.env.Sleep(ctx, b.m.Lease/32)
			b.retries++
			if again := b.sendRound(ctx, rest[:1]); len(again) > 0 {
				continue
			}
			rest = rest[1:]
			// Once the retries are used up they stay so, and each further key that finds no memory fails at once.
			if b.retries < maxMemoryRetries {
				b.retries = 0
			}
		}
	}
	b.queue, b.queuedBytes = nil, 0
}

// sendRound sends keys as one round. If a key fails, its partition drops out of the backfill. But while retries are left,
// the keys that found no memory, at either end, are returned instead: writes that the round blocked may have had it.
func (b *backfill) sendRound(ctx context.Context, keys []string) (again []string) {
	locked := lockPartitions(b.nodeState, keys, b.m.PartitionOf, true)
	updates := make([]*update, len(keys))
	for i, key := range keys {
		number := b.m.PartitionOf(key)
		updates[i] = newUpdate(partitionEpoch{number, b.progress[number].epoch}, request.RoundBackfill, key, request.WriteID{})
		// The round would tell the learner that all earlier rounds are settled, which is so only while the partition is served.
		if s := &b.partitions[number]; s.serving.Load() != updates[i].epoch {
			s.progress.Store(nil)
		}
	}
	b.sender.sendCurrent(ctx, updates)
	var bytes int64
	for _, u := range updates {
		switch {
		case b.retries < maxMemoryRetries && errors.Is(u.err, kvstore.ErrFull):
			again = append(again, u.request.Key)
		case u.err != nil:
			b.partitions[u.number].progress.Store(nil)
		case u.pinned != nil:
			bytes += int64(len(u.request.Key)+len(u.pinned.Info.Meta)) + u.pinned.Info.Size
		default:
			bytes += int64(len(u.request.Key))
		}
	}
	b.unlockPartitions(locked)
	b.pace(len(keys)-len(again), bytes)
	return again
}
