//go:build ucx

package ucx

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/ucx/binding"
)

// A link's messages. A slot carries one request and then its reply. The first slots are for frames, and the others for pulls.
//
// The client numbers its requests, and a reply has its request's number. The node takes requests in the order of their
// numbers, however they arrive. Both ends send on one rail, their home. The node's is the one on which the latest request
// came. Every message names the rails that its sender knows to have failed, since often only one end notices. resend.go says
// when a message is sent again, or on further rails. The numbers show which are repeats.
//
// Two messages have no body. One with the number 0 is a hello. The client sends one on each rail, and the node answers it there.
// One for receiptSlot is a receipt, with which the client says that it has the replies to all requests up to that number.

const (
	// frameSize leaves room for a small value. A larger one is read one-sided, or is cut into several frames.
	frameSize = binding.MaxBody
	pullSlots = 32
	slotCount = transport.Slots + pullSlots
	// receiptSlot is the index of no slot.
	receiptSlot = slotCount
)

// slot is the state of one request. link.mu guards it.
type slot struct {
	index int
	// number is that of the latest request. awaited is whether a client still lacks its reply.
	number  uint64
	awaited bool
	// inbox has the request at a node, and the reply at a client, until it is discarded.
	inbox binding.Message
	// sent is the message to send again, or nil. A link with one rail keeps none.
	sent []byte
	// sentOn has the rails that it has been given to. A rail delivers it or fails, so none gets it twice.
	sentOn railSet
	// askedOn has the rails on which the request has reached a node.
	askedOn railSet
	// replied is woken at a client when the reply arrives or the link ends.
	replied chan struct{}
}

// header is what precedes a message's body, after the session's secret. Its layout is part of the wire protocol.
type header struct {
	number     uint64
	failed     railSet
	slot, rail int
}

func (h header) encode(secret transport.Secret) (encoded binding.Header) {
	copy(encoded[:], secret[:])
	binary.LittleEndian.PutUint64(encoded[16:], h.number)
	binary.LittleEndian.PutUint32(encoded[24:], uint32(h.failed))
	encoded[28], encoded[29] = byte(h.slot), byte(h.rail)
	return encoded
}

func decodeHeader(encoded *binding.Header) header {
	return header{
		number: binary.LittleEndian.Uint64(encoded[16:]), failed: railSet(binary.LittleEndian.Uint32(encoded[24:])),
		slot: int(encoded[28]), rail: int(encoded[29]),
	}
}

var (
	errGarbage    = errors.New("garbage in a UCX message")
	errFailedAway = fmt.Errorf("%w: a rail has failed at the other end", transport.ErrPeerGone)
)

// sendHello sends a hello on a rail that has an endpoint.
func (l *link) sendHello(rail int) {
	if l.rails[rail].endpoint != nil {
		l.send(header{rail: rail}, nil)
	}
}

// sendRequest sends a client's request in a slot that is not in use. replied has a buffer of one, and is woken when
// [link.reply] has a result. After an error nothing has been sent.
func (l *link) sendRequest(index int, body []byte, replied chan struct{}) error {
	l.mu.Lock()
	if l.err != nil {
		defer l.mu.Unlock()
		return l.err
	}
	l.last++
	l.slots[index] = slot{number: l.last, awaited: true, replied: replied}
	if len(l.rails) > 1 && !l.watching {
		l.watchLocked()
	}
	l.sendAndUnlock(index, body)
	return nil
}

// sendReply discards a slot's request, and sends the node's reply. It does nothing once the link has ended.
func (l *link) sendReply(index int, body []byte) {
	l.mu.Lock()
	l.discardLocked(index)
	l.sendAndUnlock(index, body)
}

func (l *link) sendAndUnlock(index int, body []byte) {
	if len(l.rails) > 1 {
		l.slots[index].sent = append([]byte{}, body...)
	}
	l.deliverAndUnlock(index, body)
}

// deliverAndUnlock sends a slot's message on the home rail, and a reply also wherever its request has arrived. It leaves out
// the rails that have had the message.
func (l *link) deliverAndUnlock(index int, body []byte) {
	l.findHomeLocked()
	s := &l.slots[index]
	due := (only(l.home) | s.askedOn) & l.usableRails() &^ s.sentOn
	headers := make([]header, 0, 2)
	for rail := range l.rails {
		if due.has(rail) {
			headers = append(headers, l.headerLocked(index, rail))
		}
	}
	l.mu.Unlock()
	for _, h := range headers {
		l.send(h, body)
	}
}

