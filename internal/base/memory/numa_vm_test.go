package memory

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

// These tests run only in the NUMA machine of tools/rdma-vm, whose settings are theirs to change. Its nodes 0 and 1 have a
// CPU each, and node 2 has only memory.
func needNUMAMachine(t *testing.T) {
	t.Helper()
	if os.Getenv("RDRAM_TEST_NUMA") == "" {
		t.Skip("this runs in `make test-rdma`")
	}
}

// setKernel changes a setting of the kernel, and sets it to afterwards when the test ends.
func setKernel(t *testing.T, file, value, afterwards string) {
	t.Helper()
	set := func(text string) {
		if err := os.WriteFile(file, []byte(text), 0); err != nil {
			t.Fatal(err)
		}
	}
	set(value)
	t.Cleanup(func() { set(afterwards) })
}

const (
	hugeSharedMemory  = "/sys/kernel/mm/transparent_hugepage/shmem_enabled"
	reservedHugePages = "/proc/sys/vm/nr_hugepages"
	vmSpaceSize       = 2 * batchSize
)

// The layouts have a digit for each huge page of a space: the NUMA node that has it.
var (
	halves      = strings.Repeat("0", 16) + strings.Repeat("1", 16)
	alternating = strings.Repeat("01", 16)
)

func allOn(node string) string { return strings.Repeat(node, 32) }

// layoutOf asks the kernel where each small page lies. A huge page's worth of them that is not all on one node becomes "?".
func layoutOf(t *testing.T, b []byte) (layout string) {
	t.Helper()
	var pages []uintptr
	for page := range slices.Chunk(b, os.Getpagesize()) {
		pages = append(pages, Address(page))
	}
	nodes := make([]int32, len(pages))
	_, _, errno := unix.Syscall6(unix.SYS_MOVE_PAGES, 0, uintptr(len(pages)), uintptr(unsafe.Pointer(&pages[0])), 0, uintptr(unsafe.Pointer(&nodes[0])), 0)
	if errno != 0 {
		t.Fatal(errno)
	}
	for group := range slices.Chunk(nodes, PageSize/os.Getpagesize()) {
		if slices.Min(group) == slices.Max(group) {
			layout += fmt.Sprint(group[0])
		} else {
			layout += "?"
		}
	}
	return layout
}

// wantLayout makes a space, and checks where its pages are and how many of its bytes are on huge ones.
func wantLayout(t *testing.T, spec, want string, wantHuge uint64) {
	t.Helper()
	policy, _ := ParseNUMA(spec)
	space, err := NewSpace(t.Context(), vmSpaceSize, policy)
	if err != nil {
		t.Fatal(err)
	}
	defer space.Close()
	if got := layoutOf(t, space.Bytes); got != want || space.HugeBytes != wantHuge {
		t.Errorf("%s gave %s with %d huge bytes, want %s with %d", policy, got, space.HugeBytes, want, wantHuge)
	}
	if space.charged > 0 {
		wantPopulated(t, space)
	}
}

func TestNUMAMachinePlacesEveryKindOfPage(t *testing.T) {
	needNUMAMachine(t)
	for _, c := range []struct {
		name, file, value, afterwards string
		huge                          uint64
	}{
		{"merged", hugeSharedMemory, "never", "never", vmSpaceSize},
		{"transparent", hugeSharedMemory, "advise", "never", vmSpaceSize},
		{"small", hugeSharedMemory, "deny", "never", 0},
		{"reserved", reservedHugePages, "96", "0", vmSpaceSize},
	} {
		t.Run(c.name, func(t *testing.T) {
			setKernel(t, c.file, c.value, c.afterwards)
			wantLayout(t, "", halves, c.huge)
			wantLayout(t, "bind:2", allOn("2"), c.huge)
			wantLayout(t, "interleave:0-1", alternating, c.huge)
		})
	}
}

func TestNUMAMachineFollowsEachPolicy(t *testing.T) {
	needNUMAMachine(t)
	wantLayout(t, "bind:0", allOn("0"), vmSpaceSize)
	wantLayout(t, "bind:0-1", halves, vmSpaceSize)
	wantLayout(t, "interleave", strings.Repeat("012", 11)[:32], vmSpaceSize)
}

func TestNUMAMachineKeepsToTheProcessCPUs(t *testing.T) {
	needNUMAMachine(t)
	confine := func(mask unix.CPUSet) {
		if err := unix.SchedSetaffinity(os.Getpid(), &mask); err != nil {
			t.Fatal(err)
		}
	}
	confine(unix.CPUSet{0b10})
	defer confine(unix.CPUSet{0b11})
	wantLayout(t, "", allOn("1"), vmSpaceSize)
	wantLayout(t, "bind:0", allOn("0"), vmSpaceSize)
	wantLayout(t, "interleave:0-1", alternating, vmSpaceSize)
}

func TestNUMAMachineFollowsAnInheritedPolicy(t *testing.T) {
	needNUMAMachine(t)
	runtime.LockOSThread() // The thread ends with the test.
	mask := maskOf(0, 1)
	_, _, errno := unix.Syscall(unix.SYS_SET_MEMPOLICY, unix.MPOL_INTERLEAVE, uintptr(unsafe.Pointer(&mask)), maxNUMANodes+1)
	if errno != 0 {
		t.Fatal(errno)
	}
	wantLayout(t, "", alternating, vmSpaceSize)
}

func TestNUMAMachineReportsANodeWithTooFewHugePages(t *testing.T) {
	needNUMAMachine(t)
	setKernel(t, reservedHugePages, "48", "0")
	before := spacesHeld()
	_, err := NewSpace(t.Context(), vmSpaceSize, NUMAPolicy{Nodes: []int{0}})
	if !strings.Contains(fmt.Sprint(err), "get 64 MiB of memory") || spacesHeld() != before {
		t.Errorf("got %v, and %d mappings and descriptors are left", err, spacesHeld()-before)
	}
}
