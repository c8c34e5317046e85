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

// fail ends the group. The first rank to do so tells the others why.
func (g *Group) fail(err error) {
	if g.ended.Err() != nil {
		return
	}
	g.end(err)
	g.farewells.Go(func() {
		ctx, cancel := context.WithTimeout(context.Background(), farewellTime)
		defer cancel()
		// If this is lost, the others find that the rank has left, or has died.
		_, _ = g.scratch.store.Put(ctx, g.failureKey(), encode(noticeOf(g.rank, err)), kvstore.IfAbsent(), kvstore.Pinned(), kvstore.TTL(3*g.roster.Liveness))
	})
}

// watch calls changed with each state of a key, until that returns true or the group ends. It outlasts any outage, since
// ranks that share a window need no store.
func (g *Group) watch(key string, changed func(info kvstore.Info, found bool) (done bool)) {
	info, err := g.scratch.store.Stat(g.ended, key)
	for g.ended.Err() == nil && !errors.Is(err, kvstore.ErrClosed) {
		if err != nil && !errors.Is(err, kvstore.ErrNotFound) {
			select {
			case <-time.After(time.Second):
			case <-g.ended.Done():
			}
			info, err = g.scratch.store.Stat(g.ended, key)
		} else if changed(info, err == nil) {
			return
		} else {
			info, err = g.scratch.store.Wait(g.ended, key, info.Generation)
		}
	}
}

func (g *Group) watchForFailure() {
	g.watch(g.failureKey(), func(_ kvstore.Info, found bool) bool {
		var n notice
		if found {
			if text, _, err := g.scratch.store.Get(g.ended, g.failureKey()); err != nil || json.Unmarshal(text, &n) != nil {
				n = notice{Ranks: []int{g.rank}, Text: "could not read why another rank has ended the group"}
			}
			g.end(n.err())
		}
		return found
	})
}

// watchNeighbour looks after the next rank, so that every rank is watched once.
func (g *Group) watchNeighbour() {
	next := (g.rank + 1) % g.size
	g.watch(g.memberKey(next), func(info kvstore.Info, found bool) bool {
		if !found {
			g.fail(&RankError{Ranks: []int{next}, what: fmt.Sprintf("died, was silent for %v, or had its key lost", g.roster.Liveness)})
		}
		return !found || memberOf(info).Left
	})
}

// depart tells the others that this rank has left. The last to do so takes the run's keys along.
func (g *Group) depart() {
	ctx, cancel := context.WithTimeout(context.Background(), farewellTime)
	defer cancel()
	// A rank that cannot leave in good order lets its key go, and so counts as dead.
	if g.exchange.ctx = ctx; g.exchange.medium == nil {
		g.scratch.remove(ctx, g.memberKey(g.rank))
		return
	} else if g.failure != nil || g.exchange.signal(shape{op: leave}) != nil {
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
