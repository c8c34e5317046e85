//go:build ucx

package binding

// #include "worker.h"
import "C"

import (
	"errors"
	"slices"
	"unsafe"
)

// RemoteKey grants access to one range of the peer's memory, through one endpoint. It lasts until [Endpoint.DestroyKeys],
// or the end of the endpoint.
type RemoteKey struct{ handle C.ucp_rkey_h }

// ErrDamagedKey is returned for an rkey that did not arrive as it was sent.
var ErrDamagedKey = errors.New("unpack an rkey: it is damaged")

// Unpack reads an rkey from the peer's [Registration.Pack].
func (e *Endpoint) Unpack(packed []byte) (RemoteKey, error) {
	if !hasValidChecksum(packed) {
		return RemoteKey{}, ErrDamagedKey
	}
	e.worker.mu.Lock()
	defer e.worker.mu.Unlock()
	if e.err != nil {
		return RemoteKey{}, e.err
	}
	var handle C.ucp_rkey_h
	if err := statusError("unpack an rkey", C.ucp_ep_rkey_unpack(e.c.handle, unsafe.Pointer(&packed[0]), &handle)); err != nil {
		return RemoteKey{}, err
	}
	e.keys[RemoteKey{handle}] = true
	return RemoteKey{handle}, nil
}

// DestroyKeys frees keys that no batch is using.
func (e *Endpoint) DestroyKeys(keys []RemoteKey) {
	e.worker.mu.Lock()
	defer e.worker.mu.Unlock()
	for _, key := range keys {
		e.destroyKeyLocked(key)
	}
}

func (e *Endpoint) destroyKeysLocked() {
	for key := range e.keys {
		e.destroyKeyLocked(key)
	}
}

func (e *Endpoint) destroyKeyLocked(key RemoteKey) {
	if e.keys[key] {
		delete(e.keys, key)
		C.ucp_rkey_destroy(key.handle)
	}
}

// Op is one read.
type Op C.rd_op

// NewOp returns the read that fills local, which must lie within registration, from the virtual address remote in the
// peer's process.
func NewOp(local []byte, registration *Registration, remote uint64, key RemoteKey) Op {
	return Op{
		local: addressOf(local), length: C.size_t(len(local)), memh: registration.handle,
		remote: C.uint64_t(remote), rkey: key.handle, memory: registration.memory,
	}
}

// An endpoint has at most maxPosted reads in UCX, which is half of a NIC's usual send queue. While that queue is full, UCX
// cannot cancel anything. A batch waits for room until it can post minPosted reads, or all that it has left.
const maxPosted, minPosted = 128, 32

// batch is a group of reads that were started together. It is posted to UCX one part after another.
type batch struct {
	endpoint *Endpoint
	ended    func(error)
	// posted counts the reads of the part under way, and rest has those that follow it.
	posted int
	rest   []Op
}

// Read starts a batch of reads, whose bytes may arrive in any order. It calls ended exactly once, perhaps before it returns.
// ops and the buffers are in use until then, and [Await] should follow. After an error the endpoint is closed.
func (e *Endpoint) Read(ops []Op, ended func(error)) {
	w := e.worker
	w.mu.Lock()
	defer w.mu.Unlock()
	if e.err != nil {
		ended(e.err)
		return
	}
	e.batches++
	e.waiting = append(e.waiting, batch{endpoint: e, ended: ended, rest: ops})
	e.postLocked()
	w.dispatchLocked()
}

// postLocked posts the next part of each waiting batch, for as long as there is room.
func (e *Endpoint) postLocked() {
	w := e.worker
	for len(e.waiting) > 0 && maxPosted-e.posted >= min(len(e.waiting[0].rest), minPosted) {
		b := e.waiting[0]
		e.waiting = slices.Delete(e.waiting, 0, 1)
		part := b.rest[:min(len(b.rest), maxPosted-e.posted)]
		b.posted, b.rest = len(part), b.rest[len(part):]
		e.posted += b.posted
		w.lastID++
		w.batches[w.lastID] = b
		C.rd_read(e.c, C.uint64_t(w.lastID), (*C.rd_op)(unsafe.SliceData(part)), C.size_t(len(part)))
		w.alertDriverLocked()
	}
}

// endPartLocked handles the end of a batch's part. It fails the endpoint before it reports an error, so that whoever sees the
// error does not choose that endpoint again.
func (w *Worker) endPartLocked(id uint64, err error) {
	b := w.batches[id]
	e := b.endpoint
	if err != nil {
		e.failLocked(err)
	}
	if err != nil && w.quirks.ReadsOutliveErrors && w.err == nil {
		w.condemnLocked() // The batch ends with the worker.
		return
	}
	delete(w.batches, id)
	e.posted -= b.posted
	switch {
	case err != nil || len(b.rest) == 0:
		b.endLocked(err)
	case e.err != nil:
		b.endLocked(e.err)
	default:
		e.waiting = append(e.waiting, b)
	}
	e.postLocked()
}

// endWaitingLocked ends those batches of a closed endpoint that have no part under way.
func (e *Endpoint) endWaitingLocked() {
	for _, b := range e.waiting {
		b.endLocked(e.err)
	}
	e.waiting = nil
}

func (b batch) endLocked(err error) {
	b.endpoint.batches--
	b.endpoint.forgetIfDoneLocked()
	b.ended(err)
}
