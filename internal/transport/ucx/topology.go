package ucx

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// sysfs is the folder in which Linux describes its devices. Tests make one up.
type sysfs string

const realSysfs sysfs = "/sys"

// place is where a NIC or a buffer lies in its host.
type place struct {
	// numa is -1 if the NUMA node is not known.
	numa int
	// pci has the host bridge and the PCI devices that lead to a device. It is empty for the host's memory.
	pci []string
}

// placeOfPort returns the place of an RDMA port's NIC.
func (s sysfs) placeOfPort(port string) place {
	name, _, _ := strings.Cut(port, ":")
	return s.placeOf(filepath.Join("class/infiniband", name, "device"))
}

// placeOfPCI returns the place of the device with an address such as "0000:3b:00.0".
func (s sysfs) placeOfPCI(address string) place {
	return s.placeOf(filepath.Join("bus/pci/devices", address))
}

func (s sysfs) placeOf(link string) place {
	p := place{numa: -1}
	if node, err := strconv.Atoi(s.read(filepath.Join(link, "numa_node"))); err == nil {
		p.numa = node
	}
	target, _ := filepath.EvalSymlinks(filepath.Join(string(s), link)) // A device that is not there has no place.
	if _, path, found := strings.Cut(target, "/devices/pci"); found {
		p.pci = strings.Split(path, "/")
	}
	return p
}

// read returns the trimmed text of a file, or "" if it cannot be read.
func (s sysfs) read(name string) string {
	text, _ := os.ReadFile(filepath.Join(string(s), name))
	return strings.TrimSpace(string(text))
}

// rateOf returns the bits a second that a port's link reports, or 0 if it reports none.
func (s sysfs) rateOf(port string) uint64 {
	name, number, _ := strings.Cut(port, ":")
	var gigabits float64
	_, _ = fmt.Sscanf(s.read(filepath.Join("class/infiniband", name, "ports", number, "rate")), "%f Gb/sec", &gigabits)
	return uint64(gigabits * 1e9)
}

// Any two places under one host bridge are closer than these.
const sameNUMANode, otherNUMANode = 100, 200

// distance ranks the ways between two places: the fewer PCI links the better, then through one CPU, then between two.
func distance(a, b place) int {
	var shared int
	for shared < min(len(a.pci), len(b.pci)) && a.pci[shared] == b.pci[shared] {
		shared++
	}
	switch {
	case shared > 0:
		return len(a.pci) + len(b.pci) - 2*shared
	case a.numa == b.numa || a.numa < 0 || b.numa < 0:
		return sameNUMANode
	default:
		return otherNUMANode
	}
}
