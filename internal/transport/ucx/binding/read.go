//go:build ucx

package binding

// #include "worker.h"
import "C"

import (
	"errors"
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

// batch is a group of reads that were started together.
type batch struct {
	endpoint *Endpoint
	ended    func(error)
}

// Read starts a batch of reads, whose bytes may arrive in any order. It calls ended exactly once, perhaps before it returns.
// The buffers are in use until then, and [Await] should follow. After an error the endpoint is closed.
func (e *Endpoint) Read(ops []Op, ended func(error)) {
	w := e.worker
	w.mu.Lock()
	defer w.mu.Unlock()
	if e.err != nil {
		ended(e.err)
		return
	}
	w.lastID++
	w.batches[w.lastID] = batch{e, ended}
	e.batches++
	C.rd_read(e.c, C.uint64_t(w.lastID), (*C.rd_op)(unsafe.SliceData(ops)), C.size_t(len(ops)))
	w.settleLocked()
}

// endBatchLocked fails the endpoint before it reports an error, so that whoever sees the error does not choose that
// endpoint again.
func (w *Worker) endBatchLocked(id uint64, err error) {
	b := w.batches[id]
	delete(w.batches, id)
	b.endpoint.batches--
	if err != nil {
		b.endpoint.failLocked(err)
	}
	b.endpoint.forgetIfDoneLocked()
	b.ended(err)
}
