//go:build ucx

package binding

// #include <stdlib.h>
// #include "worker.h"
import "C"

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/remotedram/remotedram/internal/transport"
)

// MaxBody is the size limit of a message's body.
const MaxBody = C.RD_MAX_BODY

// Header precedes each message. It starts with the secret of the session that the message is for, and the caller defines
// the rest.
type Header [C.RD_HEADER_SIZE]byte

// Message is a message that has arrived. Whoever is given it must free it.
type Message struct{ event *C.rd_event }

// Header returns the message's header.
func (m Message) Header() *Header { return (*Header)(unsafe.Pointer(&m.event.header)) }

// Valid reports whether the sender kept to the limits of a message. If not, the body has been dropped.
func (m Message) Valid() bool { return m.event.status == C.UCS_OK }

// Body returns the message's body, which lies off the Go heap.
func (m Message) Body() []byte {
	return unsafe.Slice((*byte)(unsafe.Add(unsafe.Pointer(m.event), C.sizeof_rd_event)), m.event.length)
}

// IsZero reports whether m is the zero value, which stands for no message.
func (m Message) IsZero() bool { return m.event == nil }

// Free ends the use of the message's header and body. It does nothing on the zero value.
func (m Message) Free() {
	if !m.IsZero() {
		C.free(unsafe.Pointer(m.event))
	}
}

// Quirks says where a device differs from the usual RDMA NIC.
type Quirks struct {
	// Polled means that it raises no events, so its worker must never sleep.
	Polled bool
	// ReadsOutliveErrors means that after one read has failed, UCX reports the endpoint's others as failed too, although
	// the device may still write their buffers. Only destroying the worker stops them, which fails all its endpoints.
	ReadsOutliveErrors bool
}

// Worker is a UCX worker, which has the queues and buffers that many endpoints share. It is safe for concurrent use.
type Worker struct {
	address []byte
	quirks  Quirks
	driver

	// mu serializes all use of the UCX worker, and guards the fields below, those of its endpoints, and some of driver's.
	mu sync.Mutex
	// c is allocated in C, since UCX keeps pointers to it.
	c *C.rd_worker
	// err is set when the UCX worker is destroyed.
	err error
	// condemned is set when it is about to be.
	condemned bool
	listeners map[transport.Secret]func(Message)
	// C knows endpoints and batches by numbers, which are never reused. An endpoint stays here until its last batch ends.
	lastID    uint64
	endpoints map[uint64]*Endpoint
	batches   map[uint64]batch
}

// NewWorker creates a worker, and starts the goroutine that drives it.
func (c *Context) NewWorker(quirks Quirks) (*Worker, error) {
	w := &Worker{
		c: (*C.rd_worker)(C.calloc(1, C.sizeof_rd_worker)), listeners: map[transport.Secret]func(Message){},
		endpoints: map[uint64]*Endpoint{}, batches: map[uint64]batch{},
	}
	if err := w.open(c); err != nil {
		C.rd_close_worker(w.c)
		C.free(unsafe.Pointer(w.c))
		return nil, err
	}
	w.quirks, w.wake = quirks, make(chan struct{}, 1)
	w.running.Go(w.drive)
	return w, nil
}

func (w *Worker) open(c *Context) error {
	if err := statusError("create a UCX worker", C.rd_open_worker(w.c, c.handle)); err != nil {
		return err
	}
	attributes := C.ucp_worker_attr_t{field_mask: C.UCP_WORKER_ATTR_FIELD_ADDRESS}
	if err := statusError("get the UCX worker's address", C.ucp_worker_query(w.c.handle, &attributes)); err != nil {
		return err
	}
	defer C.ucp_worker_release_address(w.c.handle, attributes.address)
	w.address = withChecksum(C.GoBytes(unsafe.Pointer(attributes.address), C.int(attributes.address_length)))

	events, err := newSleeper(int(w.c.fd))
	if err != nil {
		return fmt.Errorf("watch the UCX worker's descriptor: %w", err)
	}
	w.events = events
	return nil
}

// Address returns what a peer passes to [Worker.Connect]. The caller must not change it.
func (w *Worker) Address() []byte { return w.address }

// Listen passes each message that starts with secret to receive, until stop is called. Messages for which nobody listens
// are dropped, so a stranger cannot disturb a session. They may be passed on in any order.
func (w *Worker) Listen(secret transport.Secret, receive func(Message)) (stop func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.listeners[secret] = receive
	return func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		delete(w.listeners, secret)
	}
}

// Broken reports whether the worker has been destroyed, or soon will be.
func (w *Worker) Broken() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.err != nil || w.condemned
}

// takeEventsLocked returns the list of events that UCX's callbacks have queued.
func (w *Worker) takeEventsLocked() *C.rd_event {
	return (*C.rd_event)(atomic.SwapPointer((*unsafe.Pointer)(unsafe.Pointer(&w.c.events)), nil))
}

// dispatchLocked handles the queued events, and those that handling them causes. It must follow every call into UCX.
// It reports whether there were any.
func (w *Worker) dispatchLocked() (handled bool) {
	for event := w.takeEventsLocked(); event != nil; event = w.takeEventsLocked() {
		handled = true
		for event != nil {
			next := event.next
			w.handleLocked(event)
			event = next
		}
	}
	return handled
}

func (w *Worker) handleLocked(event *C.rd_event) {
	switch event.kind {
	case C.RD_MESSAGE:
		message := Message{event}
		if receive := w.listeners[transport.Secret(message.Header()[:])]; receive != nil {
			receive(message)
			return
		}
	case C.RD_BATCH_ENDED:
		w.endPartLocked(uint64(event.id), peerError(event.status))
	case C.RD_ENDPOINT_FAILED:
		if e := w.endpoints[uint64(event.id)]; e != nil {
			e.failLocked(peerError(event.status))
		}
	}
	C.free(unsafe.Pointer(event))
}

// peerError returns the error for the status of an operation on a peer, or nil for UCS_OK.
func peerError(status C.ucs_status_t) error {
	if status == C.UCS_OK {
		return nil
	}
	return fmt.Errorf("%w: %w", transport.ErrPeerGone, statusError("UCX", status))
}

// Close fails the endpoints that are still open, and destroys the worker. It may be repeated.
func (w *Worker) Close() {
	w.destroy()
	w.running.Wait()
}

var errWorkerEnded = fmt.Errorf("%w: its UCX worker has been destroyed", transport.ErrPeerGone)

// noticeTime is how long a condemned worker lasts. Its peers learn meanwhile that their endpoints to it have failed, and
// their reads end. If those failed instead, the peers would condemn their workers in turn.
const noticeTime = time.Second

// condemnLocked fails all endpoints now, and destroys the worker a little later.
func (w *Worker) condemnLocked() {
	if w.condemned {
		return
	}
	w.condemned = true
	for _, e := range w.endpoints {
		e.failLocked(errWorkerEnded)
	}
	time.AfterFunc(noticeTime, w.destroy)
}

func (w *Worker) destroy() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.err != nil {
		return
	}
	w.err = errWorkerEnded
	w.wakeLocked()
	for _, e := range w.endpoints {
		e.failLocked(w.err)
		e.disconnectLocked()
		e.destroyKeysLocked()
	}
	C.rd_close_worker(w.c)
	w.dispatchLocked()
	// Without its worker, a batch that UCX has not ended can touch nothing any more.
	for id := range w.batches {
		w.endPartLocked(id, w.err)
	}
	C.free(unsafe.Pointer(w.c))
}
