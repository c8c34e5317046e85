//go:build ucx

package binding

/*
#cgo LDFLAGS: -luct
#include <uct/api/uct.h>
#include <stdlib.h>

// UCX's values differ between versions, so types go by their names.
static const char *rd_type_name(ucs_memory_type_t type) { return ucs_memory_type_names[type]; }
*/
import "C"

import (
	"iter"
	"slices"
	"strings"
	"sync"
	"unsafe"

	"github.com/remotedram/remotedram/internal/base/fork"
)

func typeName(t C.ucs_memory_type_t) string { return C.GoString(C.rd_type_name(t)) }

func typeNamed(name string) C.ucs_memory_type_t {
	t := C.ucs_memory_type_t(0)
	for t < C.UCS_MEMORY_TYPE_LAST && typeName(t) != name {
		t++
	}
	return t
}

// domain is one of UCT's memory domains. That layer lies below UCP, and alone tells what a device can do.
type domain struct {
	component, name string
	handle          C.uct_md_h
	attributes      C.uct_md_attr_t
	// transports is keyed by the transport's name, and has that of its first device.
	transports map[string]string
}

// domains opens those of the wanted components that work. The caller closes them.
func domains(wanted func(component string) bool) iter.Seq[*domain] {
	return func(yield func(*domain) bool) {
		// UCX loads its modules here, and a child could not finish that.
		defer fork.Delay()()
		var components *C.uct_component_h
		var count C.uint
		if C.uct_query_components(&components, &count) != C.UCS_OK {
			return
		}
		defer C.uct_release_component_list(components)
		for _, component := range unsafe.Slice(components, count) {
			about := C.uct_component_attr_t{field_mask: C.UCT_COMPONENT_ATTR_FIELD_NAME}
			if C.uct_component_query(component, &about) != C.UCS_OK || !wanted(C.GoString(&about.name[0])) {
				continue
			}
			for _, name := range domainNames(component) {
				if d := openDomain(component, C.GoString(&about.name[0]), name); d != nil && !yield(d) {
					return
				}
			}
		}
	}
}

func domainNames(component C.uct_component_h) (names []string) {
	about := C.uct_component_attr_t{field_mask: C.UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT}
	if C.uct_component_query(component, &about) != C.UCS_OK || about.md_resource_count == 0 {
		return nil
	}
	about.field_mask = C.UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES
	about.md_resources = (*C.uct_md_resource_desc_t)(C.calloc(C.size_t(about.md_resource_count), C.sizeof_uct_md_resource_desc_t))
	defer C.free(unsafe.Pointer(about.md_resources))
	if C.uct_component_query(component, &about) != C.UCS_OK {
		return nil
	}
	for _, resource := range unsafe.Slice(about.md_resources, about.md_resource_count) {
		names = append(names, C.GoString(&resource.md_name[0]))
	}
	return names
}

func openDomain(component C.uct_component_h, componentName, name string) *domain {
	var config *C.uct_md_config_t
	if C.uct_md_config_read(component, nil, nil, &config) != C.UCS_OK {
		return nil
	}
	defer C.uct_config_release(unsafe.Pointer(config))
	cName := C.CString(name)
	defer C.free(unsafe.Pointer(cName))
	var handle C.uct_md_h
	if C.uct_md_open(component, cName, config, &handle) != C.UCS_OK {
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
	for _, resource := range slices.Backward(unsafe.Slice(resources, count)) {
		d.transports[C.GoString(&resource.tl_name[0])] = C.GoString(&resource.dev_name[0])
	}
	return d
}

// NIC is what UCX can do with one RDMA device.
type NIC struct {
	Transports []string
	// Registers has the types of memory that it takes as they are, and TakesDMABuf is for the others.
	Registers   []string
	TakesDMABuf bool
}

// NICs returns the RDMA devices that UCX can open, by their names without a port.
var NICs = sync.OnceValue(func() map[string]NIC {
	nics := map[string]NIC{}
	for d := range domains(func(component string) bool { return component == "ib" }) {
		nic := NIC{TakesDMABuf: d.attributes.cap.flags&C.UCT_MD_FLAG_REG_DMABUF != 0}
		for t := range C.ucs_memory_type_t(C.UCS_MEMORY_TYPE_LAST) {
			if d.attributes.cap.reg_mem_types>>t&1 != 0 {
				nic.Registers = append(nic.Registers, typeName(t))
			}
		}
		for name := range d.transports {
			nic.Transports = append(nic.Transports, name)
		}
		slices.SortFunc(nic.Transports, strings.Compare)
		nics[d.name] = nic
		C.uct_md_close(d.handle)
	}
	return nics
})
