//go:build ucx

// Package cuda gives tests the memory of a CUDA driver, real or pretend, without linking one.
package cuda

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>

static int call(const char *name, uintptr_t a, uintptr_t b, uintptr_t c) {
  return ((int (*)(uintptr_t, uintptr_t, uintptr_t))dlsym(RTLD_DEFAULT, name))(a, b, c);
}

static int count_devices(void) {
  int count = 0;
  return call("cuInit", 0, 0, 0) || call("cuDeviceGetCount", (uintptr_t)&count, 0, 0) ? 0 : count;
}

// on_device leaves no context on the thread, because most threads of a Go program have none.
static int on_device(int device, const char *name, uintptr_t a, uintptr_t b, uintptr_t c) {
  uintptr_t context;
  int status = call("cuDevicePrimaryCtxRetain", (uintptr_t)&context, device, 0);
  if (status != 0 || (status = call("cuCtxPushCurrent_v2", context, 0, 0)) != 0) return status;
  if ((status = call(name, a, b, c)) == 0) status = call("cuCtxSynchronize", 0, 0, 0);
  call("cuCtxPopCurrent_v2", (uintptr_t)&context, 0, 0);
  return status;
}

static void *allocate(int device, size_t size) {
  void *address;
  return on_device(device, "cuMemAlloc_v2", (uintptr_t)&address, size, 0) == 0 ? address : NULL;
}

static int release(int device, void *address) { return on_device(device, "cuMemFree_v2", (uintptr_t)address, 0, 0); }
static int copy(int device, void *to, void *from, size_t size) { return on_device(device, "cuMemcpy", (uintptr_t)to, (uintptr_t)from, size); }
*/
import "C"

import (
	"errors"
	"fmt"
	"sync/atomic"
	"unsafe"
)

// Load opens libraries in order, before UCX looks for them, and returns the number of devices.
func Load(libraries ...string) (int, error) {
	for _, library := range libraries {
		name := C.CString(library)
		defer C.free(unsafe.Pointer(name))
		if C.dlopen(name, C.RTLD_NOW|C.RTLD_GLOBAL) == nil {
			return 0, fmt.Errorf("cannot load %s", library)
		}
	}
	if count := int(C.count_devices()); count > 0 {
		return count, nil
	}
	return 0, errors.New("the CUDA driver finds no device")
}

// Variable returns a counter or switch of the pretend driver, or nil if the driver is real.
func Variable(name string) *atomic.Int64 {
	symbol := C.CString("pretend_" + name)
	defer C.free(unsafe.Pointer(symbol))
	return (*atomic.Int64)(C.dlsym(nil, symbol))
}

// Buffer is memory on a device. Its methods panic if the driver fails.
type Buffer struct {
	Bytes  []byte
	device C.int
}

// New copies host, which must not be empty, into new memory on a device.
func New(device int, host []byte) Buffer {
	address := C.allocate(C.int(device), C.size_t(len(host)))
	if address == nil {
		panic(fmt.Sprintf("no %d bytes on device %d", len(host), device))
	}
	b := Buffer{unsafe.Slice((*byte)(address), len(host)), C.int(device)}
	b.copy(b.Bytes, host)
	return b
}

func (b Buffer) copy(to, from []byte) {
	check(C.copy(b.device, unsafe.Pointer(unsafe.SliceData(to)), unsafe.Pointer(unsafe.SliceData(from)), C.size_t(len(to))))
}

// CopyTo fills host, which is as long as the buffer, and returns it.
func (b Buffer) CopyTo(host []byte) []byte {
	b.copy(host, b.Bytes)
	return host
}

// Free gives the memory back.
func (b Buffer) Free() { check(C.release(b.device, unsafe.Pointer(unsafe.SliceData(b.Bytes)))) }

func check(status C.int) {
	if status != 0 {
		panic(fmt.Sprint("CUDA error ", status))
	}
}
