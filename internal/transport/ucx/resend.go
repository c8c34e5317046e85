//go:build ucx

package ucx

import "time"

// Sending messages again. When a rail fails, each end repeats what the other may lack: the client its unanswered requests, and
// the node each slot's latest reply.
//
// A NIC takes seconds to give up on a dead link, which is longer than a backup may take to answer. So a client also repeats a
// request that stays unanswered, on one further rail after another. The rail that brings the reply becomes its home. That does
// no harm if the node was only slow.

// silenceTime is how often a client looks for unanswered requests, while it has any.
const silenceTime = 200 * time.Millisecond

// watchLocked starts a timer, which repeats those of the requests so far that are then unanswered.
func (l *link) watchLocked() {
	l.watching = true
	last := l.last
	time.AfterFunc(silenceTime, func() { l.repeatUnanswered(last) })
}

// repeatUnanswered sends each unanswered request up to the number last on a rail that has not had it. It watches again if
// there is any request for which such a rail was left.
func (l *link) repeatUnanswered(last uint64) {
	var headers []header
	var bodies [][]byte
	l.mu.Lock()
	l.watching = false
	for index := range l.slots {
		s := &l.slots[index]
		untried := l.usableRails() &^ s.sentOn
		if !s.awaited || untried == 0 {
			continue
		}
		if s.number <= last {
			headers, bodies = append(headers, l.headerLocked(index, untried.after(l.home))), append(bodies, s.sent)
		}
		if !l.watching {
			l.watchLocked()
		}
	}
	l.mu.Unlock()
	for i, h := range headers {
		l.send(h, bodies[i])
	}
}

// announceFailures tells the peer which rails have failed, even if there is no other message for it.
func (l *link) announceFailures() {
	l.mu.Lock()
	hasHome := l.findHomeLocked()
	h := header{failed: l.failed, rail: l.home}
	l.mu.Unlock()
	if hasHome {
		l.send(h, nil)
	}
}

// sendAgain repeats every message that a failed rail may have lost.
func (l *link) sendAgain() {
	for index := range l.slots {
		l.sendSlotAgain(index)
	}
}

// sendSlotAgain repeats a slot's message, if it has one.
func (l *link) sendSlotAgain(index int) {
	l.mu.Lock()
	body := l.slots[index].sent
	if body == nil {
		l.mu.Unlock()
		return
	}
	l.sendHomeAndUnlock(index, body)
}
