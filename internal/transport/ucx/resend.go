//go:build ucx

package ucx

import (
	"slices"
	"time"
)

// Sending messages again. When a rail fails, each end repeats what the other may lack: the client its unanswered requests, and
// the node each slot's latest reply.
//
// A NIC takes seconds to give up on a dead link, which is longer than a backup may take to answer. So a client whose request
// stays unanswered also moves its home to the next rail, and repeats its requests there. That does no harm if the rail or
// the node was only slow.

// firstSilence is how long a request may stay unanswered before it is repeated. Each further wait is twice as long.
const firstSilence = 200 * time.Millisecond

// watchLocked starts a timer, which moves home if any request that has been sent by now is still unanswered after limit. The
// timer renews itself for as long as there are requests under way.
func (l *link) watchLocked(limit time.Duration) {
	l.watching = true
	last := l.last
	time.AfterFunc(limit, func() {
		if l.leaveSilentHome(last, limit) {
			l.sendAgain()
		}
	})
}

// leaveSilentHome moves home, and reports true, if a request up to the number last is unanswered.
func (l *link) leaveSilentHome(last uint64, limit time.Duration) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.watching = false
	awaitedUpTo := func(number uint64) bool {
		return slices.ContainsFunc(l.slots[:], func(s slot) bool { return s.awaited && s.number <= number })
	}
	usable := l.usableRails()
	switch {
	case usable.count() < 2 || !awaitedUpTo(l.last):
		return false
	case !awaitedUpTo(last):
		l.watchLocked(firstSilence)
		return false
	}
	l.home = usable.after(l.home)
	l.watchLocked(2 * limit)
	return true
}

// announceFailures tells the peer which rails have failed, even if there is no other message for it.
func (l *link) announceFailures() {
	l.mu.Lock()
	h, ok := l.headerLocked(0)
	l.mu.Unlock()
	if ok {
		h.number = 0
		l.rails[h.rail].endpoint.Send(h.encode(l.secret), nil)
	}
}

// sendAgain repeats every message that a rail may have lost.
func (l *link) sendAgain() {
	for index := range l.slots {
		l.sendSlotAgain(index)
	}
}

func (l *link) sendSlotAgain(index int) {
	l.mu.Lock()
	body := l.slots[index].sent
	h, ok := l.headerLocked(index)
	l.mu.Unlock()
	if ok && body != nil {
		l.rails[h.rail].endpoint.Send(h.encode(l.secret), body)
	}
}