// findHomeLocked moves home to a usable rail if it is not one. It reports false if there is none.
func (l *link) findHomeLocked() bool {
	usable := l.usableRails()
	if usable != 0 && !usable.has(l.home) {
		l.home = usable.after(l.home)
	}
	return usable != 0
}

// headerLocked returns the header for a slot's message on a usable rail, and notes that it is sent there.
func (l *link) headerLocked(index, rail int) header {
	l.slots[index].sentOn |= only(rail)
	return header{number: l.slots[index].number, failed: l.failed, slot: index, rail: rail}
}

func (l *link) send(h header, body []byte) { l.rails[h.rail].endpoint.Send(h.encode(l.secret), body) }

// receive takes a message from a worker, whose lock is held.
func (l *link) receive(m binding.Message) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if kept := l.err == nil && l.receiveLocked(m); !kept {
		m.Free()
	}
}

func (l *link) receiveLocked(m binding.Message) (kept bool) {
	h := decodeHeader(m.Header())
	isReceipt := l.atNode && h.slot == receiptSlot
	if !m.Valid() || h.slot >= slotCount && !isReceipt || h.rail >= len(l.rails) || l.rails[h.rail].worker == nil {
		l.endLocked(errGarbage)
		return false
	}
	if !l.heard.has(h.rail) {
		l.heard |= only(h.rail)
		l.usable.Store(uint32(l.heard &^ l.failed))
		parallel.Wake(l.arrived)
		if l.atNode {
			go l.sendHello(h.rail)
		}
	}
	l.failRailsLocked(h.failed, errFailedAway)
	if l.failed != l.counted {
		l.countFailuresLocked()
	}
	switch {
	case h.number == 0:
		return false
	case isReceipt:
		l.dropRepliesLocked(h.number)
		return false
	case l.atNode:
		return l.keepRequestLocked(h, m)
	default:
		return l.keepReplyLocked(h, m)
	}
}

func (l *link) keepRequestLocked(h header, m binding.Message) (kept bool) {
	s, place := &l.slots[h.slot], &l.waiting[h.number%slotCount]
	switch {
	case h.number < s.number:
		return false // It is a repeat, and the client has had its reply.
	case h.number == s.number:
		// It is a repeat, so any reply may have been lost.
		l.home = h.rail
		s.askedOn |= only(h.rail)
		go l.sendSlotAgain(h.slot)
		return false
	case h.number <= l.last || h.number > l.last+slotCount || *place != nil || !s.inbox.IsZero():
		l.endLocked(errGarbage)
		return false
	}
	*s = slot{index: h.slot, number: h.number, inbox: m, askedOn: only(h.rail)}
	*place, l.home = s, h.rail
	parallel.Wake(l.arrived)
	return true
}

func (l *link) keepReplyLocked(h header, m binding.Message) (kept bool) {
	s := &l.slots[h.slot]
	if h.number != s.number || !s.awaited {
		return false // It is a repeat.
	}
	if s.sentOn.count() > 1 {
		l.home = h.rail // This one works, and the former may not.
	}
	s.awaited, s.inbox, s.sent = false, m, nil
	parallel.Wake(s.replied)
	return true
}

// homeWorker returns the worker on which messages are expected.
func (l *link) homeWorker() *binding.Worker {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.rails[l.home].worker
}

// reply returns the reply in a client's slot, which is valid until [link.discard]. done is false while it is still to come.
func (l *link) reply(index int) (body []byte, done bool, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if inbox := l.slots[index].inbox; !inbox.IsZero() {
		return inbox.Body(), true, nil
	}
	return nil, l.err != nil, l.err
}

// nextRequest waits for a node's next request. It is valid until the slot is discarded or answered.
func (l *link) nextRequest(ctx context.Context) (index int, body []byte, err error) {
	take := func() bool {
		l.mu.Lock()
		defer l.mu.Unlock()
		place := &l.waiting[(l.last+1)%slotCount]
		err = l.err
		if err != nil || *place == nil {
			return err != nil
		}
		index, body = (*place).index, (*place).inbox.Body()
		*place = nil
		l.last++
		return true
	}
	if cause := binding.Await(ctx, &transport.NodeSpinner, []*binding.Worker{l.homeWorker()}, l.arrived, take); cause != nil {
		return 0, nil, cause
	}
	return index, body, err
}

// discard frees a slot's inbox.
func (l *link) discard(index int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.discardLocked(index)
}

func (l *link) discardLocked(index int) {
	l.slots[index].inbox.Free()
	l.slots[index].inbox = binding.Message{}
}
