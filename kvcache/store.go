package kvcache

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/remotedram/remotedram/internal/compound"
	"github.com/remotedram/remotedram/internal/protocol/block"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

const (
	// A store writes its blocks in batches, each of at most 1/batchDivisor of the cache's room. A batch makes room for all its
	// blocks before it commits any, so a larger one could evict the start of its own prompt.
	batchDivisor = 32
	// storePasses is how often a store looks for missing blocks. The second time is for those that were evicted during the first.
	storePasses = 2
)

// Store writes those of a prompt's blocks that are not there, marks all as used, and returns how many leading ones are there
// afterwards. Of a prompt that does not fit in the cache it keeps the start. An error says why there are not more.
//
// after is as for [Cache.Load]. If one of those blocks is missing, the others are stored all the same, since a server may have it
// itself, or may not need it.
func (c *Cache) Store(ctx context.Context, after [][]byte, blocks []Block) (count int, _ error) {
	ch, err := c.newChain(after, blocks)
	if err != nil || len(blocks) == 0 {
		return 0, err
	}
	s := &storing{Cache: c, chain: ch, written: make([]kvstore.Generation, len(blocks))}
	s.use.at = c.nodes.Clock().UnixNano()
	// A caller that stores prompts in parts would not send a last block again, so evicting that early would break the later parts.
	if len(after) > 0 {
		c.storesParts.Store(true)
	} else if !c.storesParts.Load() {
		s.use.end = len(blocks)
	}
	for pass, again := 0, true; pass < storePasses && again; pass++ {
		count, again, err = s.pass(ctx)
	}
	if err == nil || errors.Is(err, kvstore.ErrFull) || errors.Is(err, kvstore.ErrTooLarge) {
		s.deleteFrom(ctx, count)
	}
	c.reporter.countLater(request.BlockCounts{StoredBytes: s.sentBytes})
	c.reporter.flush()
	return count, err
}

// storing is the state of one call of [Cache.Store].
type storing struct {
	*Cache
	*chain
	use use
	// written has the generation of each block that this call has written, and zero for the others.
	written   []kvstore.Generation
	sentBytes uint64
	// raced is set once another client has written one of the blocks first.
	raced bool
}

// pass writes the blocks that are missing, and returns how many leading ones are there afterwards. It also reports whether a
// block that was there at first has gone meanwhile, so that another pass would help.
func (s *storing) pass(ctx context.Context) (count int, again bool, _ error) {
	found := s.lookUp(ctx, s.keys)
	defer found.recycle()
	if len(found.stats) == 0 {
		return 0, false, found.err
	}
	var missing []int
	for i := range found.stats {
		if !found.has(i, s.sizes[i]) {
			missing = append(missing, i)
		} else if s.written[i] == (kvstore.Generation{}) {
			s.use.reused = max(s.use.reused, len(s.earlier)+i+1)
		}
	}
	// The blocks that are there get their new priorities first, so that the writes do not evict them.
	s.markUsed(ctx, found.m, max(s.use.reused, len(s.earlier)))
	count, err := len(found.stats), found.err
	for len(missing) > 0 {
		batch := s.nextBatch(found.m, missing)
		missing = missing[len(batch):]
		end := len(found.stats)
		if len(missing) > 0 {
			end = missing[0]
		}
		if stored, failure := s.write(ctx, found, batch); failure != nil {
			count, err = stored, failure
			break
		}
		// If a block that this call has written is evicted already, then the cache had nothing lower left, and more would be in vain.
		if present, failure := s.countPresent(ctx, end); present < end {
			count, err = present, failure
			again = failure == nil && s.written[present] == kvstore.Generation{}
			break
		}
	}
	if s.raced {
		s.markUsed(ctx, found.m, len(s.earlier)+count)
	}
	return count, again, err
}

// markUsed raises the priorities of so many leading blocks of the whole prompt.
func (s *storing) markUsed(ctx context.Context, m *clustermap.Map, count int) {
	s.reporter.report(ctx, m, slices.Concat(s.earlier, s.keys)[:count], s.use)
}

// nextBatch returns the first of the missing blocks, at least one.
func (s *storing) nextBatch(m *clustermap.Map, missing []int) []int {
	limit := m.RoomFor(s.namespace) / batchDivisor
	for n, i := range missing {
		limit -= s.sizes[i]
		if limit < 0 {
			return missing[:max(n, 1)]
		}
	}
	return missing
}

// write puts a batch of blocks. If one fails, it returns that block's index and error.
func (s *storing) write(ctx context.Context, found *lookup, batch []int) (failed int, failure error) {
	keys := make([]string, len(batch))
	for n, i := range batch {
		keys[n] = s.keys[i]
	}
	// A write would wait for a failed backup until the cluster has dropped it.
	reachable, unreachable := s.outages.leadingReachable(found.m, keys, allReplicas)
	if unreachable != nil {
		failed, failure = batch[reachable], unreachable
	}
	writes := make([]compound.Write, reachable)
	var bytes int64
	for n := range writes {
		i := batch[n]
		writes[n] = compound.Write{Key: keys[n], Parts: s.blocks[i].Parts, Memory: s.blocks[i].Memory}
		writes[n].Options.Meta = block.AppendMeta(nil, s.use.priorityOf(len(s.earlier)+i))
		// A value of another size is replaced, since this cache could never load it.
		if found.stats[i].Err != nil {
			writes[n].Options.Condition = request.ConditionAbsent
		}
		bytes += s.sizes[i]
	}
	silence := s.outages.watch(ctx, transferOf(found.m, keys[:reachable], allReplicas, bytes), func(ctx context.Context) {
		_ = s.stored.Write(ctx, writes) // each write has its own error
	})
	for n, w := range slices.Backward(writes) {
		switch i := batch[n]; {
		case w.Err == nil:
			s.written[i] = w.Generation
			s.sentBytes += uint64(s.sizes[i])
		case errors.Is(w.Err, kvstore.ErrConflict):
			s.raced = true
		default:
			failed, failure = i, cmp.Or(silence, w.Err)
		}
	}
	return failed, failure
}

// countPresent returns how many leading blocks are there, of the first end.
func (s *storing) countPresent(ctx context.Context, end int) (int, error) {
	found := s.lookUp(ctx, s.keys[:end])
	defer found.recycle()
	return found.leadingOf(s.chain)
}

// deleteFrom deletes the blocks that this call has written from an index on. They follow a gap, so nobody could use them.
func (s *storing) deleteFrom(ctx context.Context, start int) {
	var deletes []compound.Write
	for i := start; i < len(s.written); i++ {
		if s.written[i] != (kvstore.Generation{}) {
			options := request.NewWriteOptions(kvstore.IfGeneration(s.written[i]))
			deletes = append(deletes, compound.Write{Key: s.keys[i], Options: options, Delete: true})
		}
	}
	if len(deletes) == 0 {
		return
	}
	bounded, cancel := s.exchange(ctx, len(deletes))
	defer cancel()
	_ = s.stored.Write(bounded, deletes) // a block that stays is evicted in its turn
}
