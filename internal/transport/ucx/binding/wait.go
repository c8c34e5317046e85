//go:build ucx

package binding

// #include "worker.h"
import "C"

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/transport"
)

// Progress and waiting. A UCX worker does nothing by itself: messages arrive and reads end only while someone polls it.
// Whoever polls also does the work of the worker's other sessions, and wakes just those for which something has happened.
//
// A goroutine that waits for something first spins, polling the worker itself, so a quick answer costs no wake-up. Then it
// blocks on a channel of its own, and leaves the polling to the worker's driver, which is a goroutine. When the driver
// finds nothing to do, it rests in one of three ways:
//
//   - While waiters do the polling, it naps. Arming the device would make each of their operations raise an interrupt.
//   - Otherwise it arms the device, and sleeps on the worker's event descriptor. One wake-up then serves all sessions.
//   - If the device raises no events, as Amazon's EFA does not, it pauses for a time that grows while the worker is idle.
//
// When the driver may have woken a waiter, it yields. The waiter then goes on at once on the driver's thread, and does not
// wait for another thread to wake up.

const (
	napTime = time.Millisecond
	// A polled worker pauses for 1/idleShare of the time for which it has been idle, within these limits.
	idleShare, minPause, maxPause = 8, 20 * time.Microsecond, time.Millisecond
)

// driver is the state of a worker's goroutine.
type driver struct {
	// A sleep on events ends when the armed worker has work to do. wake ends a nap.
	events  *sleeper
	wake    chan struct{}
	running sync.WaitGroup
	// These count the goroutines in each stage of [Await].
	spinning, blocked atomic.Int32
	napping           atomic.Bool

	// Worker.mu guards the fields below.
	armed bool
	// used is whether another goroutine has started or done work since the driver last looked.
	used bool
}

// Await waits until ready returns true or ctx ends. Whatever makes ready true must then wake signal, which has a buffer of
// one. workers are those from which that is expected.
func Await(ctx context.Context, spinner *transport.Spinner, workers []*Worker, signal <-chan struct{}, ready func() bool) error {
	if ready() || spin(spinner, workers, ready) {
		return nil
	}
	for _, w := range workers {
		w.blocked.Add(1)
		w.endNap()
	}
	defer func() {
		for _, w := range workers {
			w.blocked.Add(-1)
		}
	}()
	for !ready() {
		select {
		case <-signal:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// spin polls the workers for a short time, and reports whether ready has become true.
func spin(spinner *transport.Spinner, workers []*Worker, ready func() bool) bool {
	for _, w := range workers {
		w.spinning.Add(1)
	}
	done := spinner.Spin(func() bool {
		for _, w := range workers {
			w.tryPoll()
		}
		return ready()
	})
	for _, w := range workers {
		w.spinning.Add(-1)
		if w.blocked.Load() > 0 {
			w.endNap()
		}
	}
	return done
}

// tryPoll polls the worker, unless another goroutine is using it.
func (w *Worker) tryPoll() {
	if !w.mu.TryLock() {
		return
	}
	defer w.mu.Unlock()
	if w.err != nil {
		return
	}
	if worked, _ := w.pollLocked(); worked {
		w.settleLocked()
	}
}

// pollLocked reports whether there was anything to do, and whether any event has been handled.
func (w *Worker) pollLocked() (worked, handled bool) {
	worked = C.rd_progress(w.c) != 0
	return worked, w.dispatchLocked()
}

// settleLocked follows work that may need further progress.
func (w *Worker) settleLocked() {
	w.dispatchLocked()
	w.alertDriverLocked()
}

// alertDriverLocked has the driver look again, for work that no event would announce.
func (w *Worker) alertDriverLocked() {
	w.used = true
	if w.armed {
		w.wakeLocked()
	}
}

// wakeLocked ends the driver's sleep on the descriptor.
func (w *Worker) wakeLocked() {
	w.armed = false
	w.events.interrupt()
}

func (w *Worker) endNap() {
	if w.napping.Load() {
		parallel.Wake(w.wake)
	}
}

// rest is what the driver does between two polls.
type rest int

const (
	noRest rest = iota
	yield
	nap
	sleep
	pause
	stop
)

// drive is the driver. It ends when the worker is destroyed.
func (w *Worker) drive() {
	defer w.events.close()
	timer := time.NewTimer(napTime)
	for lastBusy := time.Now(); ; {
		switch w.step() {
		case stop:
			return
		case pause:
			// Go's own timers would round this up to a millisecond.
			length := unix.NsecToTimespec(int64(min(max(time.Since(lastBusy)/idleShare, minPause), maxPause)))
			_ = unix.Nanosleep(&length, nil) // A signal only shortens it.
			continue
		case sleep:
			w.events.sleep()
		case nap:
			timer.Reset(napTime)
			select {
			case <-w.wake:
			case <-timer.C:
			}
		case yield:
			runtime.Gosched()
		case noRest:
		}
		lastBusy = time.Now()
	}
}

// step polls the worker once, and prepares the rest that should follow.
func (w *Worker) step() rest {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.armed = false
	w.napping.Store(false)
	if w.err != nil {
		return stop
	}
	if worked, handled := w.pollLocked(); worked {
		return w.restAfterWork(handled)
	}
	used := w.used
	w.used = false
	// This is set before the counts are read, so a waiter that changes them afterwards knows to end the nap.
	w.napping.Store(true)
	if w.spinning.Load() > 0 || used && w.blocked.Load() == 0 {
		return nap
	}
	w.napping.Store(false)
	switch {
	case w.quirks.Polled && used:
		return noRest
	case w.quirks.Polled:
		return pause
	}
	// Arming fails if events are pending. Some devices raise no event for work that ended just before the arming, so poll
	// once more.
	status := C.ucp_worker_arm(w.c.handle)
	if worked, handled := w.pollLocked(); worked || status != C.UCS_OK {
		return w.restAfterWork(handled)
	}
	w.armed = true
	w.events.prepare()
	return sleep
}

// restAfterWork returns the rest that follows a poll which had something to do. Only a handled event can have woken a waiter.
func (w *Worker) restAfterWork(handled bool) rest {
	if handled && w.blocked.Load() > 0 {
		return yield
	}
	return noRest
}
