//go:build ucx

package binding

/*
#cgo LDFLAGS: -lucp -lucs
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "worker.h"

extern char **environ;

static ucs_status_t rd_map(ucp_context_h context, uintptr_t address, size_t length, ucs_memory_type_t type, ucp_mem_h *memh) {
  ucp_mem_map_params_t params = {
      .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
      .address = (void *)address,
      .length = length,
      .memory_type = type,
  };
  return ucp_mem_map(context, &params, memh);
}

static bool rd_has_setting_ending(const char *ending) {
  size_t length = strlen(ending);
  for (char **entry = environ; entry != NULL && *entry != NULL; entry++) {
    size_t name_length = strcspn(*entry, "=");
    if (strncmp(*entry, "UCX_", 4) == 0 && name_length >= length && strncmp(*entry + name_length - length, ending, length) == 0) return true;
  }
  return false;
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
	"sync/atomic"
	"unsafe"

	"github.com/remotedram/remotedram/internal/base/fork"
	"github.com/remotedram/remotedram/internal/base/memory"
)

// Version returns the version of the UCX library in use.
func Version() string { return C.GoString(C.ucp_get_version_string()) }

// AtLeast reports whether the UCX library in use has this version or a later one.
func AtLeast(major, minor int) bool {
	var hasMajor, hasMinor, hasRelease C.uint
	C.ucp_get_version(&hasMajor, &hasMinor, &hasRelease)
	return int(hasMajor) > major || int(hasMajor) == major && int(hasMinor) >= minor
}

// HasSettingEnding reports whether the name of any UCX_* variable in the environment has this ending.
func HasSettingEnding(ending string) bool { return bool(C.rd_has_setting_ending(cString(ending))) }

// Setting returns the environment variable UCX_name as UCX sees it. It asks libc, because in a C library Go's copy of
// the environment lacks whatever the program has set since Go started.
func Setting(name string) (value string, set bool) {
	found := C.getenv(cString("UCX_" + name))
	return C.GoString(found), found != nil
}

// cString returns s as a C string in Go's memory, which needs no freeing. It is for calls that do not keep the pointer.
func cString(s string) *C.char { return (*C.char)(unsafe.Pointer(unsafe.StringData(s + "\x00"))) }

// addressOf returns b's address as an integer for C. The caller must keep b alive and in place while C uses it.
func addressOf(b []byte) C.uintptr_t { return C.uintptr_t(memory.Address(b)) }

// statusError returns nil for UCS_OK, and otherwise an error that says what failed.
func statusError(what string, status C.ucs_status_t) error {
	if status == C.UCS_OK {
		return nil
	}
	return fmt.Errorf("%s: %s", what, C.GoString(C.ucs_status_string(status)))
}

// Context is a UCP context: UCX with one choice of devices, transports and features. It is safe for concurrent use.
type Context struct {
	handle C.ucp_context_h
	locked atomic.Int64
}

// LockedBytes returns the size of the host memory that is registered with the context.
func (c *Context) LockedBytes() uint64 { return uint64(c.locked.Load()) }

// KnowsSetting reports whether this version of UCX has a setting of its upper layer, UCP. Those of transports do not count.
func KnowsSetting(name string) bool { return strings.Contains(printedSettings(), "UCX_"+name+"=") }

var printedSettings = sync.OnceValue(func() string {
	// UCX loads its modules when it first reads its settings, and a child that was forked halfway could not finish that.
	defer fork.Delay()()
	var config *C.ucp_config_t
	if C.ucp_config_read(nil, nil, &config) != C.UCS_OK {
		return "" // NewContext reports this error.
	}
	defer C.ucp_config_release(config)
	return printed(func(stream *C.FILE) { C.ucp_config_print(config, stream, cString(""), C.UCS_CONFIG_PRINT_CONFIG) })
})

// NewContext starts a context. Settings are named like UCX's environment variables without the "UCX_", and override
// them. UCX refuses or warns of any that it does not use. The context supports active messages, and also remote memory access
// if rma is set.
func NewContext(settings map[string]string, rma bool) (*Context, error) {
	// UCX loads its modules here, and a child that was forked halfway could not finish that.
	defer fork.Delay()()
	var config *C.ucp_config_t
	if err := statusError("read the UCX_* variables", C.ucp_config_read(nil, nil, &config)); err != nil {
		return nil, err
	}
	defer C.ucp_config_release(config)
	for name, value := range settings {
		status := C.ucp_config_modify(config, cString(name), cString(value))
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
	// A forked child must not keep this process's queue pairs and pinned memory alive. UCX does not say which
	// descriptors are its own, but a child cannot use any RDMA device that its parent opened, so it closes them all.
	for fd := range OpenFiles("/dev/infiniband/") {
		fork.CloseInChild(fd)
	}
	return &Context{handle: handle}, nil
}

// OpenFiles returns the paths of this process's open files that start with prefix, by descriptor.
func OpenFiles(prefix string) map[int]string {
	paths := map[int]string{}
	links, _ := filepath.Glob("/proc/self/fd/*") // The pattern is valid.
	for _, link := range links {
		path, _ := os.Readlink(link) // The descriptor may have been closed meanwhile.
		fd, err := strconv.Atoi(filepath.Base(link))
		if err == nil && strings.HasPrefix(path, prefix) {
			paths[fd] = path
		}
	}
	return paths
}

var resourceLine = regexp.MustCompile(`(?m)resource \d.* (\S+/\S+)\s*$`)

// Transports returns the context's transports, each as "transport/device". It parses them from UCX's printed
// description of the context.
func (c *Context) Transports() (names []string) {
	text := printed(func(stream *C.FILE) { C.ucp_context_print_info(c.handle, stream) })
	for _, match := range resourceLine.FindAllStringSubmatch(text, -1) {
		names = append(names, match[1])
	}
	return names
}

// Close ends the context. Its workers and registrations must have been closed first.
func (c *Context) Close() { C.ucp_cleanup(c.handle) }

// Registration is a range of memory that the context's devices can reach.
type Registration struct {
	context *Context
	handle  C.ucp_mem_h
	memory  C.ucs_memory_type_t
	pinner  runtime.Pinner
	// locked is its part of [Context.LockedBytes].
	locked int64
	// Pack returns the rkey, for the peer's [Endpoint.Unpack]. The caller must not change it. Whoever has it can read and
	// write the whole range, because UCX gives a NIC both rights whatever it is asked for.
	Pack func() ([]byte, error)
}

// Register registers host memory, which must not be empty. Go memory stays pinned until [Registration.Close].
func (c *Context) Register(b []byte) (r *Registration, err error) {
	// The caller may be locked to a thread that has a CUDA context. There UCX would also pin b for CUDA, which no other
	// thread could undo. A new goroutine never runs on a locked thread.
	var otherThread sync.WaitGroup
	otherThread.Go(func() { r, err = c.RegisterOnThisThread(b) })
	otherThread.Wait()
	return r, err
}

// RegisterOnThisThread is [Context.Register] for a caller that has chosen its thread's CPUs. The thread must have no CUDA context.
func (c *Context) RegisterOnThisThread(b []byte) (*Registration, error) {
	return c.register(b, C.UCS_MEMORY_TYPE_HOST)
}

// RegistersConcurrently reports whether registrations with one context run side by side, given that its cache of them is off.
// UCX 1.13 holds the context's spin lock throughout each.
func RegistersConcurrently() bool { return AtLeast(1, 14) }

// RegisterAs registers device memory. memoryType is UCX's name for its type, such as "cuda".
func (c *Context) RegisterAs(b []byte, memoryType string) (*Registration, error) {
	return c.register(b, typeNamed(memoryType))
}

func (c *Context) register(b []byte, memoryType C.ucs_memory_type_t) (*Registration, error) {
	r := &Registration{context: c, memory: memoryType}
	r.pinner.Pin(unsafe.SliceData(b))
	var handle C.ucp_mem_h
	if err := statusError("register memory", C.rd_map(c.handle, addressOf(b), C.size_t(len(b)), memoryType, &handle)); err != nil {
		r.pinner.Unpin()
		return nil, err
	}
	r.handle, r.Pack = handle, sync.OnceValues(r.pack)
	if memoryType == C.UCS_MEMORY_TYPE_HOST {
		r.locked = int64(len(b))
		c.locked.Add(r.locked)
	}
	return r, nil
}

func (r *Registration) pack() ([]byte, error) {
	var packed unsafe.Pointer
	var size C.size_t
	if err := statusError("pack an rkey", C.ucp_rkey_pack(r.context.handle, r.handle, &packed, &size)); err != nil {
		return nil, err
	}
	defer C.ucp_rkey_buffer_release(packed)
	return withChecksum(C.GoBytes(packed, C.int(size))), nil
}

// Close ends the registration. No transfer may be using it.
func (r *Registration) Close() {
	C.ucp_mem_unmap(r.context.handle, r.handle)
	r.context.locked.Add(-r.locked)
	r.pinner.Unpin()
}

// Buffer is registered memory off the Go heap.
type Buffer struct {
	Bytes        []byte
	Registration *Registration
	mapping      *memory.Mapping
}

// Alloc maps and registers a buffer of size bytes.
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

// Close frees the buffer. No transfer may be using it.
func (b *Buffer) Close() {
	b.Registration.Close()
	_ = b.mapping.Close()
}
