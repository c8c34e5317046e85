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
	// callsUnderWay counts the calls of all connections, and linkWaits the waits of all links.
	callsUnderWay, linkWaits atomic.Int64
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

// BeginCopy counts a goroutine that will keep a processor busy while a client does too, until [EndCopy]. It takes the place of a
// spinning link.
func BeginCopy() { copies.Add(1) }

// EndCopy undoes [BeginCopy].
func EndCopy() { copies.Add(-1) }

// LinkLoad tells from one link's work whether its node is crowded. One goroutine uses it at a time.
type LinkLoad struct {
	// frames counts the link's frames since it last waited, and lastWait is the number of that wait among those of all links.
	frames   int
	lastWait int64
}

// CountFrame counts a frame that the link has handled.
func (l *LinkLoad) CountFrame() { l.frames++ }

// ShouldSpin is for a link that is about to wait. It notes a crowd if many frames have come at once, or if many other links
// have had work since this one last had. It reports whether a processor is to spare.
func (l *LinkLoad) ShouldSpin() bool {
	if l.frames > 0 {
		wait := linkWaits.Add(1)
		// A few busy links take their turns at random, so a gap must be well above their number.
		othersBetween := wait - l.lastWait - 1
		if l.frames > int(maxSpinning) || othersBetween > 4*int64(maxSpinning-1) {
			noteCrowd()
		}
		l.frames, l.lastWait = 0, wait
	}
	return !Crowded() && copies.Load() < max(maxSpinning, 1)
}

// SpinUnlessCrowded is [Spinner.Spin], except that it calls ready only once while the process is crowded.
func (s *Spinner) SpinUnlessCrowded(ready func() bool) bool {
	if Crowded() {
		return ready()
	}
	return s.Spin(ready)
}
