//go:build ucx

package binding

// #include "link.h"
import "C"

import (
	"context"
	"errors"
	"unsafe"
)

// Batches is the number of batches of gets or puts that a link can have in flight.
const Batches = C.RD_BATCHES

// RemoteKey grants access to one region of the peer's memory. It is valid until its link is shut down.
type RemoteKey struct{ handle C.ucp_rkey_h }

// Unpack reads an rkey from the peer's [Registration.Pack]. The link must be connected.
func (l *Link) Unpack(packed []byte) (key RemoteKey, err error) {
	if !hasValidChecksum(packed) {
		return key, errors.New("unpack an rkey: it is damaged")
	}
	err = l.withWorker(func() error {
		var handle C.ucp_rkey_h
		if err := statusError("unpack an rkey", C.ucp_ep_rkey_unpack(l.c.ep, unsafe.Pointer(&packed[0]), &handle)); err != nil {
			return err
		}
		l.rkeys = append(l.rkeys, handle)
		key = RemoteKey{handle}
		return nil
	})
	return key, err
}

// Op is one get or put.
type Op C.rd_op

// NewOp pairs local, which must lie within registration, with the virtual address remote in the peer's process.
func NewOp(local []byte, registration *Registration, remote uint64, key RemoteKey) Op {
	return Op{
		local: addressOf(local), length: C.size_t(len(local)), memh: registration.handle,
		remote: C.uint64_t(remote), rkey: key.handle, memory: registration.memory,
	}
}

// Direction says what a batch does.
type Direction uint8

// The directions. A completed put means only that its source may be reused. So the last batch of a write is a
// PutAndFlush, which also flushes the endpoint.
const (
	Get         Direction = C.RD_GET
	Put         Direction = C.RD_PUT
	PutAndFlush Direction = C.RD_PUT_AND_FLUSH
)

// Post starts ops as the batch with this index, which is below [Batches]. The operations cannot be cancelled: their
// memory is in use until [Link.Wait] returns nil or the link is shut down.
func (l *Link) Post(batch int, ops []Op, direction Direction) error {
	return l.withWorker(func() error {
		C.rd_post(l.c, C.uint(batch), (*C.rd_op)(unsafe.SliceData(ops)), C.size_t(len(ops)), C.int(direction))
		return nil
	})
}

// Wait waits until a batch has completed. Any error other than ctx's means that the link has been shut down.
func (l *Link) Wait(ctx context.Context, batch int) error {
	return l.await(ctx, func() bool { return l.c.batches[batch].pending == 0 })
}
