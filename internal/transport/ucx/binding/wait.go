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

// use runs f on the worker, unless that is destroyed.
func (l *Link) use(f func() error) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.err != nil {
		return l.err
	}
	// Work that f posts may need progress that no event announces.
	defer l.interrupt()
	return f()
}

// poll drives the worker and reports whether the wait for ready is over. A
// failure destroys the worker first, so that no error leaves a transfer running.
func (l *Link) poll(ready func() bool) (over bool, err error) {
	if l.err != nil {
		return true, l.err
	}
	if l.c.failure == C.UCS_OK && !ready() && C.rd_progress(l.c) != 0 {
		l.interrupt()
	}
	if l.c.failure == C.UCS_ERR_INVALID_PARAM {
		l.destroy(statusError("garbage in a UCX message", l.c.failure))
	} else if l.c.failure != C.UCS_OK {
		l.destroy(fmt.Errorf("%w: %w", transport.ErrPeerGone, statusError("UCX", l.c.failure)))
	}
	return l.err != nil || ready(), l.err
}

// await drives the worker until ready, which runs under the lock, is true.
func (l *Link) await(ctx context.Context, ready func() bool) (err error) {
	over := l.spinner.Spin(func() (over bool) {
		l.mu.Lock()
		defer l.mu.Unlock()
		over, err = l.poll(ready)
		return over
	})
	for !over {
		if err := ctx.Err(); err != nil {
			return err
		}
		l.mu.Lock()
		if over, err = l.poll(ready); !over {
			l.sleep(ctx)
		}
		l.mu.Unlock()
	}
	return err
}

// sleep lets go of the lock until something may have changed. One waiter sleeps
// on the worker's events, and the others on that one.
func (l *Link) sleep(ctx context.Context) {
	if woken := l.woken; woken != nil {
		l.mu.Unlock()
		select {
		case <-woken:
		case <-ctx.Done():
		}
		l.mu.Lock()
		return
	}
	// Some devices raise no event for what completed just before arming, so look once more.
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

// interrupt makes sleepers look again. It is called with the lock held.
func (l *Link) interrupt() {
	if l.woken != nil {
		l.wakeSleeper()
	}
}

func (l *Link) wakeSleeper() { _ = l.events.SetReadDeadline(time.Unix(0, 1)) }
