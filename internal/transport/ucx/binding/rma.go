//go:build ucx

package binding

// #include <stdlib.h>
// #include "link.h"
import "C"

import (
	"context"
	"errors"
	"unsafe"

	"github.com/remotedram/remotedram/internal/base/memory"
)

// Batches is how many groups of gets or puts a link can have under way.
const Batches = C.RD_BATCHES

// RemoteKey grants access to one region of the peer. It lasts as long as its link.
type RemoteKey struct{ handle C.ucp_rkey_h }

// Unpack reads an rkey that the peer packed.
func (l *Link) Unpack(packed []byte) (key RemoteKey, err error) {
	if !intact(packed) {
		return key, errors.New("unpack an rkey: it is damaged")
	}
	buffer := C.CBytes(packed)
	defer C.free(buffer)
	err = l.use(func() error {
		var handle C.ucp_rkey_h
		if err := statusError("unpack an rkey", C.ucp_ep_rkey_unpack(l.c.ep, buffer, &handle)); err != nil {
			return err
		}
		l.rkeys, key = append(l.rkeys, handle), RemoteKey{handle}
		return nil
	})
	return key, err
}

// Op is one get or put.
type Op C.rd_op

// NewOp pairs local, which lies within registration, with the peer's memory at remote.
func NewOp(local []byte, registration *Registration, remote uint64, key RemoteKey) Op {
	return Op{
		local: C.uintptr_t(memory.Address(local)), length: C.size_t(len(local)), memh: registration.handle,
		remote: C.uint64_t(remote), rkey: key.handle, memory: registration.memory,
	}
}

// Direction says what a batch does.
type Direction uint8

// A put's completion means only that its source may be reused, so the last
// batch of a write is a PutAndFlush.
const (
	Get Direction = iota
	Put
	PutAndFlush
)

// Post starts ops as one batch. They cannot be cancelled: their memory is in use
// until [Link.Wait] returns nil or the link is shut down.
func (l *Link) Post(batch int, ops []Op, direction Direction) error {
	var write, flush C.int
	if direction != Get {
		write = 1
	}
	if direction == PutAndFlush {
		flush = 1
	}
	return l.use(func() error {
		C.rd_post(l.c, C.uint(batch), (*C.rd_op)(unsafe.SliceData(ops)), C.size_t(len(ops)), write, flush)
		return nil
	})
}

// Wait waits until a batch has completed. Any error but ctx's has shut the link down.
func (l *Link) Wait(ctx context.Context, batch int) error {
	return l.await(ctx, func() bool { return l.c.batches[batch].pending == 0 })
}
