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

// Group is one rank's part in a group. It takes one call at a time, but Close may interrupt that.
type Group struct {
	name       string
	size, rank int
	options    options
	scratch    *scratch
	roster     roster
	window     *window

	// ended ends with the first failure at any rank, or with Close. Its cause says which.
	ended context.Context
	end   context.CancelCauseFunc
	// stopRenewing is set once the rank has a key.
	stopRenewing        func()
	watchers, farewells sync.WaitGroup
	failOnce, closeOnce sync.Once

	// busy is held during a call.
	busy     sync.Mutex
	failure  error
	exchange exchange
	plans    map[shape]plan
}

// maxPlans bounds those that a group remembers.
const maxPlans = 256

// Join returns once all size ranks have joined the group of this name. Its keys start with name + "/.group/". A name can be
// used again once its group has ended or crashed. Without a deadline in ctx, Join waits ten minutes. c must outlive the group.
func Join(ctx context.Context, c *client.Client, name string, size, rank int, opts ...Option) (*Group, error) {
	g := &Group{name: name, size: size, rank: rank, options: options{scratch: 5 << 20, liveness: 10 * time.Second}, plans: map[shape]plan{}}
	for _, apply := range opts {
		apply(&g.options)
	}
	if err := g.options.check(name, size, rank); err != nil {
		return nil, fmt.Errorf("%w: %w", parse.ErrInvalid, err)
	}
	if _, bounded := ctx.Deadline(); !bounded {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, joinTime)
		defer cancel()
	}
	g.scratch = newScratch(c, g.options.liveness)
	g.ended, g.end = context.WithCancelCause(context.Background())
	if err := g.join(ctx); err != nil {
		go g.Close() // which could outlast the deadline
		return nil, fmt.Errorf("join the group %.200q: %w", name, err)
	}
	return g, nil
}

func (g *Group) join(ctx context.Context) (err error) {
	if g.rank == 0 {
		err = g.lead(ctx)
	} else {
		err = g.follow(ctx)
	}
	if err != nil {
		return err
	}
	l := layout{ranks: g.size, together: g.roster.Together, slotBytes: g.roster.SlotBytes}
	var m medium = g.window
	if l.together {
		l.slotBytes = g.window.slotBytes
	} else {
		g.window.close()
		m, err = newKeyed(g.scratch, g.folder(), g.rank, l)
	}
	if g.window = nil; err != nil {
		g.fail(err)
		return err
	}
	g.exchange = exchange{layout: l, rank: g.rank, ended: g.ended, medium: m, shapes: make([]shape, g.size)}
	g.scratch.onLoss(g.fail)
	g.watchers.Go(g.watchForFailure)
	if g.size > 1 {
		g.watchers.Go(g.watchNeighbour)
	}
	// After this, all have seen the roster, and rank 0 may replace it.
	return g.Barrier(ctx)
}

// renewEvery starts to renew the rank's keys until the group ends, or changes the pace.
func (g *Group) renewEvery(liveness time.Duration) {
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

// Rank returns that of this process.
func (g *Group) Rank() int { return g.rank }

// Size returns the number of ranks.
func (g *Group) Size() int { return g.size }

// run ends the group if the caller has found the call to be wrong, since the others could not tell its next from this one.
func (g *Group) run(ctx context.Context, c *call, wrong error) error {
	if !g.busy.TryLock() {
		return fmt.Errorf("%w: the group is in another call, or is being closed", parse.ErrInvalid)
	}
	defer g.busy.Unlock()
	if g.failure != nil {
		return g.failure
	} else if c.reduces() && (c.reduction < Sum || c.reduction > Max) {
		wrong = fmt.Errorf("%v is not Sum, Product, Min or Max", c.reduction)
	}
	err := cmp.Or(context.Cause(g.ended), ctx.Err())
	if wrong != nil {
		err = fmt.Errorf("%w: %w", parse.ErrInvalid, wrong)
	} else if err == nil {
		x := &g.exchange
		x.ctx, x.call, x.plan = ctx, c, g.planFor(c.shape)
		err = x.runs[c.op](x)
		x.ctx, x.call = nil, nil
		clear(x.parts[:cap(x.parts)])
	}
	if g.failure = err; err != nil {
		g.fail(err)
	}
	return err
}

func (g *Group) planFor(s shape) plan {
	p, known := g.plans[s]
	if !known {
		a := g.options.algorithm
		if a == nil || a.runs[s.op] == nil {
			a = selectAlgorithm(s, g.exchange.layout)
		}
		p = a.plan(s, g.exchange.layout)
		if p.algorithm = a; len(g.plans) == maxPlans {
			clear(g.plans)
		}
		g.plans[s] = p
	}
	return p
}

var errClosed = fmt.Errorf("the group is %w", kvstore.ErrClosed)

// Close leaves the group, and waits for no other rank. Their calls so far still complete, and later ones fail. It may be repeated.
func (g *Group) Close() error {
	g.closeOnce.Do(func() {
		if !g.busy.TryLock() {
			g.fail(errClosed)
			g.busy.Lock()
		}
		defer g.busy.Unlock()
		if g.exchange.medium != nil {
			g.fail(hasLeft(g.rank))
		}
		g.end(errClosed)
		if g.watchers.Wait(); g.stopRenewing != nil {
			g.stopRenewing()
			g.farewells.Wait()
			g.depart()
		}
		if g.window.close(); g.exchange.medium != nil {
			g.exchange.medium.close()
		}
		g.failure = errClosed
	})
	return nil
}
