package collective

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/kvstore"
)

// Group is one rank's membership of a group. It runs one call at a time, and a second, concurrent call fails. Close
// may be called from any goroutine, and interrupts a running call.
type Group struct {
	name       string
	size, rank int
	options    options
	client     *client.Client
	scratch    *scratch
	// roster is the roster that this rank has registered in. It does not change after the join.
	roster roster
	// window is the shared memory that this rank has attached while it joins, or nil. Once the roster is closed, the
	// window either becomes the exchange's medium or is released.
	window *window

	// ended is cancelled by the first failure at any rank, or by Close. Its cause is the error that later calls return.
	ended context.Context
	end   context.CancelCauseFunc
	// stopRenewing stops the renewal of the rank's keys, and waits for it. It is nil until the rank has registered.
	stopRenewing func()
	// watchers counts the goroutines that detect failures, and announcing the goroutine that writes a failure notice.
	watchers, announcing sync.WaitGroup
	failOnce, closeOnce  sync.Once

	// callMu is held throughout a call, and guards the fields below.
	callMu sync.Mutex
	// failure is the error of the first call that failed. Every later call returns it.
	failure error
	// exchange has a nil medium until the join has chosen one.
	exchange exchange
	plans    map[shape]plan
}

// maxPlans bounds the cache of plans. A full cache is emptied.
const maxPlans = 256

// Join returns once all size ranks have joined the group of this name. The group's keys start with name + "/.group/".
// A name can be used again once its group has ended or crashed. If ctx has no deadline, Join waits for at most ten
// minutes. c must outlive the group.
func Join(ctx context.Context, c *client.Client, name string, size, rank int, opts ...Option) (*Group, error) {
	g := &Group{name: name, size: size, rank: rank, client: c, options: defaultOptions, plans: map[shape]plan{}}
	for _, apply := range opts {
		apply(&g.options)
	}
	if err := g.options.check(name, size, rank); err != nil {
		return nil, fmt.Errorf("%w: %w", parse.ErrInvalid, err)
	}
	if _, bounded := ctx.Deadline(); !bounded {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, defaultJoinTimeout)
		defer cancel()
	}
	g.scratch = newScratch(c, g.options.liveness, g.fail)
	g.ended, g.end = context.WithCancelCause(context.Background())
	if err := g.join(ctx); err != nil {
		// Close writes to the store, which could take until after the caller's deadline.
		go g.Close()
		return nil, fmt.Errorf("join the group %.200q: %w", name, err)
	}
	return g, nil
}

// join agrees on a roster with the other ranks, sets up the medium that the roster chose, and starts to watch for
// failures.
func (g *Group) join(ctx context.Context) (err error) {
	if g.rank == 0 {
		err = g.leadJoin(ctx)
	} else {
		err = g.joinRoster(ctx)
	}
	if err != nil {
		return err
	}
	l := layout{ranks: g.size, sharedMemory: g.roster.SharedMemory, slotBytes: g.roster.SlotBytes}
	var m medium = g.window
	if l.sharedMemory {
		l.slotBytes = g.window.slotBytes
	} else {
		g.window.close()
		m, err = newKeyMedium(g.scratch, g.keyPrefix(), g.rank, l)
	}
	g.window = nil
	if err != nil {
		g.fail(err)
		return err
	}
	g.exchange = exchange{layout: l, rank: g.rank, ended: g.ended, medium: m, shapes: make([]shape, g.size)}
	g.scratch.joined.Store(true)
	g.watchers.Go(g.watchFailureKey)
	if g.size > 1 {
		g.watchers.Go(g.watchNextRank)
	}
	// Without this barrier, rank 0 could close the group and open a new roster before a slow rank has read this one.
	return g.Barrier(ctx)
}

// startRenewing renews the rank's keys in the background until the group ends. It replaces any earlier renewal, because
// each roster that the rank registers in may have a different liveness.
func (g *Group) startRenewing(liveness time.Duration) {
	if g.stopRenewing != nil {
		g.stopRenewing()
	}
	ctx, cancel := context.WithCancel(g.ended)
	var renewing sync.WaitGroup
	g.scratch.liveness = liveness
	renewing.Go(func() { g.scratch.keepAlive(ctx, liveness/10) })
	g.stopRenewing = func() {
		cancel()
		renewing.Wait()
	}
}

// Rank returns the rank of this process.
func (g *Group) Rank() int { return g.rank }

// Size returns the number of ranks.
func (g *Group) Size() int { return g.size }

// run runs one call, and ends the group if the call fails. argErr is what the caller found wrong with the arguments,
// or nil. Wrong arguments end the group too: otherwise the other ranks would match this rank's next call with their
// current one.
func (g *Group) run(ctx context.Context, c *call, argErr error) error {
	if !g.callMu.TryLock() {
		return fmt.Errorf("%w: the group is in another call, or is being closed", parse.ErrInvalid)
	}
	defer g.callMu.Unlock()
	if g.failure != nil {
		return g.failure
	}
	if c.reduces() && (c.reduction < Sum || c.reduction > Max) {
		argErr = fmt.Errorf("%v is not Sum, Product, Min or Max", c.reduction)
	}
	g.failure = cmp.Or(context.Cause(g.ended), ctx.Err())
	if argErr != nil {
		g.failure = fmt.Errorf("%w: %w", parse.ErrInvalid, argErr)
	} else if g.failure == nil {
		g.failure = g.exchange.run(ctx, c, g.planLocked(c.shape))
	}
	if g.failure != nil {
		g.fail(g.failure)
	}
	return g.failure
}

// planLocked returns the algorithm and plan for calls of shape s, from the cache if possible. It needs callMu.
func (g *Group) planLocked(s shape) plan {
	if p, cached := g.plans[s]; cached {
		return p
	}
	p := planFor(s, g.exchange.layout)
	if len(g.plans) == maxPlans {
		clear(g.plans)
	}
	g.plans[s] = p
	return p
}

var errGroupClosed = fmt.Errorf("the group is %w", kvstore.ErrClosed)

// Close leaves the group, without waiting for any other rank. The calls that this rank has completed still complete at
// the other ranks, and their later calls fail. Close may be called more than once.
func (g *Group) Close() error {
	g.closeOnce.Do(func() {
		if !g.callMu.TryLock() {
			// A call is running. Ending the group makes it return.
			g.fail(errGroupClosed)
			g.callMu.Lock()
		}
		defer g.callMu.Unlock()
		if g.joined() {
			g.fail(rankLeftError(g.rank))
		}
		g.end(errGroupClosed)
		g.watchers.Wait()
		if g.stopRenewing != nil {
			// The last rank to leave deletes the group's keys, so this rank's other writes must be over first.
			g.stopRenewing()
			g.announcing.Wait()
			g.leaveLocked()
		}
		g.window.close()
		if g.joined() {
			g.exchange.medium.close()
		}
		g.failure = errGroupClosed
	})
	return nil
}

// joined reports whether the join got as far as setting up a medium.
func (g *Group) joined() bool { return g.exchange.medium != nil }
