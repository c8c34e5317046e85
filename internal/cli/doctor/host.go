package doctor

import (
	"fmt"
	"io/fs"
	"os"
	"path"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/transport/ucx"
)

// Host is the input of the checks of a host. Tests make one up, and [ThisHost] returns the real one.
type Host struct {
	// Root has /proc, /sys and /dev.
	Root fs.FS
	// Memory and Devices are the --memory and --devices of the node that would run on this host.
	Memory  uint64
	Devices []string
	// Locked is this process's soft limit on locked memory, and Files its hard limit on open files.
	Locked, Files uint64
}

// ThisHost returns the host that this process runs on, for a node with this much memory and these RDMA devices.
func ThisHost(size uint64, devices []string) Host {
	var locked, files unix.Rlimit
	_, _ = unix.Getrlimit(unix.RLIMIT_MEMLOCK, &locked), unix.Getrlimit(unix.RLIMIT_NOFILE, &files) // valid arguments cannot fail
	return Host{os.DirFS("/"), size, devices, locked.Cur, files.Max}
}

var size = humanize.IBytes

// Check looks at the limits, the memory and the RDMA devices.
func (h Host) Check() []Finding {
	f := new(findings)
	for _, check := range []struct {
		name string
		run  func(*findings)
	}{{"memlock", h.memlock}, {"descriptors", h.descriptors}, {"cgroup", h.cgroup}, {"memory", h.available}, {"huge pages", h.hugePages}, {"numa", h.numa}, {"rdma", h.rdma}} {
		f.check = check.name
		check.run(f)
	}
	return f.all
}

// read returns the trimmed text of a file under Root, or "" if it cannot be read.
func (h Host) read(name string) string {
	text, _ := fs.ReadFile(h.Root, name)
	return strings.TrimSpace(string(text))
}

// ports returns the sysfs folder of every RDMA port, active or not.
func (h Host) ports() []string {
	ports, _ := fs.Glob(h.Root, "sys/class/infiniband/*/ports/*") // the pattern is valid
	return ports
}

// mayLockAll reports whether this process may lock any amount of memory: it has no limit, or has CAP_IPC_LOCK.
func (h Host) mayLockAll() bool {
	_, rest, _ := strings.Cut(h.read("proc/self/status"), "CapEff:")
	var capabilities uint64
	_, _ = fmt.Sscanf(strings.TrimSpace(rest), "%x", &capabilities)
	return h.Locked == unix.RLIM_INFINITY || capabilities&(1<<unix.CAP_IPC_LOCK) != 0
}

// portsInUse returns how many RDMA ports a node on this host would use.
func (h Host) portsInUse() uint64 {
	sys, _ := fs.Sub(h.Root, "sys/class/infiniband") // the path is valid
	ports, _ := ucx.SelectDevicesIn(sys, h.Devices)  // Host.CheckUCX reports this error
	return uint64(len(ports))
}

// memlock checks that the node's memory can be pinned. RDMA cannot work without that; other paths only risk swapping.
// The kernel counts the memory once for each port, and once more for each if the node replicates over RDMA.
func (h Host) memlock(f *findings) {
	const fix = "set `ulimit -l unlimited`: by `* - memlock unlimited` in /etc/security/limits.conf, LimitMEMLOCK=infinity in systemd, or IPC_LOCK in a container"
	ports := h.portsInUse()
	need := ports * h.Memory
	switch {
	case h.mayLockAll() && ports > 0:
		f.ok("no limit applies; RDMA locks %s, which is %s for each port", size(need), size(h.Memory))
	case h.mayLockAll():
		f.ok("no limit applies")
	case h.Locked < h.Memory && ports > 0:
		f.add(Failure, fix, "the limit is %s, so RDMA cannot pin %s", size(h.Locked), size(h.Memory))
	case h.Locked < h.Memory:
		f.add(Warning, fix, "the limit is %s, so %s cannot be pinned, and may be swapped out", size(h.Locked), size(h.Memory))
	case h.Locked < need && ucx.NamesDevices(h.Devices):
		f.add(Failure, fix, "the limit is %s, but %d RDMA ports lock %s each", size(h.Locked), ports, size(h.Memory))
	case h.Locked < need:
		f.add(Warning, fix, "the limit is %s, but %d RDMA ports lock %s each, so a node uses only some", size(h.Locked), ports, size(h.Memory))
	case h.Locked/2 < need:
		f.add(Warning, fix, "the limit is %s, under twice the %s that RDMA locks, so replication copies each value", size(h.Locked), size(need))
	default:
		f.ok("the limit is %s", size(h.Locked))
	}
}

// enoughFiles is enough descriptors for the default --max-sessions, at several for each session.
const enoughFiles = 1 << 16

func (h Host) descriptors(f *findings) {
	if h.Files < enoughFiles {
		f.add(Warning, "raise `ulimit -Hn` to 65536, or set LimitNOFILE in systemd", "the limit is %d, and each client takes several", h.Files)
	} else {
		f.ok("the limit is %d", h.Files)
	}
}

// cgroup checks that the memory limit of this process's cgroup leaves room for the node.
func (h Host) cgroup(f *findings) {
	switch limit, file := memory.CgroupLimit(h.Root); {
	case file == "" || limit > memory.MaxSize:
		f.ok("no memory limit")
	case limit < h.Memory+memory.Headroom:
		f.add(Failure, "lower --memory, or raise the job's, container's or unit's limit", "the limit is %s (/%s), too little for %s", size(limit), file, size(h.Memory))
	default:
		f.ok("the memory limit is %s", size(limit))
	}
}

