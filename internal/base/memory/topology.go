package memory

import (
	"fmt"
	"io/fs"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// topology has a host's NUMA nodes as this process may use them, in the order of their numbers.
type topology []numaNode

type numaNode struct {
	id int
	// cpus has those of the node's CPUs on which the process may run.
	cpus []int
	// hasMemory is whether the node has memory that the process may take.
	hasMemory bool
	// distances has the firmware's cost of reaching each node of the topology from this one.
	distances []int
}

const (
	nodeFolder = "sys/devices/system/node/"
	// maxCPUs is the most that Linux can be built for.
	maxCPUs = 8192
)

// hostTopology describes this host. The kernel keeps a process's affinity mask within its cgroup's cpuset.
func hostTopology() topology {
	mask := unix.NewCPUSet(maxCPUs)
	err := unix.SchedGetaffinityDynamic(os.Getpid(), mask)
	return readTopology(os.DirFS("/"), func(cpu int) bool { return err != nil || mask.IsSet(cpu) })
}

// readTopology reads /sys and /proc from root. Where those show no usable CPU or no usable memory, as in some
// sandboxes, it returns a single node.
func readTopology(root fs.FS, mayRunOn func(cpu int) bool) topology {
	withMemory := readList(root, nodeFolder+"has_memory")
	allowed := allowedMemoryNodes(root)
	var t topology
	var anyCPU, anyMemory bool
	for _, id := range readList(root, nodeFolder+"online") {
		folder := fmt.Sprintf("%snode%d/", nodeFolder, id)
		n := numaNode{id: id, distances: readDistances(root, folder+"distance")}
		n.cpus = slices.DeleteFunc(readList(root, folder+"cpulist"), func(cpu int) bool { return !mayRunOn(cpu) })
		n.hasMemory = slices.Contains(withMemory, id) && (allowed == nil || slices.Contains(allowed, id))
		anyCPU, anyMemory = anyCPU || len(n.cpus) > 0, anyMemory || n.hasMemory
		t = append(t, n)
	}
	if anyCPU && anyMemory {
		return t
	}
	// No thread is bound on a single node, so only the count of these CPUs matters.
	return topology{{cpus: make([]int, runtime.NumCPU()), hasMemory: true}}
}

// allowedMemoryNodes returns the NUMA nodes from which the process's cpuset lets it take memory, or nil if that is not known.
func allowedMemoryNodes(root fs.FS) []int {
	status, _ := fs.ReadFile(root, "proc/self/status")
	for line := range strings.Lines(string(status)) {
		if list, found := strings.CutPrefix(line, "Mems_allowed_list:"); found {
			nodes, _ := parseList(strings.TrimSpace(list), maxNUMANodes)
			return nodes
		}
	}
	return nil
}

// readList returns the numbers in a file such as "0,2-3", or nil if it cannot be read.
func readList(root fs.FS, file string) []int {
	text, _ := fs.ReadFile(root, file)
	numbers, _ := parseList(strings.TrimSpace(string(text)), maxCPUs)
	return numbers
}

func readDistances(root fs.FS, file string) (distances []int) {
	text, _ := fs.ReadFile(root, file)
	for field := range strings.FieldsSeq(string(text)) {
		distance, _ := strconv.Atoi(field)
		distances = append(distances, distance)
	}
	return distances
}

// distance returns the cost of reaching t[to] from t[from]. A node is nearer to itself than to any other, whatever the
// firmware says or omits.
func (t topology) distance(from, to int) int {
	switch {
	case from == to:
		return 0
	case to < len(t[from].distances):
		return max(t[from].distances[to], 1)
	default:
		return 1
	}
}
