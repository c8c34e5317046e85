//go:build ucx

package binding

/*
#cgo LDFLAGS: -lucp -lucs
#include <stdio.h>
#include <stdlib.h>
#include "link.h"

static ucs_status_t rd_map(ucp_context_h context, uintptr_t address, size_t length, ucs_memory_type_t type, ucp_mem_h *memh) {
  ucp_mem_map_params_t params = {
      .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
      .address = (void *)address,
      .length = length,
      .memory_type = type,
  };
  return ucp_mem_map(context, &params, memh);
}

// The caller frees the text.
static char *rd_describe(ucp_context_h context) {
  char *text = NULL;
  size_t size;
  FILE *stream = open_memstream(&text, &size);
  if (stream != NULL) {
    ucp_context_print_info(context, stream);
    fclose(stream);
  }
  return text;
}
*/
import "C"

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"unsafe"

	"github.com/remotedram/remotedram/internal/base/fork"
	"github.com/remotedram/remotedram/internal/base/memory"
)

// Version returns that of the UCX library in use.
func Version() string { return C.GoString(C.ucp_get_version_string()) }

// Setting returns the variable UCX_name as UCX sees it. In a C library, Go's own copy of
// the environment lacks what the program has set since it started.
func Setting(name string) (value string, set bool) {
	variable := C.CString("UCX_" + name)
	defer C.free(unsafe.Pointer(variable))
	found := C.getenv(variable)
	return C.GoString(found), found != nil
}

func statusError(what string, status C.ucs_status_t) error {
	if status == C.UCS_OK {
		return nil
	}
	return fmt.Errorf("%s: %s", what, C.GoString(C.ucs_status_string(status)))
}

// Context is UCX with one choice of devices and features. It is safe for concurrent use.
type Context struct {
	handle C.ucp_context_h
}

// NewContext starts UCX. Settings are named as UCX's variables are, without
// "UCX_", and override them. Without rma, no peer can touch this process's memory.
func NewContext(settings map[string]string, rma bool) (*Context, error) {
	// UCX loads its modules here, and a child could not finish that.
	defer fork.Delay()()
	var config *C.ucp_config_t
	if err := statusError("read the UCX_* variables", C.ucp_config_read(nil, nil, &config)); err != nil {
		return nil, err
	}
	defer C.ucp_config_release(config)
	for name, value := range settings {
		cName, cValue := C.CString(name), C.CString(value)
		status := C.ucp_config_modify(config, cName, cValue)
		C.free(unsafe.Pointer(cName))
		C.free(unsafe.Pointer(cValue))
		if err := statusError(fmt.Sprintf("set UCX_%s=%s", name, value), status); err != nil {
			return nil, err
		}
	}
	params := C.ucp_params_t{
		field_mask:        C.UCP_PARAM_FIELD_FEATURES | C.UCP_PARAM_FIELD_MT_WORKERS_SHARED,
		features:          C.UCP_FEATURE_AM | C.UCP_FEATURE_WAKEUP,
		mt_workers_shared: 1,
	}
	if rma {
		params.features |= C.UCP_FEATURE_RMA
	}
	var handle C.ucp_context_h
	if err := statusError("start UCX on "+settings["NET_DEVICES"], C.ucp_init(&params, config, &handle)); err != nil {
		return nil, err
	}
	closeDevicesInChild()
	return &Context{handle}, nil
}

// closeDevicesInChild keeps a forked child from holding this process's queue pairs and pinned memory.
// UCX does not say which descriptors are its own, but a child can use no RDMA device that its parent opened.
func closeDevicesInChild() {
	descriptors, _ := filepath.Glob("/proc/self/fd/*") // the pattern is valid
	for _, descriptor := range descriptors {
		file, _ := os.Readlink(descriptor) // it may have been closed
		fd, err := strconv.Atoi(filepath.Base(descriptor))
		if err == nil && strings.HasPrefix(file, "/dev/infiniband/") {
			fork.CloseInChild(fd)
		}
	}
}

var resourceLine = regexp.MustCompile(`(?m)resource \d.* (\S+/\S+)\s*$`)

// Transports returns those that the context has, each as "transport/device".
func (c *Context) Transports() (names []string) {
	text := C.rd_describe(c.handle)
	defer C.free(unsafe.Pointer(text))
	for _, match := range resourceLine.FindAllStringSubmatch(C.GoString(text), -1) {
		names = append(names, match[1])
	}
	return names
}

// Close ends the context, after its links and registrations.
func (c *Context) Close() { C.ucp_cleanup(c.handle) }

// Registration is memory that the context's devices can reach.
type Registration struct {
	context *Context
	handle  C.ucp_mem_h
	memory  C.ucs_memory_type_t
	pinner  runtime.Pinner
}

// Register registers host memory, which is not empty. Go memory stays pinned meanwhile.
func (c *Context) Register(b []byte) (r *Registration, err error) {
	// On a caller's thread that has a CUDA context, UCX would also pin b for CUDA, which no other thread could undo.
	var elsewhere sync.WaitGroup
	elsewhere.Go(func() { r, err = c.register(b, C.UCS_MEMORY_TYPE_HOST) })
	elsewhere.Wait()
	return r, err
}

// RegisterAs is Register for a device's memory, of a type that UCX has named.
func (c *Context) RegisterAs(b []byte, memoryType string) (*Registration, error) {
	return c.register(b, typeNamed(memoryType))
}

func (c *Context) register(b []byte, memoryType C.ucs_memory_type_t) (*Registration, error) {
	r := &Registration{context: c, memory: memoryType}
	r.pinner.Pin(unsafe.SliceData(b))
	var handle C.ucp_mem_h
	if err := statusError("register memory", C.rd_map(c.handle, C.uintptr_t(memory.Address(b)), C.size_t(len(b)), memoryType, &handle)); err != nil {
		r.pinner.Unpin()
		return nil, err
	}
	r.handle = handle
	return r, nil
}

// Pack returns the rkey, which lets its holder read and write the memory.
func (r *Registration) Pack() ([]byte, error) {
	var packed unsafe.Pointer
	var size C.size_t
	if err := statusError("pack an rkey", C.ucp_rkey_pack(r.context.handle, r.handle, &packed, &size)); err != nil {
		return nil, err
	}
	defer C.ucp_rkey_buffer_release(packed)
	return withChecksum(C.GoBytes(packed, C.int(size))), nil
}

// Close ends the registration, once no transfer uses it.
func (r *Registration) Close() {
	C.ucp_mem_unmap(r.context.handle, r.handle)
	r.pinner.Unpin()
}

// Buffer is registered memory off the Go heap.
type Buffer struct {
	Bytes        []byte
	Registration *Registration
	mapping      *memory.Mapping
}

// Alloc returns a buffer of size bytes.
func (c *Context) Alloc(size int) (*Buffer, error) {
	mapping, err := memory.Anonymous(size)
	if err != nil {
		return nil, err
	}
	registration, err := c.Register(mapping.Bytes)
	if err != nil {
		_ = mapping.Close()
		return nil, memory.ExplainPin(uint64(size), err)
	}
	return &Buffer{mapping.Bytes, registration, mapping}, nil
}

// Close frees the buffer, once no transfer uses it.
func (b *Buffer) Close() {
	b.Registration.Close()
	_ = b.mapping.Close()
}
