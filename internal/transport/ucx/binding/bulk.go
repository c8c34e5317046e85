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
)

// Bulk payloads. A payload travels as a series of active messages, called pieces, ahead of its slot's reply. The
// sender posts them straight from the payload's memory. The receiver has named a target buffer beforehand, and its
// callback copies each piece from UCX's buffer to there.
//
//	node to client: the client sets its target and sends the frame. The node sends the pieces, then the reply.
//	client to node: the client sends the frame. The node checks the request, sets its target, and asks for the
//	                payload. The client sends the pieces, and the node then replies.
//
// An empty piece ends a payload early. That is how a cancelled sender keeps its peer from waiting for ever.

const (
	// DrainTime is how long a cancelled transfer may take before the link is shut down to stop it.
	DrainTime = 500 * time.Millisecond
	// pieceSize is small enough that a piece stays in the receiver's CPU cache between the socket and the target.
	pieceSize = 256 << 10
)

// SendBulk sends p as the slot's payload. It posts only a few pieces at a time, so that a cancelled call has little to
// drain. Once it returns, with any result, nothing touches p.
func (l *Link) SendBulk(ctx context.Context, slot int, p []byte) (err error) {
	var pinner runtime.Pinner
	defer pinner.Unpin()
	pinner.Pin(unsafe.SliceData(p))
	post := func(from, to int) error {
		return l.withWorker(func() error {
			l.c.bulk_requested[slot] = 0
			C.rd_send_bulk(l.c, C.uint(slot), addressOf(p), C.size_t(from), C.size_t(to), pieceSize)
			return nil
		})
	}
	sent := func() bool { return l.c.sends[slot].pending == 0 }
	var posted int
	for err = ctx.Err(); err == nil && posted < len(p); {
		from := posted
		posted = min(from+C.RD_PIECES*pieceSize, len(p))
		err = post(from, posted)
		if err == nil {
			err = cmp.Or(l.await(ctx, sent), ctx.Err())
		}
	}
	if err != nil {
		// Sends cannot be cancelled. Wait for the posted ones, or else stop them by destroying the worker.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), DrainTime)
		defer cancel()
		if l.await(ctx, sent) != nil {
			l.ShutDown()
		}
	}
	// Tell the peer, with an empty piece, that no more is coming.
	if posted < len(p) || len(p) == 0 {
		err = cmp.Or(err, post(posted, posted))
	}
	return err
}

// ExpectBulk makes p the target of the slot's incoming payload. p stays pinned, and may be written at any time, until
// [Link.StopExpectingBulk].
func (l *Link) ExpectBulk(slot int, p []byte) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.bulkPins[slot].Pin(unsafe.SliceData(p))
	l.c.bulk_targets[slot] = C.rd_bulk_target{start: addressOf(p), length: C.size_t(len(p))}
}

// StopExpectingBulk clears the slot's target, and returns the number of bytes that it has received. Later pieces are
// dropped.
func (l *Link) StopExpectingBulk(slot int) (received int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	received = int(l.c.bulk_targets[slot].received)
	l.c.bulk_targets[slot] = C.rd_bulk_target{}
	l.bulkPins[slot].Unpin()
	return received
}

// FetchBulk asks the peer for the slot's payload, receives it into p, and reports whether it filled p. Once it returns,
// with any result, nothing touches p.
func (l *Link) FetchBulk(ctx context.Context, slot int, p []byte) (filled bool, err error) {
	l.ExpectBulk(slot, p)
	err = l.withWorker(func() error {
		C.rd_request_bulk(l.c, C.uint(slot))
		return nil
	})
	if err == nil {
		err = l.await(ctx, func() bool { return l.c.bulk_targets[slot].ended != 0 && l.c.sends[slot].pending == 0 })
	}
	return l.StopExpectingBulk(slot) == len(p), err
}
