package transport

import (
	"sync/atomic"
	"time"
)

// A process is crowded while it has more calls or busy links than it may have spinning waiters. A spin then mostly takes a
// processor from work that is ready, in this process or in its peer's, even if it ends with success. Sleeping costs little then,
// since one wake-up serves many calls.

// crowdedFor is how long one sign of a crowd counts.
const crowdedFor = time.Millisecond

var (
	started = time.Now()
	// crowdedUntil is a time since started, or 0.
	crowdedUntil atomic.Int64
	// callsUnderWay counts the calls of all connections.
	callsUnderWay atomic.Int64
	// busyLinks counts the links that have had work in busyPeriod, which numbers the spans of crowdedFor since started. A count
	// may get lost as a period begins, which does a heuristic no harm.
	busyLinks, busyPeriod atomic.Int64
	// copies counts the goroutines between BeginCopy and EndCopy.
	copies atomic.Int32
)

// noteCrowd mostly only reads crowdedUntil, which all processors share.
func noteCrowd() {
	if until := int64(time.Since(started) + crowdedFor); until > crowdedUntil.Load()+int64(crowdedFor/4) {
		crowdedUntil.Store(until)
	}
}

// Crowded reports whether the process is crowded. It reads no clock unless that has lately been so.
func Crowded() bool {
	until := crowdedUntil.Load()
	if until != 0 && int64(time.Since(started)) >= until {
		crowdedUntil.CompareAndSwap(until, 0)
		return false
	}
	return until != 0
}

// BeginCall counts a call until [EndCall].
func BeginCall() {
	if callsUnderWay.Add(1) > int64(maxSpinning) {
		noteCrowd()
	}
}

// EndCall undoes [BeginCall].
func EndCall() { callsUnderWay.Add(-1) }

// BeginCopy counts a goroutine that keeps a processor busy while a client does too, until [EndCopy]. It takes the place of a
// spinning link.
func BeginCopy() { copies.Add(1) }

// EndCopy undoes [BeginCopy].
func EndCopy() { copies.Add(-1) }

// Copying reports whether such goroutines leave no link a processor to spin on.
func Copying() bool { return copies.Load() >= max(maxSpinning, 1) }

// LinkLoad tells from one link's work whether its node is crowded. One goroutine uses it at a time.
type LinkLoad struct {
	// frames counts the link's frames since it last waited.
	frames int
	// period is the latest in which the link has been counted as busy.
	period int64
}

// CountFrame counts a frame that the link has handled.
func (l *LinkLoad) CountFrame() { l.frames++ }

// ShouldSpin is for a link that is about to wait. It notes a crowd if many frames have come at once, or if many links are busy.
// It reports whether a processor is to spare.
func (l *LinkLoad) ShouldSpin() bool {
	if l.frames > 0 {
		busy := l.countAsBusy(int64(time.Since(started)/crowdedFor) + 1)
		if l.frames > int(maxSpinning) || busy > int64(maxSpinning) {
			noteCrowd()
		}
		l.frames = 0
	}
	return !Crowded() && !Copying()
}

// countAsBusy counts the link once in a period, and returns that period's count so far.
func (l *LinkLoad) countAsBusy(period int64) (busy int64) {
	if l.period == period {
		return busyLinks.Load()
	}
	l.period = period
	if busyPeriod.Swap(period) != period {
		busyLinks.Store(0)
	}
	return busyLinks.Add(1)
}

// SpinUnlessCrowded is [Spinner.Spin], except that it calls ready only once while the process is crowded.
func (s *Spinner) SpinUnlessCrowded(ready func() bool) bool {
	if Crowded() {
		return ready()
	}
	return s.Spin(ready)
}
