package collective

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/remotedram/remotedram/kvstore"
)

// farewellTime bounds each of the writes by which a rank ends its part.
const farewellTime = 5 * time.Second

func (g *Group) failureKey() string { return g.folder() + "failure" }

// fail ends the group. The first rank to do so tells the others why. A rank that has completed a call may
// do so at once: all have then signalled every step of that call, and so complete it too.
func (g *Group) fail(err error) {
	g.failOnce.Do(func() {
		if g.ended.Err() != nil {
			return
		}
		g.end(err)
		g.farewells.Go(func() {
			ctx, cancel := context.WithTimeout(context.Background(), farewellTime)
			defer cancel()
			// If this is lost, the others find that the rank has left, or that it no longer renews its key.
			_, _ = g.scratch.store.Put(ctx, g.failureKey(), encode(noticeOf(g.rank, err)), kvstore.IfAbsent(), kvstore.Pinned(), kvstore.TTL(3*g.roster.Liveness))
		})
	})
}

func hasLeft(rank int) error { return &RankError{Ranks: []int{rank}, what: "left the group"} }

// watch calls changed with each state of a key, until the group ends. It ends the group if
// the store stays out of reach, since nothing else would tell a rank in a window of another's death.
func (g *Group) watch(key string, changed func(info kvstore.Info, found bool) error) {
	info, err := g.scratch.store.Stat(g.ended, key)
	for failingSince := (time.Time{}); g.ended.Err() == nil; {
		if err == nil || errors.Is(err, kvstore.ErrNotFound) {
			if err = changed(info, err == nil); err == nil {
				failingSince = time.Time{}
				info, err = g.scratch.store.Wait(g.ended, key, info.Generation)
				continue
			}
		}
		if failingSince.IsZero() {
			failingSince = time.Now()
		}
		if errors.Is(err, kvstore.ErrClosed) || time.Since(failingSince) > g.roster.Liveness {
			g.fail(fmt.Errorf("watch the other ranks: %w", err))
		}
		select {
		case <-time.After(g.roster.Liveness / 10):
		case <-g.ended.Done():
		}
		info, err = g.scratch.store.Stat(g.ended, key)
	}
}

func (g *Group) watchForFailure() {
	g.watch(g.failureKey(), func(_ kvstore.Info, found bool) error {
		if !found {
			return nil
		}
		var n notice
		text, _, err := g.scratch.store.Get(g.ended, g.failureKey())
		if err == nil {
			if err = json.Unmarshal(text, &n); err == nil {
				g.end(n.err())
			}
		}
		return err
	})
}

// watchNeighbour looks after the next rank, so that every rank is watched once.
func (g *Group) watchNeighbour() {
	next := (g.rank + 1) % g.size
	g.watch(g.memberKey(next), func(info kvstore.Info, found bool) error {
		if !found {
			g.fail(&RankError{Ranks: []int{next}, what: fmt.Sprintf("died, was silent for %v, or had its key lost", g.roster.Liveness)})
		} else if memberOf(info).Left {
			g.fail(hasLeft(next))
		}
		return nil
	})
}

// depart says that this rank reads nothing more. The last to do so takes the run's keys along.
func (g *Group) depart() {
	ctx, cancel := context.WithTimeout(context.Background(), farewellTime)
	defer cancel()
	// A rank that cannot leave in good order lets its key go, and so counts as dead.
	if g.exchange.medium == nil {
		_ = g.scratch.put(ctx, g.quitterKey(g.rank), nil, nil, 3*g.roster.Liveness) // or else it counts as one that never came
		g.scratch.remove(ctx, g.memberKey(g.rank))
		return
	} else if g.failure != nil {
		return
	}
	if g.scratch.put(ctx, g.memberKey(g.rank), nil, encode(member{Version: version, Size: g.size, Left: true}), 3*g.roster.Liveness) != nil {
		return
	}
	members, err := g.members(ctx)
	if err == nil && !slices.ContainsFunc(members, func(m kvstore.Read) bool { return !memberOf(m.Info).Left }) {
		folder := g.folder()
		_ = g.scratch.store.DeleteRange(ctx, folder, folder[:len(folder)-1]+"0")
	}
}
