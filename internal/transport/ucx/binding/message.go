//go:build ucx

package binding

// #include "link.h"
import "C"

import (
	"context"

	"github.com/remotedram/remotedram/internal/transport"
)

// mailbox returns the first length bytes of a mailbox. The outboxes come first, and then the inboxes.
func (l *Link) mailbox(index, length int) []byte {
	return l.mailboxes.Bytes[index*l.frameSize:][:length:l.frameSize]
}

// Outbox returns the empty buffer that [Link.Send] sends from. After a Send, it may be filled again once [Link.Receive]
// has returned the slot's next frame.
func (l *Link) Outbox(slot int) []byte { return l.mailbox(slot, 0) }

// Send starts sending the first n bytes of the slot's outbox as a frame. The send may complete only while some
// goroutine waits on the link. An error means that nothing was sent.
func (l *Link) Send(slot, n int) error {
	return l.withWorker(func() error {
		C.rd_send(l.c, C.uint(slot), C.size_t(n))
		return nil
	})
}

// Receive waits for the slot's next frame, which stays valid until [Link.Discard]. It also waits for the slot's sends
// to complete, so that the outbox can be reused.
func (l *Link) Receive(ctx context.Context, slot int) ([]byte, error) {
	var length int
	err := l.await(ctx, func() bool {
		length = int(l.c.received[slot]) - 1
		return length >= 0 && l.c.sends[slot].pending == 0
	})
	if err != nil {
		return nil, err
	}
	return l.mailbox(transport.Slots+slot, length), nil
}

// Discard frees the slot's inbox. A frame that arrives while the inbox is occupied is a protocol error.
func (l *Link) Discard(slot int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.c.received[slot] = 0
}

// Next waits for a frame and returns its slot, in the order of arrival. Only one goroutine may call it.
func (l *Link) Next(ctx context.Context) (slot int, err error) {
	err = l.await(ctx, func() bool {
		slot = int(l.c.arrivals[l.taken%transport.Slots])
		return uint64(l.c.arrived) > l.taken
	})
	if err == nil {
		l.taken++
	}
	return slot, err
}
