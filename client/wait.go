package client

import (
	"context"
	"errors"
	"time"

	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/kvstore"
)

// Wait blocks until key's generation is not seen, and then returns what [Client.Stat] does. So with the zero
// generation it waits for the key to exist, and with another it returns [kvstore.ErrNotFound] if the key is deleted
// or expires. Of several quick changes it may see only the last, and a key that comes and goes it may miss.
//
// The node tells the client, which does not poll. A wait lasts through failovers, moves and restarts, and like any
// call fails with [kvstore.ErrUnavailable] once the key's node has been out of reach for 10 s.
func (c *Client) Wait(ctx context.Context, key string, seen kvstore.Generation) (kvstore.Info, error) {
	for pause := time.Duration(0); ; {
		info, err := c.Stat(ctx, key)
		if err != nil && !errors.Is(err, kvstore.ErrNotFound) || info.Generation != seen {
			return info, err
		}
		// A node that no longer serves the key answers at once, each time.
		select {
		case <-time.After(pause):
		case <-ctx.Done():
		}
		r, began := c.routes.Load(), time.Now()
		err = r.onPrimary(ctx, r.partitionOf(key), func(s *nodeconn.Session) error { return s.Watch(ctx, key, seen, r.replaced) })
		if err != nil && !nodeconn.IsRetryable(err) && !errors.Is(err, errLost) {
			return kvstore.Info{}, err
		}
		if pause = min(2*pause+minPause, maxPause); time.Since(began) > maxPause {
			pause = 0
		}
	}
}
