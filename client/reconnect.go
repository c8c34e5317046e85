package client

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/remotedram/remotedram/kvstore"
)

const (
	// reconnectTime is how long a call waits for a node that is gone, unless its context ends first.
	reconnectTime = 10 * time.Second
	// A failed attempt pauses, twice as long as the one before, within these bounds.
	minPause, maxPause = 5 * time.Millisecond, 200 * time.Millisecond
	// maxSessionsPerCall bounds how often a call starts over because its session was lost.
	maxSessionsPerCall = 3
)

// attempt is one try at a new session. All waiting calls share it and it outlives
// them, so calls whose deadlines are shorter than a connect still get one in the end.
type attempt struct {
	// done is closed once the other fields are set.
	done  chan struct{}
	err   error
	pause time.Duration
}

func (a *attempt) over() bool {
	select {
	case <-a.done:
		return true
	default:
		return false
	}
}

// session returns a live session, which the caller must release.
func (c *Client) session(ctx context.Context) (*session, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if s := c.current.Load(); s.acquire() {
		return s, nil
	}
	failure := errors.New("the node did not answer")
	for giveUp := time.After(reconnectTime); c.alive.Err() == nil; {
		a := c.reconnect()
		select {
		case <-a.done:
		case <-giveUp:
			return nil, fmt.Errorf("%w: %w", kvstore.ErrUnavailable, failure)
		case <-ctx.Done():
			return nil, fmt.Errorf("%w: %w: %w", kvstore.ErrUnavailable, failure, ctx.Err())
		}
		if s := c.current.Load(); s.acquire() {
			return s, nil
		}
		if a.err != nil {
			failure = a.err
		}
	}
	return nil, kvstore.ErrClosed
}

// reconnect returns the attempt that is under way, and starts one if none is.
func (c *Client) reconnect() *attempt {
	c.mu.Lock()
	defer c.mu.Unlock()
	last := c.attempt
	if last != nil && !last.over() {
		return last
	}
	a := &attempt{done: make(chan struct{})}
	if c.alive.Err() != nil || c.current.Load().alive.Err() == nil {
		close(a.done)
		return a
	}
	c.attempt = a
	go func() {
		defer close(a.done)
		var s *session
		if s, a.err = c.connect(c.alive); a.err == nil {
			c.current.Store(s)
			return
		}
		if a.pause = minPause; last != nil {
			a.pause = min(max(2*last.pause, minPause), maxPause)
		}
		select {
		case <-time.After(a.pause):
		case <-c.alive.Done():
		}
	}()
	return a
}

// withSession runs try, and again on a new session if its own was lost. So try
// must skip whatever may have been applied already.
func (c *Client) withSession(ctx context.Context, try func(*session) error) error {
	for tries := 1; ; tries++ {
		s, err := c.session(ctx)
		if err != nil {
			return err
		}
		err = try(s)
		s.release()
		if err == nil || !isLost(err) || tries == maxSessionsPerCall {
			return err
		}
	}
}
