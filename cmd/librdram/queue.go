package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/kvstore"
)

var errQueueFull = errors.New("queue is full")

// completion is the result of one submitted call, with the tag that C gave it.
type completion struct {
	tag uint64
	err error
}

// queue runs calls in the background, each in a goroutine, and keeps their results until C collects them. Its eventfd
// is readable exactly while done is not empty, so that C can wait for results in its own event loop.
type queue struct {
	fd, limit int
	running   sync.WaitGroup

	mu sync.Mutex
	// pending has the cancel function of each call, by tag, from submit until collect. It is nil once the queue is
	// closed.
	pending map[uint64]context.CancelFunc
	// done has the calls that have completed and have not been collected, oldest first.
	done []completion
}

// newQueue returns an empty queue that takes up to limit calls. A call counts until it has been collected.
func newQueue(limit int) (*queue, error) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, fmt.Errorf("make an eventfd: %w", err)
	}
	return &queue{fd: fd, limit: limit, pending: map[uint64]context.CancelFunc{}}, nil
}

// submit starts a call. The tag stays in use until the call's completion has been collected.
func (q *queue) submit(tag uint64, call func(context.Context) error) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case q.pending == nil:
		return kvstore.ErrClosed
	case q.pending[tag] != nil:
		return invalid("tag %d is in the queue already", tag)
	case len(q.pending) >= q.limit:
		return fmt.Errorf("%w: it holds %d calls; collect some", errQueueFull, q.limit)
	}
	ctx, cancel := context.WithCancel(context.Background())
	q.pending[tag] = cancel
	q.running.Go(func() {
		defer cancel()
		q.complete(completion{tag, catchPanic(func() error { return call(ctx) })})
	})
	return nil
}

// complete keeps the result of a call for collect, or drops it if the queue is closed. Only the first result in done
// writes to the eventfd, and only the collect that empties done reads it. Both hold mu, so the counter is always 0 or 1.
func (q *queue) complete(c completion) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.pending == nil {
		return
	}
	q.done = append(q.done, c)
	if len(q.done) == 1 {
		_, _ = unix.Write(q.fd, binary.NativeEndian.AppendUint64(nil, 1)) // the counter was 0, so it cannot overflow
	}
}

// cancel asks a call to stop, and does not wait for it. The call still completes and must be collected. An unknown tag is
// ignored.
func (q *queue) cancel(tag uint64) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if cancel := q.pending[tag]; cancel != nil {
		cancel()
	}
}

// collect removes and returns up to limit completions, without waiting.
func (q *queue) collect(limit int) []completion {
	q.mu.Lock()
	defer q.mu.Unlock()
	taken := q.done[:min(limit, len(q.done))]
	q.done = q.done[len(taken):]
	if len(taken) > 0 && len(q.done) == 0 {
		_, _ = unix.Read(q.fd, make([]byte, 8)) // the counter is 1, so this succeeds
	}
	for _, c := range taken {
		delete(q.pending, c.tag)
	}
	return taken
}

// close cancels all calls and drops their completions. It waits for the calls to return, so that none touches the
// caller's buffers afterwards.
func (q *queue) close() {
	q.mu.Lock()
	for _, cancel := range q.pending {
		cancel()
	}
	q.pending, q.done = nil, nil
	q.mu.Unlock()
	q.running.Wait()
	_ = unix.Close(q.fd)
}
