//go:build ucx

package binding

// #include "link.h"
import "C"

import (
	"cmp"
	"context"
	"runtime"
	"time"
	"unsafe"

	"github.com/remotedram/remotedram/internal/base/memory"
)

const (
	// DrainTime is how long a cancelled transfer may take before the link is shut down to stop it.
	DrainTime = 500 * time.Millisecond
	// A piece is small enough to stay in the receiver's cache between the socket and its landing.
	pieceSize = 256 << 10
)

// SendCargo sends bytes from where they are, a few pieces at a time, so that a cancelled call has little to
// drain. Once it returns, nothing touches them.
func (l *Link) SendCargo(ctx context.Context, slot int, p []byte) (err error) {
	var pinner runtime.Pinner
	defer pinner.Unpin()
	pinner.Pin(unsafe.SliceData(p))
	post := func(from, to int) error {
		return l.use(func() error {
			l.c.invited[slot] = 0
			C.rd_send_cargo(l.c, C.uint(slot), C.uintptr_t(memory.Address(p)), C.size_t(from), C.size_t(to), pieceSize)
			return nil
		})
	}
	sent := func() bool { return l.c.sends[slot].pending == 0 }
	var posted int
	for err = ctx.Err(); err == nil && posted < len(p); {
		from := posted
		posted = min(from+C.RD_PIECES*pieceSize, len(p))
		if err = post(from, posted); err == nil {
			err = cmp.Or(l.await(ctx, sent), ctx.Err())
		}
	}
	if err != nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), DrainTime)
		defer cancel()
		if l.await(ctx, sent) != nil {
			l.ShutDown()
		}
	}
	if posted < len(p) || len(p) == 0 {
		err = cmp.Or(err, post(posted, posted))
	}
	return err
}

// Expect has the slot's cargo land in p, until [Link.StopExpecting].
func (l *Link) Expect(slot int, p []byte) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.landings[slot].Pin(unsafe.SliceData(p))
	l.c.landings[slot] = C.rd_landing{start: C.uintptr_t(memory.Address(p)), length: C.size_t(len(p))}
}

// StopExpecting returns how much has landed. What comes later is dropped.
func (l *Link) StopExpecting(slot int) (landed int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	landed, l.c.landings[slot] = int(l.c.landings[slot].landed), C.rd_landing{}
	l.landings[slot].Unpin()
	return landed
}

// FetchCargo asks the peer for the slot's cargo, and reports whether that filled p.
func (l *Link) FetchCargo(ctx context.Context, slot int, p []byte) (filled bool, err error) {
	l.Expect(slot, p)
	err = l.use(func() error {
		C.rd_invite(l.c, C.uint(slot))
		return nil
	})
	if err == nil {
		err = l.await(ctx, func() bool { return l.c.landings[slot].ended != 0 && l.c.sends[slot].pending == 0 })
	}
	return l.StopExpecting(slot) == len(p), err
}
