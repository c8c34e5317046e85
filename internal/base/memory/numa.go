package memory

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// NUMAPolicy says on which NUMA nodes pages lie. The zero value puts each page near the CPU that first touches it.
type NUMAPolicy struct {
	// Interleave spreads the pages over Nodes in turn. Otherwise they are only bound to Nodes.
	Interleave bool
	Nodes      []int
}

const maxNUMANodes = 1024

// ParseNUMA reads "bind:LIST", "interleave:LIST", "interleave" (all nodes), a
// bare LIST (bind), or "" or "default". A LIST is such as "0,2-3".
func ParseNUMA(text string) (NUMAPolicy, error) {
	spec := strings.ToLower(strings.TrimSpace(text))
	if spec == "" || spec == "default" {
		return NUMAPolicy{}, nil
	}
	list, interleave := strings.CutPrefix(spec, "interleave")
	if !interleave {
		list = strings.TrimPrefix(spec, "bind")
	}
	list = strings.TrimLeft(list, ":= ")
	if list == "all" || interleave && list == "" {
		list = onlineNUMANodes()
	}
	nodes, ok := parseList(list, maxNUMANodes)
	if !ok {
		return NUMAPolicy{}, fmt.Errorf("NUMA policy %q is not like bind:0, interleave:0-3 or interleave", text)
	}
	return NUMAPolicy{Interleave: interleave, Nodes: nodes}, nil
}

// parseList returns the numbers of a list such as "0,2-3", sorted and without repeats. It reports false for an empty
// list, and unless all are below limit.
func parseList(list string, limit int) ([]int, bool) {
	var numbers []int
	for _, item := range strings.FieldsFunc(list, func(r rune) bool { return r == ',' || r == ' ' }) {
		from, to, isRange := strings.Cut(item, "-")
		if !isRange {
			to = from
		}
		first, err1 := strconv.Atoi(from)
		last, err2 := strconv.Atoi(to)
		if err1 != nil || err2 != nil || first > last || last >= limit {
			return nil, false
		}
		for n := first; n <= last; n++ {
			numbers = append(numbers, n)
		}
	}
	slices.Sort(numbers)
	return slices.Compact(numbers), len(numbers) > 0
}

// onlineNUMANodes returns the list of this host's nodes that have memory.
func onlineNUMANodes() string {
	online, err := os.ReadFile("/sys/devices/system/node/has_memory")
	if err != nil {
		return "0"
	}
	return strings.TrimSpace(string(online))
}

// String returns a form that [ParseNUMA] reads.
func (p NUMAPolicy) String() string {
	if len(p.Nodes) == 0 {
		return "default"
	}
	nodes := strings.ReplaceAll(strings.Trim(fmt.Sprint(p.Nodes), "[]"), " ", ",")
	if p.Interleave {
		return "interleave:" + nodes
	}
	return "bind:" + nodes
}

// placement checks the policy against this host, and returns the CPUs that carry it out. The zero policy gives way to one
// that the process has inherited, as from numactl.
func (p NUMAPolicy) placement() (Placement, error) {
	online, _ := parseList(onlineNUMANodes(), maxNUMANodes)
	for _, node := range p.Nodes {
		// The kernel would drop a missing node in silence if another is present.
		if !slices.Contains(online, node) {
			return Placement{}, fmt.Errorf("NUMA node %d has no memory; this host's nodes are %s", node, onlineNUMANodes())
		}
	}
	t := hostTopology()
	if len(p.Nodes) == 0 && len(t) > 1 {
		p = inheritedPolicy()
	}
	return place(t, p)
}

// nodeMask is a set of NUMA nodes in the kernel's form.
type nodeMask [maxNUMANodes / 64]uint64

func maskOf(nodes ...int) (mask nodeMask) {
	for _, node := range nodes {
		mask[node/64] |= 1 << (node % 64)
	}
	return mask
}

// inheritedPolicy returns the calling thread's policy if that binds or interleaves, and otherwise the zero policy.
func inheritedPolicy() NUMAPolicy {
	var mode int32
	var mask nodeMask
	_, _, errno := unix.Syscall6(unix.SYS_GET_MEMPOLICY, uintptr(unsafe.Pointer(&mode)), uintptr(unsafe.Pointer(&mask)), maxNUMANodes+1, 0, 0, 0)
	if errno != 0 || mode != unix.MPOL_BIND && mode != unix.MPOL_INTERLEAVE {
		return NUMAPolicy{}
	}
	p := NUMAPolicy{Interleave: mode == unix.MPOL_INTERLEAVE}
	for node := range maxNUMANodes {
		if mask[node/64]&(1<<(node%64)) != 0 {
			p.Nodes = append(p.Nodes, node)
		}
	}
	return p
}

// apply sets the policy for those of b's pages that are yet to be allocated. It moves none.
func (p NUMAPolicy) apply(b []byte) error {
	if len(p.Nodes) == 0 {
		return nil
	}
	mask := maskOf(p.Nodes...)
	mode := uintptr(unix.MPOL_BIND)
	if p.Interleave {
		mode = unix.MPOL_INTERLEAVE
	}
	_, _, errno := unix.Syscall6(unix.SYS_MBIND, Address(b), uintptr(len(b)), mode,
		uintptr(unsafe.Pointer(&mask)), maxNUMANodes+1, 0)
	if errno != 0 {
		return fmt.Errorf("apply NUMA policy %s: %w", p, errno)
	}
	return nil
}

// preferNUMANode makes the calling thread take its pages from one NUMA node, until that is full.
func preferNUMANode(node int) error {
	mask := maskOf(node)
	_, _, errno := unix.Syscall(unix.SYS_SET_MEMPOLICY, unix.MPOL_PREFERRED, uintptr(unsafe.Pointer(&mask)), maxNUMANodes+1)
	if errno != 0 {
		return fmt.Errorf("interleave memory on NUMA node %d: %w", node, errno)
	}
	return nil
}

// NUMANodeOf returns the NUMA node of the page in which b starts, or -1 if that is not known.
func NUMANodeOf(b []byte) int {
	const askForNodeOfAddress = 1 | 2 // MPOL_F_NODE and MPOL_F_ADDR
	var node int32
	_, _, errno := unix.Syscall6(unix.SYS_GET_MEMPOLICY, uintptr(unsafe.Pointer(&node)), 0, 0, Address(b), askForNodeOfAddress, 0)
	if errno != 0 {
		return -1
	}
	return int(node)
}

// CurrentNUMANode returns the NUMA node of the CPU on which the caller runs just now, or -1 if that is not known.
func CurrentNUMANode() int {
	var node uint32
	_, _, errno := unix.RawSyscall(unix.SYS_GETCPU, 0, uintptr(unsafe.Pointer(&node)), 0)
	if errno != 0 {
		return -1
	}
	return int(node)
}
