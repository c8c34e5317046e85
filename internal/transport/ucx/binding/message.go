//go:build ucx

package binding

// #include "link.h"
import "C"

import (
	"context"

	"github.com/remotedram/remotedram/internal/transport"
)

func (l *Link) mailbox(index, length int) []byte {
	return l.mailboxes.Bytes[index*l.frameSize:][:length:l.frameSize]
}

// Outbox returns the empty buffer that [Link.Send] sends from. It may be filled
// again once the slot's next message has been received.
func (l *Link) Outbox(slot int) []byte { return l.mailbox(slot, 0) }

// Send starts sending n bytes of the slot's outbox. The worker must be driven for
// them to arrive. An error means that nothing was sent.
func (l *Link) Send(slot, n int) error {
	return l.use(func() error {
		C.rd_send(l.c, C.uint(slot), C.size_t(n))
		return nil
	})
}

// Receive waits for the slot's message, which stays until [Link.Discard]. If the peer first asks
// for cargo, it gets that, which may be none.
func (l *Link) Receive(ctx context.Context, slot int, cargo []byte) ([]byte, error) {
	for {
		var length int
		var invited bool
		err := l.await(ctx, func() bool {
			length, invited = int(l.c.received[slot])-1, l.c.invited[slot] != 0
			return (length >= 0 || invited) && l.c.sends[slot].pending == 0
		})
		if err == nil && !invited {
			return l.mailbox(transport.Slots+slot, length), nil
		} else if err == nil {
			err = l.SendCargo(ctx, slot, cargo)
		}
		if err != nil {
			return nil, err
		}
	}
}

// Discard lets the peer send in the slot again.
func (l *Link) Discard(slot int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.c.received[slot] = 0
}

// Next waits for a message and returns its slot, in the order of arrival. It is
// for one goroutine.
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
