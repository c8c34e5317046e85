package node

import (
	"container/list"
	"context"
	"net"
	"sync"
	"time"

	"github.com/remotedram/remotedram/internal/base/parallel"
)

// A connection may be idle in a full lobby for lobbyGrace before it has to make room. A caller that finds it closed
// connects again. Before its first call it has newcomerGrace, because a client on a busy host may be slow to start,
// and takes a new connection that is closed for a failure.
const (
	lobbyGrace    = time.Second
	newcomerGrace = 5 * time.Second
)

// lobby bounds the connections that no other share of the [budget] covers: those that have not yet shown whose they
// are, and those of short calls. When it is full, new connections wait in the kernel's backlog, where they take no
// descriptor, and one that has been idle for too long is closed. So a crowd delays a node or an operator, but
// does not shut them out, and each client in it still gets an answer.
type lobby struct {
	limit int
	// changed wakes a waiter when a seat has become free or idle.
	changed chan struct{}

	// mu guards these, and the counts of every seat.
	mu    sync.Mutex
	taken int
	// Each *seat that is counted and has no call under way is in one of these, oldest first.
	// Those that have never had a call are newcomers.
	idle, newcomers list.List
}

func newLobby(limit int) *lobby { return &lobby{limit: limit, changed: make(chan struct{}, 1)} }

// seat is a connection that came in through the lobby. Closing it frees its place.
type seat struct {
	net.Conn
	lobby *lobby

	// The seat is counted while covers is 0. Each other share that pays for it adds 1, and so does closing it.
	covers, calls int
	hasCalled     bool
	graceEnds     time.Time
	idleEntry     *list.Element

	// mu guards the connection's lasting move to another share.
	mu      sync.Mutex
	settled bool
	refund  func()
}

// enter waits for room for a new connection. If ctx ends first, it closes the connection and returns nil.
func (l *lobby) enter(ctx context.Context, conn net.Conn) *seat {
	s := &seat{Conn: conn, lobby: l}
	for {
		entered, oldest, wait := l.tryEnter(s)
		if entered {
			return s
		}
		if wait <= 0 {
			_ = oldest.Close()
			continue
		}
		select {
		case <-l.changed:
		case <-time.After(wait):
		case <-ctx.Done():
			_ = conn.Close()
			return nil
		}
	}
}

// tryEnter gives s a place if there is one. Otherwise it says how long to wait, or if not at all, which seat to close.
func (l *lobby) tryEnter(s *seat) (entered bool, oldest *seat, wait time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.taken < l.limit {
		s.countLocked()
		return true, nil, 0
	}
	wait = lobbyGrace
	for _, front := range []*list.Element{l.idle.Front(), l.newcomers.Front()} {
		if front == nil {
			continue
		}
		candidate := front.Value.(*seat)
		left := time.Until(candidate.graceEnds)
		if left < wait {
			oldest, wait = candidate, left
		}
	}
	return false, oldest, wait
}

// queueLocked returns the list that the seat is in while it is idle, and how long it may be.
func (s *seat) queueLocked() (*list.List, time.Duration) {
	if s.hasCalled {
		return &s.lobby.idle, lobbyGrace
	}
	return &s.lobby.newcomers, newcomerGrace
}

func (s *seat) countLocked() {
	if s.covers > 0 {
		return
	}
	s.lobby.taken++
	if s.calls == 0 {
		queue, grace := s.queueLocked()
		s.graceEnds = time.Now().Add(grace)
		s.idleEntry = queue.PushBack(s)
	}
}

func (s *seat) uncountLocked() {
	if s.covers > 0 {
		return
	}
	s.lobby.taken--
	if s.calls == 0 {
		queue, _ := s.queueLocked()
		queue.Remove(s.idleEntry)
	}
}

// add changes one of the seat's counts, and the lobby with it.
func (s *seat) add(count *int, delta int) {
	l := s.lobby
	l.mu.Lock()
	defer l.mu.Unlock()
	s.uncountLocked()
	*count += delta
	s.hasCalled = true
	s.countLocked()
	parallel.Wake(l.changed)
}

// use keeps the connection from being closed to make room, until done is called.
func (s *seat) use() (done func()) {
	s.add(&s.calls, 1)
	return func() { s.add(&s.calls, -1) }
}

// cover takes the connection out of the lobby while a session pays for it, until done is called.
func (s *seat) cover() (done func()) {
	s.add(&s.covers, 1)
	return func() { s.add(&s.covers, -1) }
}

// promote takes the connection out of the lobby for good, unless pay fails. pay is not called if the connection is
// out for good already. Its refund, if not nil, is called when the connection closes.
func (s *seat) promote(pay func() (refund func(), err error)) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.settled {
		return nil
	}
	refund, err := pay()
	if err != nil {
		return err
	}
	s.settled, s.refund = true, refund
	s.add(&s.covers, 1)
	return nil
}

// release takes the connection out of the lobby for good, at no charge.
func (s *seat) release() {
	_ = s.promote(func() (func(), error) { return nil, nil }) // Only a charge can fail.
}

// Close may be repeated.
func (s *seat) Close() error {
	err := s.Conn.Close()
	s.release()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.refund != nil {
		s.refund()
		s.refund = nil
	}
	return err
}
