package memory

import (
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

// isChild reports whether this is the process that runs only the calling test. Otherwise it runs that process, and passes on
// its result. A test needs one to install a seccomp filter, which cannot be removed.
func isChild(t *testing.T) bool {
	t.Helper()
	const variable = "RDRAM_TEST_IN_CHILD"
	if os.Getenv(variable) != "" {
		return true
	}
	child := exec.Command(os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), variable+"=1")
	output, err := child.CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	if strings.Contains(string(output), "--- SKIP") {
		t.Skip(string(output))
	}
	return false
}

// anyArgument is the limit with which refuse refuses a system call whatever its arguments.
const anyArgument = 1<<32 - 1

// refuse has a system call fail with errno on all threads, if the low half of its second argument is at most limit.
func refuse(t *testing.T, call, limit uint32, errno unix.Errno) {
	t.Helper()
	// These are offsets in the kernel's struct seccomp_data, on a little-endian host.
	const number, secondArgument = 0, 24
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: number},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: call, Jf: 3},
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: secondArgument},
		{Code: unix.BPF_JMP | unix.BPF_JGT | unix.BPF_K, K: limit, Jt: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(errno)},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		t.Skip("this needs seccomp:", err)
	}
	_, _, failure := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC, uintptr(unsafe.Pointer(&program)))
	if failure != 0 {
		t.Skip("this needs seccomp:", failure)
	}
}

func TestASpaceIsPinnedWhereMlock2IsRefused(t *testing.T) {
	if !isChild(t) {
		return
	}
	refuse(t, unix.SYS_MLOCK2, anyArgument, unix.EPERM)
	space, err := NewSpace(t.Context(), PageSize, NUMAPolicy{})
	if err != nil {
		t.Fatal(err)
	}
	defer space.Close()
	if err := unix.Mlock(space.Bytes); err != nil {
		t.Skip("this host pins nothing:", err)
	}
	if space.PinError != nil {
		t.Error(space.PinError)
	}
}

func TestAnInterleavedSpaceFillsWhereSetMempolicyIsRefused(t *testing.T) {
	if !isChild(t) {
		return
	}
	refuse(t, unix.SYS_SET_MEMPOLICY, anyArgument, unix.EPERM)
	space, err := mapShared(2*PageSize, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer space.Close()
	cpus := cpusOf(os.Getpid())
	space.Placement = Placement{teams: []team{{0, cpus}, {0, cpus}}, interleave: true, bind: true}
	if err := space.fill(t.Context(), false); err != nil {
		t.Fatal(err)
	}
	wantPopulated(t, space)
}

func TestAHostWithThousandsOfCPUsKeepsToTheAffinity(t *testing.T) {
	if !isChild(t) {
		return
	}
	usable := cpusOf(os.Getpid())
	if len(usable) < 2 || readList(os.DirFS("/"), nodeFolder+"online") == nil {
		t.Skip("this needs two CPUs, and NUMA nodes in /sys")
	}
	if err := unix.SchedSetaffinityDynamic(os.Getpid(), cpuMaskOf(usable[:1])); err != nil {
		t.Fatal(err)
	}
	// A kernel refuses a mask that has fewer bits than its host may have CPUs.
	refuse(t, unix.SYS_SCHED_GETAFFINITY, uint32(unsafe.Sizeof(unix.CPUSet{})), unix.EINVAL)
	var got []int
	for _, n := range hostTopology() {
		got = append(got, n.cpus...)
	}
	if !slices.Equal(got, usable[:1]) {
		t.Errorf("the topology has the CPUs %v, want %v", got, usable[:1])
	}
	if !cpuMaskOf([]int{maxCPUs - 1}).IsSet(maxCPUs - 1) {
		t.Error("a thread cannot be bound to the last CPU")
	}
}
