//go:build ucx

package binding

/*
#cgo LDFLAGS: -luct
#include <uct/api/uct.h>
#include <stdlib.h>
#include "probe.h"

// UCX's values differ between versions, so types go by their names.
static const char *rd_type_name(ucs_memory_type_t type) { return ucs_memory_type_names[type]; }
*/
import "C"

import (
	"iter"
	"maps"
	"slices"
	"unsafe"

	"github.com/remotedram/remotedram/internal/base/fork"
)

// typeName returns UCX's name for a type of memory, such as "cuda-managed".
func typeName(t C.ucs_memory_type_t) string { return C.GoString(C.rd_type_name(t)) }

// typeNamed is the inverse of typeName. It returns UCS_MEMORY_TYPE_LAST for an unknown name.
func typeNamed(name string) C.ucs_memory_type_t {
	t := C.ucs_memory_type_t(0)
	for t < C.UCS_MEMORY_TYPE_LAST && typeName(t) != name {
		t++
	}
	return t
}

// domain is an open UCT memory domain, which stands for one NIC or one accelerator driver. UCT is the layer below UCP,
// and only it reports what a device can do.
type domain struct {
	component, name string
	handle          C.uct_md_h
	attributes      C.uct_md_attr_t
	// transports maps the name of each of the domain's transports to the name of its first device.
	transports map[string]string
}

// domains opens and yields the memory domains of the wanted components, and skips any that fail to open. The caller
// owns each domain's handle.
func domains(wanted func(component string) bool) iter.Seq[*domain] {
	return func(yield func(*domain) bool) {
		// UCX loads its modules here, and a child that was forked halfway could not finish that.
		defer fork.Delay()()
		var components *C.uct_component_h
		var count C.uint
		if C.uct_query_components(&components, &count) != C.UCS_OK {
			return
		}
		defer C.uct_release_component_list(components)
		for _, component := range unsafe.Slice(components, count) {
			attributes := C.uct_component_attr_t{field_mask: C.UCT_COMPONENT_ATTR_FIELD_NAME}
			if C.uct_component_query(component, &attributes) != C.UCS_OK || !wanted(C.GoString(&attributes.name[0])) {
				continue
			}
			for _, name := range domainNames(component) {
				if d := openDomain(component, C.GoString(&attributes.name[0]), name); d != nil && !yield(d) {
					return
				}
			}
		}
	}
}

// domainNames lists a component's memory domains. It asks twice: first for their number, and then for their names.
func domainNames(component C.uct_component_h) (names []string) {
	attributes := C.uct_component_attr_t{field_mask: C.UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT}
	if C.uct_component_query(component, &attributes) != C.UCS_OK || attributes.md_resource_count == 0 {
		return nil
	}
	attributes.field_mask = C.UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES
	attributes.md_resources = (*C.uct_md_resource_desc_t)(C.calloc(C.size_t(attributes.md_resource_count), C.sizeof_uct_md_resource_desc_t))
	defer C.free(unsafe.Pointer(attributes.md_resources))
	if C.uct_component_query(component, &attributes) != C.UCS_OK {
		return nil
	}
	for _, resource := range unsafe.Slice(attributes.md_resources, attributes.md_resource_count) {
		names = append(names, C.GoString(&resource.md_name[0]))
	}
	return names
}

// openDomain returns nil if the domain cannot be opened or queried.
func openDomain(component C.uct_component_h, componentName, name string) *domain {
	var config *C.uct_md_config_t
	if C.uct_md_config_read(component, nil, nil, &config) != C.UCS_OK {
		return nil
	}
	defer C.uct_config_release(unsafe.Pointer(config))
	var handle C.uct_md_h
	if C.uct_md_open(component, cString(name), config, &handle) != C.UCS_OK {
		return nil
	}
	var attributes C.uct_md_attr_t
	var resources *C.uct_tl_resource_desc_t
	var count C.uint
	if C.uct_md_query(handle, &attributes) != C.UCS_OK || C.uct_md_query_tl_resources(handle, &resources, &count) != C.UCS_OK {
		C.uct_md_close(handle)
		return nil
	}
	defer C.uct_release_tl_resource_list(resources)
	d := &domain{componentName, name, handle, attributes, map[string]string{}}
	// Going backward leaves each transport's first device in the map.
	for _, resource := range slices.Backward(unsafe.Slice(resources, count)) {
		d.transports[C.GoString(&resource.tl_name[0])] = C.GoString(&resource.dev_name[0])
	}
	return d
}

// NIC describes what UCX can do with one RDMA device.
type NIC struct {
	Transports []string
	// Registers lists the types of memory that the NIC can register directly. If TakesDMABuf is set, it can also
	// register memory that its driver exports as a dma-buf.
	Registers   []string
	TakesDMABuf bool
}

// NICs opens the RDMA devices of these UCT components, and describes them by device name without a port.
func NICs(components []string) map[string]NIC {
	nics := map[string]NIC{}
	for d := range domains(func(component string) bool { return slices.Contains(components, component) }) {
		nic := NIC{TakesDMABuf: bool(C.rd_takes_dmabuf(&d.attributes))}
		for t := range C.ucs_memory_type_t(C.UCS_MEMORY_TYPE_LAST) {
			if d.attributes.cap.reg_mem_types>>t&1 != 0 {
				nic.Registers = append(nic.Registers, typeName(t))
			}
		}
		nic.Transports = slices.Sorted(maps.Keys(d.transports))
		nics[d.name] = nic
		C.uct_md_close(d.handle)
	}
	return nics
}

// RaisesEvents reports whether a transport, whose component has the same name, wakes a sleeping worker when a message
// arrives. It opens an interface on the first device that has the transport, and reports false if it cannot.
func RaisesEvents(transport string) (raises bool) {
	for d := range domains(func(component string) bool { return component == transport }) {
		device, found := d.transports[transport]
		raises = found && bool(C.rd_raises_events(d.handle, cString(transport), cString(device)))
		C.uct_md_close(d.handle)
		if found {
			break
		}
	}
	return raises
}
