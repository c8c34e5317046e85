package main

import (
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/kvstore"
)

func openQueue(t *testing.T, limit int) *queue {
	q, err := newQueue(limit)
	if err != nil {
		t.Fatal(err)
	}
	return q
}

func readable(q *queue, timeout int) bool {
	n, err := unix.Poll([]unix.PollFd{{Fd: int32(q.fd), Events: unix.POLLIN}}, timeout)
	return n == 1 || errors.Is(err, unix.EINTR) && readable(q, timeout)
}

func TestEveryCallCompletesOnceAndPanicsAreErrors(t *testing.T) {
	const calls = 2000
	q := openQueue(t, calls)
	defer q.close()
	var submitters sync.WaitGroup
	for tag := range uint64(calls) {
		submitters.Go(func() { _ = q.submit(tag, func(context.Context) error { panic("planted") }) })
	}
	seen := map[uint64]bool{}
	for len(seen) < calls && readable(q, 60_000) {
		for _, done := range q.collect(7) {
			if seen[done.tag] || !strings.Contains(done.err.Error(), "planted") {
				t.Fatalf("got %+v", done)
			}
			seen[done.tag] = true
		}
	}
	submitters.Wait()
	if len(seen) != calls || readable(q, 0) {
		t.Fatalf("%d calls completed, or the empty queue is readable", len(seen))
	}
}

func TestAQueueIsBoundedAndWaitsAtItsClose(t *testing.T) {
	q := openQueue(t, 2)
	var ended atomic.Int64
	block := func(ctx context.Context) error {
		<-ctx.Done()
		ended.Add(1)
		return ctx.Err()
	}
	for i, want := range []error{nil, parse.ErrInvalid, nil, parse.ErrInvalid, errQueueFull} {
		if err := q.submit(uint64(i/2), block); !errors.Is(err, want) {
			t.Fatalf("submit %d gave %v, want %v", i, err, want)
		}
	}
	q.cancel(1)
	if !readable(q, 60_000) {
		t.Fatal("the cancelled call did not complete")
	}
	if done := q.collect(2); len(done) != 1 || done[0].tag != 1 || !errors.Is(done[0].err, context.Canceled) {
		t.Fatalf("got %+v", done)
	}
	q.close()
	if ended.Load() != 2 || !errors.Is(q.submit(9, block), kvstore.ErrClosed) {
		t.Fatalf("%d calls have ended, or the closed queue took another", ended.Load())
	}
}
