//go:build ucx

package binding

// #include "link.h"
import "C"

import (
	"context"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/internal/transport"
)

// Progress and waiting. A UCX worker does nothing by itself: messages arrive and operations complete only while
// someone calls ucp_worker_progress. Here every goroutine that waits on a link does so, under the link's lock, and
// thereby also completes the work of the others. A waiter goes through these steps:
//
//  1. It spins briefly. Each turn takes the lock, drives the worker, and checks the waiter's condition.
//  2. If no one sleeps on the worker yet, it arms the worker and sleeps on the event descriptor, through Go's poller.
//  3. Otherwise it sleeps on Link.woken, which that first sleeper closes when it wakes.
//
// The first sleeper is woken by an event, by its context, or by any goroutine that posts work or makes progress. The
// last is needed because such a goroutine may consume the event that a sleeper was waiting for. After each wake-up,
// all waiters check their conditions again.
//
// This relies on the device raising events. On Amazon's EFA the descriptor never wakes, so a sleeper would hang.

// withWorker runs f under the lock, unless the worker has been destroyed.
func (l *Link) withWorker(f func() error) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.err != nil {
		return l.err
	}
	// Work that f posts may need progress that no event announces.
	defer l.interruptLocked()
	return f()
}

// pollLocked drives the worker, and reports whether the wait is over because ready is true or the link has failed. On a
// failure it destroys the worker first, so that no caller sees an error while a transfer is still running.
func (l *Link) pollLocked(ready func() bool) (done bool, err error) {
	if l.err != nil {
		return true, l.err
	}
	if l.c.failure == C.UCS_OK && !ready() && C.rd_progress(l.c) != 0 {
		l.interruptLocked()
	}
	if l.c.failure == C.UCS_ERR_INVALID_PARAM {
		l.destroyLocked(statusError("garbage in a UCX message", l.c.failure))
	} else if l.c.failure != C.UCS_OK {
		l.destroyLocked(fmt.Errorf("%w: %w", transport.ErrPeerGone, statusError("UCX", l.c.failure)))
	}
	return l.err != nil || ready(), l.err
}

// await drives the worker until ready is true, the link fails, or ctx ends. ready runs under the lock, which the caller
// must not hold.
func (l *Link) await(ctx context.Context, ready func() bool) (err error) {
	done := l.spinner.Spin(func() (done bool) {
		l.mu.Lock()
		defer l.mu.Unlock()
		done, err = l.pollLocked(ready)
		return done
	})
	for !done {
		if err := ctx.Err(); err != nil {
			return err
		}
		l.mu.Lock()
		done, err = l.pollLocked(ready)
		if !done {
			l.sleepUnlocking(ctx)
		}
		l.mu.Unlock()
	}
	return err
}

// sleepUnlocking sleeps until something may have changed. It is called with the lock held, releases it while it
// sleeps, and takes it again before it returns.
func (l *Link) sleepUnlocking(ctx context.Context) {
	if woken := l.woken; woken != nil {
		l.mu.Unlock()
		select {
		case <-woken:
		case <-ctx.Done():
		}
		l.mu.Lock()
		return
	}
	// Arming fails if events are pending. Some devices raise no event for work that completed just before the arming,
	// so drive the worker once more.
	if C.ucp_worker_arm(l.c.worker) != C.UCS_OK || C.rd_progress(l.c) != 0 {
		return
	}
	l.woken = make(chan struct{})
	_ = l.events.SetReadDeadline(time.Time{})
	l.mu.Unlock()

	stop := context.AfterFunc(ctx, l.wakeSleeper)
	if raw, err := l.events.SyscallConn(); err == nil {
		_ = raw.Read(func(fd uintptr) bool { return transport.Poll(fd, unix.POLLIN) })
	}
	stop()

	l.mu.Lock()
	close(l.woken)
	l.woken = nil
}

// interruptLocked makes all sleeping waiters check their conditions again.
func (l *Link) interruptLocked() {
	if l.woken != nil {
		l.wakeSleeper()
	}
}

// wakeSleeper ends the sleep on events, by setting a read deadline in the past. It needs no lock.
func (l *Link) wakeSleeper() { _ = l.events.SetReadDeadline(time.Unix(0, 1)) }
