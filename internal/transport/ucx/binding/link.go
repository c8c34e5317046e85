//go:build ucx

package binding

// #include <stdlib.h>
// #include "link.h"
import "C"

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/internal/transport"
)

// The C side has a mailbox for each slot.
var _ [transport.Slots]struct{} = [C.RD_SLOTS]struct{}{}

// Link is a worker with one endpoint. It is safe for concurrent use: whoever
// waits for something drives the worker.
type Link struct {
	spinner   *transport.Spinner
	frameSize int
	// mailboxes holds the outbox and then the inbox.
	mailboxes *Buffer
	// events is readable when the armed worker has something to do.
	events *os.File

	mu    sync.Mutex
	c     *C.rd_link
	rkeys []C.ucp_rkey_h
	// err is set once the worker is destroyed.
	err      error
	taken    uint64
	landings [transport.Slots]runtime.Pinner
	// woken is set while a waiter sleeps on events, and is closed when it wakes.
	woken chan struct{}
}

// NewLink creates a worker that accepts only messages that carry secret.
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
	if err = statusError("create a UCX worker", C.rd_open(l.c, c.handle)); err == nil {
		l.events, err = pollable(int(l.c.fd))
	}
	if err != nil {
		l.Close()
		return nil, err
	}
	return l, nil
}

func pollable(fd int) (*os.File, error) {
	dup, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("copy the UCX worker's descriptor: %w", err)
	}
	_ = unix.SetNonblock(dup, true) // which is what makes Go's poller take it
	return os.NewFile(uintptr(dup), "ucx-events"), nil
}

// Address returns what the peer passes to [Link.Connect].
func (l *Link) Address() (address []byte, err error) {
	err = l.use(func() error {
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

// Connect creates the endpoint. Both ends do so before either sends, which pairs them.
func (l *Link) Connect(address []byte) error {
	if !intact(address) {
		return errors.New("connect over UCX: the worker address is damaged")
	}
	packed := C.CBytes(address)
	defer C.free(packed)
	return l.use(func() error { return statusError("connect over UCX", C.rd_connect(l.c, packed)) })
}

// Transports returns what the endpoint really uses, each as "transport/device".
func (l *Link) Transports() (names []string, err error) {
	const most = 64
	entries := (*C.ucp_transport_entry_t)(C.calloc(most, C.sizeof_ucp_transport_entry_t))
	defer C.free(unsafe.Pointer(entries))
	err = l.use(func() error {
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

// ShutDown destroys the worker. Afterwards no transfer touches memory at either
// end through this link, and every call fails.
func (l *Link) ShutDown() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.destroy(transport.ErrShutDown)
}

func (l *Link) destroy(cause error) {
	if l.err != nil {
		return
	}
	l.err = cause
	l.interrupt()
	if l.c.worker == nil {
		return
	}
	C.rd_close_endpoint(l.c)
	for _, rkey := range l.rkeys {
		C.ucp_rkey_destroy(rkey)
	}
	C.ucp_worker_destroy(l.c.worker)
}

// Close frees the link, once nothing uses it or its messages.
func (l *Link) Close() {
	l.ShutDown()
	_ = l.events.Close()
	l.mailboxes.Close()
	C.free(unsafe.Pointer(l.c))
}
