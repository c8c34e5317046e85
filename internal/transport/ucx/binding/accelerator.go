//go:build ucx

package binding

/*
#include <stdlib.h>
#include <unistd.h>
#include <ucs/sys/topo/base/topo.h>
#include "copier.h"
*/
import "C"

import (
	"runtime"
	"slices"
	"strings"
	"sync"
	"unsafe"

	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/transport/device"
)

// acceleratorTransports is keyed by component.
var acceleratorTransports = map[string]string{"cuda_cpy": "cuda_copy", "rocm_cpy": "rocm_copy", "gaudi_gdr": "gaudi_gdr", "ze_cpy": "ze_copy"}

const (
	maxCopiers = 8
	maxCopy    = 1 << 30
)

// OpenAccelerators starts the drivers that UCX finds of these families. They are never closed.
func OpenAccelerators(families ...string) (drivers []device.Driver) {
	for d := range domains(func(component string) bool {
		return acceleratorTransports[component] != "" && slices.Contains(families, familyOf(component))
	}) {
		a := &accelerator{domain: d, devices: map[place]*device.Device{}, copiers: make(chan *C.rd_copier, maxCopiers)}
		first, _ := a.openCopier()
		if a.canCopy = first != nil; a.canCopy {
			for range maxCopiers - 1 {
				a.copiers <- nil
			}
			a.copiers <- first
		}
		drivers = append(drivers, a)
	}
	return drivers
}

// accelerator is a [device.Driver].
type accelerator struct {
	*domain
	canCopy bool
	// copiers has nil for one that is yet to be opened.
	copiers chan *C.rd_copier

	mu      sync.Mutex
	devices map[place]*device.Device
}

type place struct {
	memory C.ucs_memory_type_t
	device C.ucs_sys_device_t
}

func (a *accelerator) Transport() string { return acceleratorTransports[a.component] }
func (a *accelerator) CanCopy() bool     { return a.canCopy }

func (a *accelerator) Family() string  { return familyOf(a.component) }
func (a *accelerator) KeepsPins() bool { return a.Family() == "rocm" }

func familyOf(component string) string {
	family, _, _ := strings.Cut(component, "_")
	return family
}

func (a *accelerator) query(b []byte, fields C.uint64_t) (about C.uct_md_mem_attr_t, ok bool) {
	return about, C.rd_identify(a.handle, C.uintptr_t(memory.Address(b)), C.size_t(len(b)), fields, &about) == C.UCS_OK
}

func (a *accelerator) Identify(b []byte) (device.Allocation, bool) {
	about, ok := a.query(b, C.UCT_MD_MEM_ATTR_FIELD_MEM_TYPE|C.UCT_MD_MEM_ATTR_FIELD_SYS_DEV|
		C.UCT_MD_MEM_ATTR_FIELD_BASE_ADDRESS|C.UCT_MD_MEM_ATTR_FIELD_ALLOC_LENGTH)
	if !ok || about.mem_type == C.UCS_MEMORY_TYPE_HOST || about.mem_type >= C.UCS_MEMORY_TYPE_LAST {
		return device.Allocation{}, false
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	where := place{about.mem_type, about.sys_dev}
	if a.devices[where] == nil {
		d := &device.Device{Driver: a, Type: typeName(where.memory)}
		if where.device != C.UCS_SYS_DEVICE_ID_UNKNOWN {
			d.Name = C.GoString(C.ucs_topo_sys_device_get_name(where.device))
		}
		if exported, ok := a.query(b, C.UCT_MD_MEM_ATTR_FIELD_DMABUF_FD); ok && exported.dmabuf_fd >= 0 {
			d.Exports = true
			C.close(exported.dmabuf_fd)
		}
		a.devices[where] = d
	}
	start := uintptr(about.base_address)
	return device.Allocation{Start: start, End: start + uintptr(about.alloc_length), Device: a.devices[where]}, true
}

func (a *accelerator) openCopier() (*C.rd_copier, error) {
	transport, name := C.CString(a.Transport()), C.CString(a.transports[a.Transport()])
	defer C.free(unsafe.Pointer(transport))
	defer C.free(unsafe.Pointer(name))
	copier := new(C.rd_copier)
	if err := statusError("open UCX's "+a.Transport(), C.rd_copier_open(copier, a.handle, transport, name)); err != nil {
		return nil, err
	}
	return copier, nil
}

func (a *accelerator) Copy(onDevice, host []byte, toDevice bool) (err error) {
	copier := <-a.copiers
	defer func() { a.copiers <- copier }()
	if copier == nil {
		copier, err = a.openCopier()
	}
	var direction C.int
	if toDevice {
		direction = 1
	}
	for at := 0; at < len(host) && err == nil; at += maxCopy {
		length := C.uint(min(len(host)-at, maxCopy))
		err = statusError("copy", C.rd_copy(copier, C.uintptr_t(memory.Address(onDevice[at:])), C.uintptr_t(memory.Address(host[at:])), length, direction))
	}
	runtime.KeepAlive(onDevice) // which is the host's, if an answer was out of date
	runtime.KeepAlive(host)
	return err
}

func (a *accelerator) Pin(host []byte) {
	// CUDA's does nothing if the memory is pinned already, or if the thread has no context.
	if a.Family() == "cuda" {
		C.rd_pin(a.handle, C.uintptr_t(memory.Address(host)), C.size_t(len(host)))
	}
}
