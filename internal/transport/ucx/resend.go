//go:build ucx

package ucx

import (
	"slices"
	"time"
)

// Sending messages again. When a rail fails, each end repeats what the other may lack: the client its unanswered requests, and
// the node each slot's latest reply.
//
// A NIC takes seconds to give up on a dead link, which is longer than a backup may take to answer. So a client also repeats a
// request that stays unanswered, on one further rail after another, and the node replies on each that has brought the request.
// So one working rail is enough, whenever the others die. The rail that brings the reply becomes the client's home. That does
// no harm if the node was only slow.
//
// A slot's next request lets the node drop the reply that it has kept. An idle client makes none, so it sends a receipt.

// silenceTime is how often a client looks for unanswered requests, while it has any.
const silenceTime = 200 * time.Millisecond

// watchLocked starts a timer, which repeats those of the requests so far that are then unanswered.
func (l *link) watchLocked() {
	l.watching = true
	last := l.last
	time.AfterFunc(silenceTime, func() {
		l.repeatUnanswered(last)
		l.watchAgainOrSendReceipt()
	})
}

// repeatUnanswered sends each unanswered request up to the number last on a rail that has not had it.
func (l *link) repeatUnanswered(last uint64) {
	var headers []header
	var bodies [][]byte
	l.mu.Lock()
	for index := range l.slots {
		s := &l.slots[index]
		untried := l.usableRails() &^ s.sentOn
		if s.awaited && s.number <= last && untried != 0 {
			headers = append(headers, l.headerLocked(index, untried.after(l.home)))
			bodies = append(bodies, s.sent)
		}
	}
	l.mu.Unlock()
	for i, h := range headers {
		l.send(h, bodies[i])
	}
}

// watchAgainOrSendReceipt starts the next timer while a request is unanswered, and otherwise tells the node that none is.
func (l *link) watchAgainOrSendReceipt() {
	l.mu.Lock()
	l.watching = false
	hasHome := l.findHomeLocked()
	isIdle := !slices.ContainsFunc(l.slots[:], func(s slot) bool { return s.awaited })
	if !isIdle && l.err == nil {
		l.watchLocked()
	}
	receipt := header{number: l.last, failed: l.failed, slot: receiptSlot, rail: l.home}
	l.mu.Unlock()
	if isIdle && hasHome {
		l.send(receipt, nil)
	}
}

// dropRepliesLocked frees what a node has kept of its replies to the requests up to the number last.
func (l *link) dropRepliesLocked(last uint64) {
	for index := range l.slots {
		if l.slots[index].number <= last {
			l.slots[index].sent = nil
		}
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
	l.deliverAndUnlock(index, body)
}
