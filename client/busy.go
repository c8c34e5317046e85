package client

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// A node refuses a write as busy if the memory that it needs is taken only for a while. Such a
// write has had no effect, and the client repeats it. It holds no memory on any node between its
// tries, because the writes that are in its way may be waiting for just that memory.

const (
	// busyPatience is how long a write waits while none of the client's waiting writes gets through.
	busyPatience = time.Minute
	// The pause before a try is random, so that clients that were in each other's way do not
	// meet again. Its bound doubles from one of these to the other.
	minBusyPause, maxBusyPause = 4 * time.Millisecond, 256 * time.Millisecond
	// maxWithdrawn is the most bytes of one stream or reservation that the client takes back
	// into its own memory. A larger one keeps its room on the node while it waits.
	maxWithdrawn = 256 << 20
)

func isBusy(err error) bool { return err != nil && errors.Is(err, request.ErrBusy) }

// backlog orders the tries of a client's writes that were refused as busy.
type backlog struct {
	// turn is full during a try, so that these writes do not get in each other's way again.
	turn chan struct{}
	// admitted counts the tries that succeeded.
	admitted atomic.Uint64
}

// retryBusy repeats a call that has returned err, for as long as it is refused as busy.
func (c *Client) retryBusy(ctx context.Context, err error, try func() error) error {
	admitted, since := c.backlog.admitted.Load(), time.Now()
	for pause := minBusyPause; isBusy(err); pause = min(2*pause, maxBusyPause) {
		if latest := c.backlog.admitted.Load(); latest != admitted {
			admitted, since = latest, time.Now()
		}
		if time.Since(since) > busyPatience {
			return err
		}
		interruption := c.awaitTurn(ctx, rand.N(pause))
		if interruption != nil {
			return fmt.Errorf("%w: %w", err, interruption)
		}
		err = try()
		<-c.backlog.turn
		if err == nil {
			c.backlog.admitted.Add(1)
		}
	}
	return err
}

// awaitTurn pauses, and then takes the backlog's turn, unless it returns an error.
func (c *Client) awaitTurn(ctx context.Context, pause time.Duration) error {
	var turn chan<- struct{}
	paused := time.After(pause)
	for {
		select {
		case <-paused:
			turn = c.backlog.turn
		case turn <- struct{}{}:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		case <-c.alive.Done():
			return kvstore.ErrClosed
		}
	}
}

// writeAlone gives the only write of a slice its result, and waits while its nodes are busy.
// It returns an error that cut the write short, as [Client.write] does.
func (c *Client) writeAlone(ctx context.Context, only []write) error {
	w := &only[0]
	failure := c.write(ctx, only, nil)
	if !isBusy(w.err) {
		return failure
	}
	w.err = c.retryBusy(ctx, w.err, func() error {
		w.done = false
		failure = c.write(ctx, only, nil)
		return w.err
	})
	return failure
}

// withdraw returns the first size bytes of a room whose latest request was refused as
// busy. It ends the room, whatever the result.
func (r *room) withdraw(ctx context.Context, size int64) ([]byte, error) {
	defer r.abort(ctx)
	value := make([]byte, size)
	err := r.session.Transfer(ctx, nodeconn.FromNode, []nodeconn.Extent{{RemoteBuffer: r.RemoteBuffer, Buf: value}})
	return value, err
}

// commitLater finishes a commit that was refused as busy.
func (r *room) commitLater(ctx context.Context, size int64, refusal error) (generation kvstore.Generation, err error) {
	c := r.client
	if size > maxWithdrawn {
		err = c.retryBusy(ctx, refusal, func() (err error) {
			generation, err = r.tryCommit(ctx, size)
			return err
		})
		return generation, err
	}
	value, err := r.withdraw(ctx, size)
	if err != nil {
		return generation, err
	}
	err = c.retryBusy(ctx, refusal, func() error {
		put := []write{newPut(r.key, r.terms, value)}
		_ = c.write(ctx, put, nil) // the error is in the result
		generation = put[0].generation
		return put[0].err
	})
	return generation, err
}

// enlargeLater makes room for a stream's first end bytes, after its growth was refused as busy.
func (w *Writer) enlargeLater(end int64, refusal error) error {
	if w.sent > maxWithdrawn {
		return w.client.retryBusy(w.ctx, refusal, func() error { return w.enlarge(end) })
	}
	sent, err := w.room.withdraw(w.ctx, w.sent)
	if err != nil {
		return err
	}
	w.room = room{}
	err = w.enlarge(end)
	if err != nil {
		return err
	}
	return w.room.write(w.ctx, sent, nil, 0)
}
