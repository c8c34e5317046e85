//go:build ucx

package binding

// #include <stdlib.h>
// #include "link.h"
import "C"

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/internal/transport"
)

// This compiles only if Go and C agree on the number of slots.
var _ [transport.Slots]struct{} = [C.RD_SLOTS]struct{}{}

// Link is a UCX worker with one endpoint, and serves one session at either end. It is safe for concurrent use. It has
// no goroutine of its own: whoever waits for something drives the worker.
type Link struct {
	spinner   *transport.Spinner
	frameSize int
	// mailboxes holds an outbox for each slot, and then an inbox for each slot.
	mailboxes *Buffer
	// events is a copy of the worker's event descriptor. It becomes readable when the armed worker has work to do.
	events *os.File

	// taken counts the frames that [Link.Next] has returned. Only the goroutine that calls Next uses it.
	taken uint64

	// mu serializes all use of the worker, and guards the fields below. UCX's callbacks run within calls on the
	// worker, so they too run under mu.
	mu sync.Mutex
	// c is allocated in C, since UCX keeps pointers into it.
	c *C.rd_link
	// rkeys are the peer's unpacked keys, which must be destroyed before the worker.
	rkeys []C.ucp_rkey_h
	// err is set when the worker is destroyed, and every later call returns it.
	err error
	// woken is not nil while a waiter sleeps on events, and is closed when that waiter wakes.
	woken chan struct{}
}

// NewLink creates a worker that drops every message that does not carry secret. Call [Link.Connect] before sending.
func (c *Context) NewLink(secret transport.Secret, frameSize int, spinner *transport.Spinner) (*Link, error) {
	boxSize := transport.Slots * frameSize
	mailboxes, err := c.Alloc(2 * boxSize)
	if err != nil {
		return nil, err
	}
	l := &Link{spinner: spinner, frameSize: frameSize, mailboxes: mailboxes, c: (*C.rd_link)(C.calloc(1, C.sizeof_rd_link))}
	l.c.frame_size = C.size_t(frameSize)
	l.c.outbox = (*C.char)(unsafe.Pointer(&mailboxes.Bytes[0]))
	l.c.inbox = (*C.char)(unsafe.Pointer(&mailboxes.Bytes[boxSize]))
	l.c.outbox_memh = mailboxes.Registration.handle
	l.c.secret = *(*[16]C.uint8_t)(unsafe.Pointer(&secret))
	err = statusError("create a UCX worker", C.rd_open(l.c, c.handle))
	if err == nil {
		l.events, err = pollable(int(l.c.fd))
	}
	if err != nil {
		l.Close()
		return nil, err
	}
	return l, nil
}

// pollable returns a copy of fd that Go's poller can wait on. UCX keeps the original.
func pollable(fd int) (*os.File, error) {
	dup, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("copy the UCX worker's descriptor: %w", err)
	}
	_ = unix.SetNonblock(dup, true) // os.NewFile adds only a non-blocking descriptor to the poller.
	return os.NewFile(uintptr(dup), "ucx-events"), nil
}

// Address returns the worker's address, for the peer's [Link.Connect].
func (l *Link) Address() (address []byte, err error) {
	err = l.withWorker(func() error {
		attributes := C.ucp_worker_attr_t{field_mask: C.UCP_WORKER_ATTR_FIELD_ADDRESS}
		if err := statusError("get the UCX worker's address", C.ucp_worker_query(l.c.worker, &attributes)); err != nil {
			return err
		}
		defer C.ucp_worker_release_address(l.c.worker, attributes.address)
		address = withChecksum(C.GoBytes(unsafe.Pointer(attributes.address), C.int(attributes.address_length)))
		return nil
	})
	return address, err
}

// Connect creates the endpoint to the peer's worker. Both ends must connect before either sends, so that UCX pairs
// their endpoints.
func (l *Link) Connect(address []byte) error {
	if !hasValidChecksum(address) {
		return errors.New("connect over UCX: the worker address is damaged")
	}
	return l.withWorker(func() error { return statusError("connect over UCX", C.rd_connect(l.c, unsafe.Pointer(&address[0]))) })
}

// Transports returns the transports that UCX has chosen for the endpoint, each as "transport/device".
func (l *Link) Transports() (names []string, err error) {
	const most = 64
	entries := (*C.ucp_transport_entry_t)(C.calloc(most, C.sizeof_ucp_transport_entry_t))
	defer C.free(unsafe.Pointer(entries))
	err = l.withWorker(func() error {
		attributes := C.ucp_ep_attr_t{
			field_mask: C.UCP_EP_ATTR_FIELD_TRANSPORTS,
			transports: C.ucp_transports_t{entries: entries, num_entries: most, entry_size: C.sizeof_ucp_transport_entry_t},
		}
		if err := statusError("ask UCX for its transports", C.ucp_ep_query(l.c.ep, &attributes)); err != nil {
			return err
		}
		for _, entry := range unsafe.Slice(entries, attributes.transports.num_entries) {
			if name := C.GoString(entry.transport_name) + "/" + C.GoString(entry.device_name); !slices.Contains(names, name) {
				names = append(names, name)
			}
		}
		return nil
	})
	return names, err
}

// ShutDown destroys the worker. Afterwards no transfer touches memory at either end through this link, and every call
// fails. It may be called more than once.
func (l *Link) ShutDown() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.destroyLocked(transport.ErrShutDown)
}

// destroyLocked wakes all waiters, and then destroys the endpoint, the rkeys and the worker. The first cause is kept.
func (l *Link) destroyLocked(cause error) {
	if l.err != nil {
		return
	}
	l.err = cause
	l.interruptLocked()
	if l.c.worker == nil {
		return
	}
	C.rd_close_endpoint(l.c)
	for _, rkey := range l.rkeys {
		C.ucp_rkey_destroy(rkey)
	}
	C.ucp_worker_destroy(l.c.worker)
}

// Close shuts the link down and frees it. Nothing may still use the link, or a slice that it has returned.
func (l *Link) Close() {
	l.ShutDown()
	_ = l.events.Close()
	l.mailboxes.Close()
	C.free(unsafe.Pointer(l.c))
}
