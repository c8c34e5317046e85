package collective

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/kvstore"
)

// Failure detection
//
// A call must not wait for ever for a rank that is gone, so every rank watches two keys in the background:
//
//   - The failure key. The first rank that fails or leaves writes the reason there, which ends the group everywhere.
//   - The member key of the next rank, in a ring. That key expires if its rank dies or stops for the liveness. The
//     watcher then fails the group, and the other ranks learn of it through the failure key.
//
// The ring also covers a failure notice that is lost: a rank whose group has ended stops renewing its member key, so
// the failure still spreads, one rank at a time.

// leaveTimeout bounds the write of a failure notice, and also the writes with which a rank leaves the group.
const leaveTimeout = 5 * time.Second

func (g *Group) failureKey() string { return g.keyPrefix() + "failure" }

// fail ends the group with err, and tells the other ranks in the background. It does nothing if the group has ended.
//
// A rank may call it right after it has completed a call, without making that call fail elsewhere. By then every rank
// has signalled every step of the call, and a wait checks the signals once more after the group has ended.
func (g *Group) fail(err error) {
	g.failOnce.Do(func() {
		if g.ended.Err() != nil {
			return
		}
		g.end(err)
		g.announcing.Go(func() {
			ctx, cancel := context.WithTimeout(context.Background(), leaveTimeout)
			defer cancel()
			// If this write fails, the other ranks learn from the member key instead.
			_, _ = g.client.Put(ctx, g.failureKey(), encodeJSON(newFailureNotice(g.rank, err)), kvstore.IfAbsent(), kvstore.Pinned(), kvstore.TTL(3*g.roster.Liveness))
		})
	})
}

func rankLeftError(rank int) error { return &RankError{Ranks: []int{rank}, what: "left the group"} }

// watch calls changed with the current state of a key and then after each change, until the group ends. An error from
// the store or from changed is retried. If the errors last for the liveness, watch fails the group: ranks in a window
// do not use the store for their calls, and would otherwise never notice that another rank has died.
func (g *Group) watch(key string, changed func(info kvstore.Info, found bool) error) {
	var failingSince time.Time
	info, err := g.client.Stat(g.ended, key)
	for g.ended.Err() == nil {
		if err == nil || errors.Is(err, kvstore.ErrNotFound) {
			err = changed(info, err == nil)
		}
		if err == nil {
			failingSince = time.Time{}
			info, err = g.client.Wait(g.ended, key, info.Generation)
			continue
		}
		if failingSince.IsZero() {
			failingSince = time.Now()
		}
		if errors.Is(err, kvstore.ErrClosed) || time.Since(failingSince) > g.roster.Liveness {
			g.fail(fmt.Errorf("watch the other ranks: %w", err))
		}
		_ = retry.Sleep(g.ended, g.roster.Liveness/10) // the loop's condition sees the end of the group
		info, err = g.client.Stat(g.ended, key)
	}
}

// watchFailureKey ends the group once any rank has written a failure notice.
func (g *Group) watchFailureKey() {
	g.watch(g.failureKey(), func(_ kvstore.Info, found bool) error {
		if !found {
			return nil
		}
		text, _, err := g.client.Get(g.ended, g.failureKey())
		if err != nil {
			return err
		}
		var n failureNotice
		if err := json.Unmarshal(text, &n); err != nil {
			return err
		}
		g.end(n.err())
		return nil
	})
}

// watchNextRank fails the group once the next rank in the ring has died or left.
func (g *Group) watchNextRank() {
	next := (g.rank + 1) % g.size
	g.watch(g.memberKey(next), func(info kvstore.Info, found bool) error {
		if !found {
			g.fail(&RankError{Ranks: []int{next}, what: fmt.Sprintf("died, was silent for %v, or had its key lost", g.roster.Liveness)})
		} else if memberOf(info).Left {
			g.fail(rankLeftError(next))
		}
		return nil
	})
}

// leaveLocked records in the store that this rank will read nothing more. The last rank to do so deletes the keys of the
// incarnation. Errors are ignored, because every key expires in the end. It needs callMu.
func (g *Group) leaveLocked() {
	ctx, cancel := context.WithTimeout(context.Background(), leaveTimeout)
	defer cancel()
	if !g.joined() {
		_ = g.scratch.put(ctx, g.gaveUpKey(g.rank), nil, nil, 3*g.roster.Liveness)
		g.scratch.remove(ctx, g.memberKey(g.rank))
		return
	}
	if g.failure != nil {
		// After a failed call the rank lets its member key expire, and so counts as dead.
		return
	}
	if err := g.scratch.put(ctx, g.memberKey(g.rank), nil, encodeJSON(member{Version: version, Size: g.size, Left: true}), 3*g.roster.Liveness); err != nil {
		return
	}
	members, err := statAll(ctx, g.client, g.size, g.memberKey)
	if err == nil && !slices.ContainsFunc(members, func(m kvstore.Read) bool { return !memberOf(m.Info).Left }) {
		_ = g.client.DeleteRange(ctx, g.keyPrefix(), kvstore.PrefixEnd(g.keyPrefix()))
	}
}
