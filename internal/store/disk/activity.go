package disk

import (
	"sync"
	"time"
)

// activity watches one kind of work, to tell a disk that is slow from one that hangs: slow work finishes a step now and
// then.
type activity struct {
	// mu guards the rest.
	mu      sync.Mutex
	running int
	// moved is when a step last finished, or when the work began.
	moved time.Time
}

// begin records that a piece of work has begun, and returns the function that records its end.
func (a *activity) begin() (end func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.running == 0 {
		a.moved = time.Now()
	}
	a.running++
	return a.end
}

func (a *activity) end() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.running--
	a.moved = time.Now()
}

// advance records that a step of a long piece of work has finished.
func (a *activity) advance() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.moved = time.Now()
}

func (a *activity) stuck() time.Duration {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.running == 0 {
		return 0
	}
	return time.Since(a.moved)
}

// Stuck returns for how long some kind of work has been under way without finishing a step.
func (d *Disk) Stuck() time.Duration {
	return max(d.committing.stuck(), d.noting.stuck(), d.reading.stuck(), d.measuring.stuck(), d.intents.writing.stuck())
}