// reserved returns the bytes in free, reserved huge pages. Only pages of the size that a node uses count.
func (h Host) reserved() uint64 {
	pages, _ := memory.Meminfo(h.Root, "HugePages_Free")
	if pageSize, _ := memory.Meminfo(h.Root, "Hugepagesize"); pageSize == memory.PageSize {
		return pages * pageSize
	}
	return 0
}

// available checks that the node fits in free memory, or else in reserved huge pages.
func (h Host) available(f *findings) {
	if free, _ := memory.Meminfo(h.Root, "MemAvailable"); free < h.Memory+memory.Headroom && h.reserved() < h.Memory {
		f.add(Warning, "lower --memory, unless that node is running already", "%s is available, too little for a new node of %s", size(free), size(h.Memory))
	} else {
		f.ok("%s is available", size(free+h.reserved()))
	}
}

// atLeast reports whether a version such as "6.8.0-1" is major.minor or later.
func atLeast(version string, major, minor int) bool {
	var a, b int
	_, _ = fmt.Sscanf(version, "%d.%d", &a, &b)
	return a > major || a == major && b >= minor
}

// hugePages checks that the node can get huge pages: reserved ones, or transparent ones for shared memory.
func (h Host) hugePages(f *findings) {
	fix := fmt.Sprintf("reserve some with `sysctl vm.nr_hugepages=%d`", (h.Memory+memory.PageSize-1)/memory.PageSize)
	switch mode := h.read("sys/kernel/mm/transparent_hugepage/shmem_enabled"); {
	case h.reserved() >= h.Memory:
		f.ok("%s is reserved", size(h.reserved()))
	case mode == "" || strings.Contains(mode, "[deny]"):
		f.add(Warning, fix, "too few are reserved, and shared memory may have no transparent ones, so gets will be slower")
	case strings.Contains(mode, "[never]") && !atLeast(h.read("proc/sys/kernel/osrelease"), 6, 1):
		f.add(Warning, fix+", or write advise to /sys/kernel/mm/transparent_hugepage/shmem_enabled", "too few are reserved, and before Linux 6.1 a node cannot ask for transparent ones")
	default:
		f.ok("transparent huge pages are available")
	}
}

// numa warns on a host with several NUMA nodes, and suggests the NUMA node of an active RDMA device if there is one.
func (h Host) numa(f *findings) {
	nodes := h.read("sys/devices/system/node/has_memory")
	if _, err := strconv.Atoi(nodes); err == nil || nodes == "" {
		f.ok("one NUMA node")
		return
	}
	for _, port := range h.ports() {
		device := path.Dir(path.Dir(port))
		if near, err := strconv.Atoi(h.read(device + "/device/numa_node")); err == nil && near >= 0 && strings.Contains(h.read(port+"/state"), "ACTIVE") {
			f.add(Warning, fmt.Sprintf("give the node --numa bind:%d, or run one for each device", near), "NUMA nodes %s, and %s is on %d", nodes, path.Base(device), near)
			return
		}
	}
	f.add(Warning, "give the node --numa interleave, or bind it to its clients' NUMA node", "NUMA nodes %s, so a node's memory may be far from its clients", nodes)
}

// rdma reports the state of each RDMA port, and checks that the device files exist.
func (h Host) rdma(f *findings) {
	if len(h.ports()) == 0 {
		f.add(Warning, "if the host has such a card, load its driver and ib_uverbs; see `lspci` and `rdma link`", "no device, so other hosts are reached by TCP")
		return
	}
	for _, port := range h.ports() {
		name := strings.Replace(strings.TrimPrefix(port, "sys/class/infiniband/"), "/ports/", ":", 1)
		switch _, state, _ := strings.Cut(h.read(port+"/state"), " "); state {
		case "ACTIVE":
			f.ok("%s is active: %s, %s", name, h.read(port+"/link_layer"), h.read(port+"/rate"))
		case "INIT", "ARMED":
			f.add(Warning, "start a subnet manager on the fabric, such as opensm", "%s has a link, but is %s", name, state)
		default:
			f.add(Warning, "check its cable and switch port; for RoCE, bring its network interface up", "%s is %s", name, state)
		}
	}
	if verbs, _ := fs.Glob(h.Root, "dev/infiniband/uverbs*"); len(verbs) == 0 {
		f.add(Failure, "run `modprobe ib_uverbs`; give a container /dev/infiniband", "there is no /dev/infiniband/uverbs*, so no device can be opened")
	}
}

// CheckUCX looks at the library's version, and starts it on the devices.
func (h Host) CheckUCX() []Finding {
	f := &findings{check: "ucx"}
	if !ucx.Built {
		f.add(Warning, "build with `make build`, or use the archive of `make dist`", "this program has no UCX, so it has no RDMA, and other hosts are reached by TCP")
		return f.all
	}
	if !atLeast(ucx.Version(), 1, 13) {
		f.add(Failure, "install UCX 1.13 or later, or use the archive of `make dist`", "version %s is too old", ucx.Version())
	}
	devices, err := ucx.SelectDevices(h.Devices)
	if err != nil {
		f.add(Failure, "name an active device in --devices", "%v", err)
	} else if transports, err := ucx.Transports(devices); err != nil {
		f.add(Failure, "check the UCX_* variables, the rights to /dev/infiniband, and that /etc/libibverbs.d names the driver", "version %s: %v", ucx.Version(), err)
	} else {
		f.ok("version %s, with %s", ucx.Version(), strings.Join(transports, ", "))
	}
	for _, name := range []string{"UCX_TLS", "UCX_NET_DEVICES"} {
		if value := os.Getenv(name); value != "" && len(devices) == 0 && len(h.ports()) > 0 && len(h.Devices) == 0 {
			f.add(Warning, "unset it, unless that is intended", "%s=%s is set, and no RDMA device is in use", name, value)
		}
	}
	return f.all
}
