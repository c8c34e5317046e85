//go:build ucx

package binding

// #include <stdlib.h>
// #include "worker.h"
import "C"

import (
	"errors"
	"regexp"
	"slices"
	"strings"
	"time"
	"unsafe"

	"github.com/remotedram/remotedram/internal/transport"
)

// Endpoint is one session's connection between two workers. It is safe for concurrent use, also after it is closed.
type Endpoint struct {
	worker    *Worker
	id        uint64
	onFailure func(error)

	// Worker.mu guards the fields below.
	c *C.rd_endpoint
	// err is set when the endpoint is closed. c is nil once UCX has been told.
	err error
	// batches counts the batches that have not ended. The keys must outlast them.
	batches int
	keys    map[RemoteKey]bool
	// posted counts the reads that UCX has. waiting has the batches that have none there, in turn.
	posted  int
	waiting []batch
}

// ErrDamagedAddress is returned for a worker address that did not arrive as it was sent.
var ErrDamagedAddress = errors.New("connect over UCX: the worker address is damaged")

// Connect creates an endpoint to the peer's worker. onFailure is called at most once, if the endpoint fails before it is
// closed. The endpoint has then closed itself.
//
// UCX pairs the n-th endpoint that one worker makes to another with the n-th that the other makes to it, and counts the
// attempts that fail too. So both ends must call Connect equally often, and for the same sessions in the same order.
func (w *Worker) Connect(address []byte, onFailure func(error)) (*Endpoint, error) {
	if !hasValidChecksum(address) {
		return nil, ErrDamagedAddress
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.err != nil || w.condemned {
		return nil, errWorkerEnded
	}
	defer w.settleLocked()
	w.lastID++
	c := (*C.rd_endpoint)(C.calloc(1, C.sizeof_rd_endpoint))
	c.worker, c.id = w.c, C.uint64_t(w.lastID)
	if err := statusError("connect over UCX", C.rd_connect(c, unsafe.Pointer(&address[0]))); err != nil {
		C.free(unsafe.Pointer(c))
		return nil, err
	}
	e := &Endpoint{worker: w, id: w.lastID, onFailure: onFailure, c: c, keys: map[RemoteKey]bool{}}
	w.endpoints[e.id] = e
	return e, nil
}

// Send starts sending a copy of a message, whose body has at most [MaxBody] bytes. If the message is lost, the endpoint
// fails. A closed endpoint drops it.
func (e *Endpoint) Send(header Header, body []byte) {
	w := e.worker
	w.mu.Lock()
	defer w.mu.Unlock()
	if e.err != nil {
		return
	}
	unfinished := C.rd_send(e.c, (*C.uint8_t)(&header[0]), unsafe.Pointer(unsafe.SliceData(body)), C.size_t(len(body)))
	if unfinished {
		w.settleLocked()
	} else {
		w.dispatchLocked()
	}
}

var laneLine = regexp.MustCompile(`lane\[\d+\]: +\d+:(\S+/\S+)\.\d+ `)

// Lanes returns the transports that UCX has chosen for the endpoint, each as "transport/device", and whether the device
// itself reads the peer's memory. If not, UCX would emulate each read with messages to the peer's CPU. Call it once the
// peer has answered.
//
// It parses UCX's printed description, because UCX has no query for either in every version.
func (e *Endpoint) Lanes() (transports []string, nativeReads bool) {
	e.worker.mu.Lock()
	defer e.worker.mu.Unlock()
	if e.err != nil {
		return nil, false
	}
	text := printed(func(stream *C.FILE) { C.ucp_ep_print_info(e.c.handle, stream) })
	for _, match := range laneLine.FindAllStringSubmatch(text, -1) {
		if !slices.Contains(transports, match[1]) {
			transports = append(transports, match[1])
		}
	}
	// UCX's first protocols list each lane that gets. Those that are the default from 1.16 get over the lanes "rma_bw".
	return transports, strings.Contains(text, " get[") || AtLeast(1, 16) && strings.Contains(text, " rma_bw#")
}

// Close closes the endpoint without waiting for the peer, and may be repeated. Its batches end later, usually with an error.
// That is soon if the device cancels reads, and otherwise within about cancelTime.
func (e *Endpoint) Close() {
	e.worker.mu.Lock()
	defer e.worker.mu.Unlock()
	if e.err == nil {
		e.closeLocked(transport.ErrShutDown)
		e.endWaitingLocked()
		e.worker.settleLocked()
	}
}

func (e *Endpoint) failLocked(cause error) {
	if e.err == nil {
		e.closeLocked(cause)
		e.onFailure(cause)
		e.endWaitingLocked()
	}
}

// cancelTime is how long UCX may take to end the reads of a closed endpoint. It usually needs only the local device for that.
// Otherwise it waits until the device gives up on the peer, which by UCX's defaults takes up to 35 s.
const cancelTime = time.Minute

func (e *Endpoint) closeLocked(cause error) {
	e.err = cause
	// Such a device cancels nothing, and reads that were reported as cancelled would condemn the worker.
	if !e.worker.quirks.ReadsOutliveErrors {
		e.disconnectLocked()
	}
	e.forgetIfDoneLocked()
	if e.batches > 0 {
		time.AfterFunc(cancelTime, e.forceBatchesToEnd)
	}
}

func (e *Endpoint) disconnectLocked() {
	if e.c != nil {
		C.rd_disconnect(e.c)
		C.free(unsafe.Pointer(e.c))
		e.c = nil
	}
}

// forceBatchesToEnd is the last resort against a device that does not end a closed endpoint's reads. It condemns the
// worker, so the worker's other sessions lose their endpoints too.
func (e *Endpoint) forceBatchesToEnd() {
	w := e.worker
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.err == nil && e.batches > 0 {
		w.condemnLocked()
		w.settleLocked()
	}
}

// forgetIfDoneLocked frees what is left of a closed endpoint, once its last batch has ended.
func (e *Endpoint) forgetIfDoneLocked() {
	if e.err != nil && e.batches == 0 {
		e.disconnectLocked()
		e.destroyKeysLocked()
		delete(e.worker.endpoints, e.id)
	}
}
