//go:build ucx

package binding

/*
#cgo LDFLAGS: -ldl
#include <ucs/sys/topo/base/topo.h>
#include "copier.h"
*/
import "C"

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"

	"github.com/remotedram/remotedram/internal/transport/device"
)

// acceleratorTransports maps the name of each accelerator's UCT component to the name of its transport.
var acceleratorTransports = map[string]string{"cuda_cpy": "cuda_copy", "rocm_cpy": "rocm_copy", "gaudi_gdr": "gaudi_gdr", "ze_cpy": "ze_copy"}

const (
	// maxCopiers bounds a driver's concurrent copies.
	maxCopiers = 8
	// maxCopy bounds one call of rd_copy, whose length is an unsigned int.
	maxCopy = 1 << 30
)

// OpenAccelerators starts the drivers that UCX has for these families, such as "cuda". They are never closed.
func OpenAccelerators(families ...string) (drivers []device.Driver) {
	for d := range domains(func(component string) bool {
		return acceleratorTransports[component] != "" && slices.Contains(families, familyOf(component))
	}) {
		a := &accelerator{domain: d, devices: map[deviceKey]*device.Device{}, copiers: make(chan *C.rd_copier, maxCopiers)}
		// Opening one copier shows whether the driver can copy at all. The others are opened on first use.
		if first, err := a.openCopier(); err == nil {
			a.canCopy = true
			for range maxCopiers - 1 {
				a.copiers <- nil
			}
			a.copiers <- first
		}
		drivers = append(drivers, a)
	}
	return drivers
}

// accelerator implements [device.Driver] on a UCT memory domain.
type accelerator struct {
	*domain
	canCopy bool
	// copiers is the pool of idle copiers. A nil element stands for a copier that has not been opened yet.
	copiers chan *C.rd_copier

	mu sync.Mutex
	// devices has one Device for each key, so that callers can compare devices by pointer.
	devices map[deviceKey]*device.Device
}

// deviceKey identifies one type of memory on one accelerator.
type deviceKey struct {
	memory C.ucs_memory_type_t
	device C.ucs_sys_device_t
}

func (a *accelerator) Transport() string { return acceleratorTransports[a.component] }
func (a *accelerator) CanCopy() bool     { return a.canCopy }

func (a *accelerator) Family() string  { return familyOf(a.component) }
func (a *accelerator) KeepsPins() bool { return a.Family() == "rocm" }

func (a *accelerator) NeedsCallersThread() bool {
	return a.Family() == "cuda" && !bool(C.rd_has_active_context())
}

func familyOf(component string) string {
	family, _, _ := strings.Cut(component, "_")
	return family
}

// query asks the driver for these attributes of b. It reports false if the driver cannot answer.
func (a *accelerator) query(b []byte, fields C.uint64_t) (attributes C.uct_md_mem_attr_t, ok bool) {
	status := C.rd_identify(a.handle, addressOf(b), C.size_t(len(b)), fields, &attributes)
	return attributes, status == C.UCS_OK
}

func (a *accelerator) Identify(b []byte) (device.Allocation, bool) {
	attributes, ok := a.query(b, C.UCT_MD_MEM_ATTR_FIELD_MEM_TYPE|C.UCT_MD_MEM_ATTR_FIELD_SYS_DEV|
		C.UCT_MD_MEM_ATTR_FIELD_BASE_ADDRESS|C.UCT_MD_MEM_ATTR_FIELD_ALLOC_LENGTH)
	if !ok || attributes.mem_type == C.UCS_MEMORY_TYPE_HOST || attributes.mem_type >= C.UCS_MEMORY_TYPE_LAST {
		return device.Allocation{}, false
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	key := deviceKey{attributes.mem_type, attributes.sys_dev}
	if a.devices[key] == nil {
		d := &device.Device{Driver: a, Type: typeName(key.memory)}
		if key.device != C.UCS_SYS_DEVICE_ID_UNKNOWN {
			d.Name = C.GoString(C.ucs_topo_sys_device_get_name(key.device))
			d.PCIAddress = pciAddressOf(key.device)
		}
		d.Exports = bool(C.rd_can_export(a.handle, addressOf(b), C.size_t(len(b))))
		a.devices[key] = d
	}
	start := uintptr(attributes.base_address)
	return device.Allocation{Start: start, End: start + uintptr(attributes.alloc_length), Device: a.devices[key]}, true
}

// pciAddressOf returns a device's address, such as "0000:3b:00.0", or "" if UCX does not know it.
func pciAddressOf(id C.ucs_sys_device_t) string {
	var buffer [32]C.char
	C.ucs_topo_sys_device_bdf_name(id, &buffer[0], C.size_t(len(buffer)))
	address := C.GoString(&buffer[0])
	// For a device that it does not know, UCX writes a placeholder such as "<invalid>".
	if !strings.Contains(address, ":") {
		return ""
	}
	return address
}

func (a *accelerator) openCopier() (*C.rd_copier, error) {
	transport, name := cString(a.Transport()), cString(a.transports[a.Transport()])
	copier := new(C.rd_copier)
	if err := statusError("open UCX's "+a.Transport(), C.rd_copier_open(copier, a.handle, transport, name)); err != nil {
		return nil, err
	}
	return copier, nil
}

// Copy waits for an idle copier, since each may be used by only one thread at a time. Each copier has its own CUDA
// stream, so concurrent calls overlap.
func (a *accelerator) Copy(onDevice, host []byte, toDevice bool) (err error) {
	copier := <-a.copiers
	defer func() { a.copiers <- copier }()
	if copier == nil {
		copier, err = a.openCopier()
	}
	for at := 0; at < len(host) && err == nil; at += maxCopy {
		length := C.uint(min(len(host)-at, maxCopy))
		err = statusError("copy", C.rd_copy(copier, addressOf(onDevice[at:]), addressOf(host[at:]), length, C.bool(toDevice)))
	}
	runtime.KeepAlive(onDevice) // This may be Go memory, if the locator's cache was stale.
	runtime.KeepAlive(host)
	return err
}

// Pin supports only CUDA, which is the only driver that needs it.
func (a *accelerator) Pin(host []byte) (unpin func(), err error) {
	if a.Family() != "cuda" {
		return nil, fmt.Errorf("pin memory for %s: %w", a.Family(), errors.ErrUnsupported)
	}
	var pinned C.rd_pinned
	status := C.rd_pin(a.handle, addressOf(host), C.size_t(len(host)), &pinned)
	if err := statusError("pin memory for cuda", status); err != nil {
		return nil, err
	}
	return func() { C.rd_unpin(a.handle, pinned) }, nil
}
