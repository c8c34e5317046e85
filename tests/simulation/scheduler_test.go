package simulation

import (
	"container/heap"
	"iter"
	"math/rand/v2"
	"time"
)

// scheduler runs one task at a time, in simulated time.
type scheduler struct {
	random  *rand.Rand
	now     time.Duration
	events  events
	count   uint64
	running *task
	stops   map[*task]func()
	// unreliable is whether the network loses, delays and repeats messages.
	unreliable bool
	cut        map[[2]*host]bool
}

type event struct {
	at    time.Duration
	order uint64
	run   func()
}

type events []event

func (e events) Len() int      { return len(e) }
func (e events) Swap(i, j int) { e[i], e[j] = e[j], e[i] }
func (e events) Less(i, j int) bool {
	return e[i].at < e[j].at || e[i].at == e[j].at && e[i].order < e[j].order
}
func (e *events) Push(x any) { *e = append(*e, x.(event)) }
func (e *events) Pop() (last any) {
	last, *e = (*e)[len(*e)-1], (*e)[:len(*e)-1]
	return last
}

func (s *scheduler) after(d time.Duration, run func()) {
	s.count++
	heap.Push(&s.events, event{s.now + d, s.count, run})
}

// runFor runs the events that are due within d, in order.
func (s *scheduler) runFor(d time.Duration) {
	end := s.now + d
	for len(s.events) > 0 && s.events[0].at <= end {
		next := heap.Pop(&s.events).(event)
		s.now = next.at
		next.run()
	}
	s.now = end
}

func (s *scheduler) stopAll() {
	for _, stop := range s.stops {
		stop()
	}
}

func (s *scheduler) between(least, most time.Duration) time.Duration {
	return least + time.Duration(s.random.Int64N(int64(most-least)))
}

// host is a machine, with a clock that runs on while it is frozen.
type host struct {
	*scheduler
	rate     float64
	offset   time.Duration
	thawedAt time.Duration
	dead     bool
}

func (s *scheduler) newHost() *host {
	// Half the clocks are as wrong as the design allows.
	rate := []float64{0.96, 1.04, 1, 0.99}[s.random.IntN(4)]
	return &host{scheduler: s, rate: rate, offset: s.between(time.Second, time.Hour)}
}

func (h *host) Now() time.Duration { return h.offset + time.Duration(float64(h.now)*h.rate) }

// task is a coroutine on a host.
type task struct {
	host   *host
	resume func() (struct{}, bool)
	yield  func(struct{}) bool
	// waits counts the waits that have ended, so that each is ended once.
	waits uint64
}

type simulationOver struct{}

// start runs work as a new task. It makes no progress while its host is frozen, and none once that is dead.
func (h *host) start(work func()) {
	t := &task{host: h}
	t.resume, h.stops[t] = iter.Pull(func(yield func(struct{}) bool) {
		defer func() {
			if cause := recover(); cause != nil && cause != (simulationOver{}) {
				panic(cause)
			}
			delete(h.stops, t)
		}()
		t.yield = yield
		work()
	})
	h.after(0, t.waker())
}

// waker returns what ends the task's next wait.
func (t *task) waker() (wake func()) {
	wait, h := t.waits, t.host
	return func() {
		switch {
		case t.waits != wait || h.dead:
		case h.now < h.thawedAt:
			h.after(h.thawedAt-h.now+h.between(0, time.Millisecond), wake)
		default:
			t.waits++
			h.running = t
			t.resume()
		}
	}
}

// wait pauses the running task for so long by its host's clock, unless it is woken first.
func (h *host) wait(d time.Duration) {
	t := h.running
	h.after(time.Duration(float64(d)/h.rate), t.waker())
	if !t.yield(struct{}{}) {
		panic(simulationOver{})
	}
}

// mustNotWait runs a step in the running task, and panics if the step waits.
func (h *host) mustNotWait(step func()) {
	t := h.running
	before := t.waits
	step()
	if t.waits != before {
		panic("a step that must not wait has waited")
	}
}

// signal wakes a task that waits on it.
type signal struct {
	raised bool
	wake   func()
}

func (g *signal) raise(h *host) {
	g.raised = true
	if g.wake != nil {
		h.after(0, g.wake)
	}
}

func (g *signal) await(h *host, d time.Duration) (raised bool) {
	if !g.raised {
		g.wake = h.running.waker()
		h.wait(d)
	}
	raised, g.raised, g.wake = g.raised, false, nil
	return raised
}

// longestDelay is that of a message on an unreliable network.
const longestDelay = 3 * lease

// send runs work on another host, perhaps never, late, or twice.
func (h *host) send(to *host, repeatable bool, work func()) {
	copies, latest := 1, time.Millisecond
	if h.unreliable && h != to {
		switch n := h.random.IntN(200); {
		case n == 0:
			copies = 0
		case n < 6 && repeatable:
			copies, latest = 2, longestDelay
		case n < 8:
			latest = longestDelay
		case n < 30:
			latest = 50 * time.Millisecond
		}
	}
	for ; copies > 0 && !h.cut[[2]*host{h, to}]; copies-- {
		delay := h.between(0, latest)
		if copies == 2 {
			delay = 0
		}
		h.after(delay, func() { to.start(work) })
	}
}

// ask returns the first answer that comes back in time.
func ask[T any](from, to *host, timeout time.Duration, repeatable bool, work func() T) (answer T, answered bool) {
	var done signal
	from.send(to, repeatable, func() {
		result := work()
		to.send(from, false, func() {
			if !answered {
				answer, answered = result, true
				done.raise(from)
			}
		})
	})
	done.await(from, timeout)
	return answer, answered
}

// lock is a [replication.Lock] for tasks.
type lock struct {
	host *host
	held bool
}

func (l *lock) Lock() {
	for !l.TryLock() {
		l.host.wait(l.host.between(0, 20*time.Millisecond))
	}
}

func (l *lock) TryLock() bool {
	free := !l.held
	l.held = true
	return free
}

func (l *lock) Unlock() { l.held = false }
