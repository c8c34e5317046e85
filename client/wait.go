package client

import (
	"context"
	"errors"
	"time"

	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// Wait blocks until key's generation is not seen, and then returns what [Client.Stat] does. So with the zero
// generation it waits for the key to exist, and with another it returns [kvstore.ErrNotFound] if the key is deleted
// or expires. Of several quick changes it may see only the last, and a key that comes and goes it may miss.
//
// The node tells the client, which does not poll. A wait lasts through failovers, moves and restarts, and like any
// call fails with [kvstore.ErrUnavailable] once the key's node has been out of reach for 10 s.
func (c *Client) Wait(ctx context.Context, key string, seen kvstore.Generation) (kvstore.Info, error) {
	// The result always comes from a stat, so a wait is as linearizable as that. A watch only says when to look again.
	var pause time.Duration
	pauses := retry.NewBackoff(minPause, maxPause)
	for {
		info, err := c.Stat(ctx, key)
		if err != nil && !errors.Is(err, kvstore.ErrNotFound) || !request.SameWrite(info.Generation, seen) {
			return info, err
		}
		_ = retry.Sleep(ctx, pause) // the watch or the next stat reports the end of ctx
		r, began := c.router.current.Load(), time.Now()
		err = r.onPrimary(ctx, r.partitionOf(key), func(s *nodeconn.Session) error { return s.Watch(ctx, key, seen, r.replaced) })
		if c.fallback.takes(err) {
			return c.fallback.wait(ctx, key, seen)
		}
		if err != nil && !mayPassWithNewMap(err) {
			return kvstore.Info{}, err
		}
		// A node that no longer serves the key ends each watch at once. Only such short watches are followed by a pause.
		pause = pauses.NextBackOff()
		if time.Since(began) > maxPause {
			pause = 0
			pauses.Reset()
		}
	}
}
