package compound

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// Node is what a [Collector] needs of the node that it runs in.
type Node interface {
	// Owners returns the owners of the node's pieces and pages, each with a number that changes whenever those do. It may
	// stop returning an owner once it has reported that owner's last change.
	Owners() map[string]uint64
	// Shortages returns a count that rises whenever the node lacks room, and so refuses a request or evicts a value.
	Shortages() uint64
	// List returns a page of the hidden keys that the node is the primary of.
	List(context.Context, kvstore.Query) (kvstore.Page, error)
}

// Collector frees the garbage that no client has: the pieces of dead writers, and of values that have expired, been evicted,
// or been kept for a reader. Each node sweeps only its own keys, so no node has to be chosen for an owner.
//
// A pass costs one stat for each owner. It sweeps an owner only if that, its keys on the node or the leases that spared
// them have changed since its last sweep.
type Collector struct {
	// staged and retained are the sums of the last pass.
	staged, retained atomic.Uint64
	// These are only for the goroutine of Run.
	owners   map[string]*ownerState
	schedule schedule
}

// ownerState is what a collector remembers of an owner.
type ownerState struct {
	// changes is the latest number from [Node.Owners], and present says whether the last call had the owner.
	changes uint64
	present bool
	// current says that last was found at those changes.
	current bool
	last    swept
}

// After a pass the collector rests restFactor times as long as that took, within busyRest and maxRest. It rests for idleRest
// while the node has no hidden keys.
const (
	restFactor                  = 20
	busyRest, idleRest, maxRest = 500 * time.Millisecond, time.Second, 10 * time.Second
)

// Uncommitted returns the bytes that the last pass has spared only for writers, and only for readers.
func (c *Collector) Uncommitted() (staged, retained uint64) {
	return c.staged.Load(), c.retained.Load()
}

// Run collects until ctx ends. It calls connect only while the node has hidden keys.
func (c *Collector) Run(ctx context.Context, node Node, connect func(context.Context) (Store, error), logger *slog.Logger) {
	c.owners = map[string]*ownerState{}
	for rest := idleRest; retry.Sleep(ctx, rest) == nil; {
		began := time.Now()
		c.notice(node.Owners())
		c.schedule.observe(began, c.isSettled(), node.Shortages())
		rest = idleRest
		if len(c.owners) > 0 && c.schedule.isDue(began) {
			c.schedule.begin(began)
			if s, err := connect(ctx); err == nil {
				complete := c.pass(ctx, s, node, logger)
				c.schedule.end(complete)
			}
			rest = min(max(restFactor*time.Since(began), busyRest), maxRest)
		}
		c.sumUp()
	}
}

// notice takes in what has changed on the node.
func (c *Collector) notice(changes map[string]uint64) {
	for owner, state := range c.owners {
		_, state.present = changes[owner]
	}
	for owner, number := range changes {
		state := c.owners[owner]
		if state == nil {
			state = &ownerState{present: true}
			c.owners[owner] = state
		}
		state.current, state.changes = state.current && state.changes == number, number
	}
}

// isSettled reports whether a pass could find garbage only if an owner has changed on another node.
func (c *Collector) isSettled() bool {
	for _, state := range c.owners {
		if !state.current || state.last.spared {
			return false
		}
	}
	return true
}

// sumUp publishes the totals, and forgets the owners that are gone and have been dealt with.
func (c *Collector) sumUp() {
	var staged, retained uint64
	for owner, state := range c.owners {
		if !state.present && state.current {
			delete(c.owners, owner)
			continue
		}
		staged, retained = staged+state.last.staged, retained+state.last.retained
	}
	c.staged.Store(staged)
	c.retained.Store(retained)
}

// pass looks at all owners, in random order. It ends early if a node is out of reach, since each owner could wait for that. It
// reports whether it has learned the state of every owner.
func (c *Collector) pass(ctx context.Context, s Store, node Node, logger *slog.Logger) (complete bool) {
	complete = true
	for owners := range slices.Chunk(slices.Collect(maps.Keys(c.owners)), request.MaxWritesPerCall) {
		stats := make([]Read, len(owners))
		for i, owner := range owners {
			stats[i] = Read{Key: owner, Options: resident, InfoOnly: true}
		}
		_ = s.Read(ctx, stats) // Each has its own error.
		for _, stat := range stats {
			if stat.Err != nil && !errors.Is(stat.Err, kvstore.ErrNotFound) {
				complete = false
				continue
			}
			c.schedule.noteExpiry(stat.Info.Expires)
			err := c.owners[stat.Key].examine(ctx, s, node, stat.Key, stat.Info)
			if errors.Is(err, kvstore.ErrUnavailable) || errors.Is(err, kvstore.ErrClosed) || ctx.Err() != nil {
				return false
			} else if err != nil {
				logger.Warn("the pieces of a key cannot be collected", "key", stat.Key, "error", err)
			}
		}
	}
	return complete
}

// sweepTimeout bounds the sweep of one owner, which may wait for a disk.
const sweepTimeout = time.Minute

// examine sweeps an owner if anything has changed. stored describes its value, and is zero if it has none.
func (state *ownerState) examine(ctx context.Context, s Store, node Node, owner string, stored kvstore.Info) (err error) {
	ctx, cancel := context.WithTimeout(ctx, sweepTimeout)
	defer cancel()
	if state.current && (state.last.generation == nil || *state.last.generation == stored.Generation) {
		if !state.last.spared {
			return nil
		} else if leases, err := leasesOf(ctx, s, owner); err != nil || maps.Equal(leases, state.last.leases) {
			return err
		}
	}
	state.current = false
	if err := dropIfEvicted(ctx, s, owner, stored); err != nil {
		return err
	}
	state.last, err = sweep(ctx, s, owner, func(q kvstore.Query) (kvstore.Page, error) { return node.List(ctx, q) })
	state.current = err == nil
	return err
}

// dropIfEvicted drops a striped value that a cache has evicted any piece of, so that the other pieces do not stay in vain.
func dropIfEvicted(ctx context.Context, s Store, owner string, stored kvstore.Info) error {
	hidden.Describe(&stored)
	if !stored.Striped || !isCached(ctx, s, owner) {
		return nil
	}
	f, err := Find(ctx, s, owner)
	if errors.Is(err, kvstore.ErrNotFound) {
		return nil
	} else if err != nil {
		return err
	}
	err = ReadPieces(ctx, s, f.Layout.AppendStats(nil, owner, request.ReadOptions{}))
	if errors.Is(err, ErrPieceGone) {
		return f.drop(ctx)
	}
	return err
}
