package memory

import (
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"
)

// Headroom is left under a limit for the node's own code, heap and buffers.
const Headroom = 64 << 20

// checkAvailable refuses a size that would get the process killed for memory.
func checkAvailable(root fs.FS, size uint64) error {
	if limit, file := CgroupLimit(root); file != "" && size+Headroom > limit {
		return fmt.Errorf("get %s of memory: the cgroup's limit is %s (/%s), of which the node itself needs %s; ask for less or raise the limit",
			humanize.IBytes(size), humanize.IBytes(limit), file, humanize.IBytes(Headroom))
	}
	if available, ok := Meminfo(root, "MemAvailable"); ok && size+Headroom > available {
		return fmt.Errorf("get %s of memory: this host has %s available; ask for less",
			humanize.IBytes(size), humanize.IBytes(available))
	}
	return nil
}

// CgroupLimit returns the lowest memory limit of this process's cgroup and its ancestors, in either version of cgroups,
// and the file that sets it. The file is empty if there is no limit. root is the root of the file system.
func CgroupLimit(root fs.FS) (limit uint64, file string) {
	groups, _ := fs.ReadFile(root, "proc/self/cgroup") // no file, no limit
	for line := range strings.Lines(string(groups)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) != 3 {
			continue
		}
		mount, name := "sys/fs/cgroup", "memory.max"
		if slices.Contains(strings.Split(fields[1], ","), "memory") {
			mount, name = "sys/fs/cgroup/memory", "memory.limit_in_bytes"
		} else if fields[1] != "" {
			continue
		}
		// An ancestor's limit applies too. A file that is missing or says "max" sets none.
		for group := path.Clean("/" + fields[2]); ; group = path.Dir(group) {
			candidate := path.Join(mount, group, name)
			text, _ := fs.ReadFile(root, candidate)
			n, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64)
			if err == nil && (file == "" || n < limit) {
				limit, file = n, candidate
			}
			if group == "/" {
				break
			}
		}
	}
	return limit, file
}

// Spare returns how much more memory the process may take beside the space and its own [Headroom], and names the
// limit that says so. The name is empty if there is no limit. The amount may be negative.
func (s *Space) Spare() (spare int64, limit string) { return spareUnder(os.DirFS("/"), s.charged) }

// processLimits are the resource limits on memory, with the figure of /proc/self/status that each one bounds.
// They count memory that is mapped and never touched, such as threads' stacks, so they need more headroom.
var processLimits = []struct {
	row, used, command string
	headroom           int64
}{
	{"Max data size", "VmData", "ulimit -d", 2 * Headroom},
	{"Max address space", "VmSize", "ulimit -v", 1 << 30},
}

// spareUnder is [Space.Spare], with /proc and /sys read from root. charged is what the space counts toward the cgroup's
// limit.
func spareUnder(root fs.FS, charged uint64) (spare int64, limit string) {
	size, file := CgroupLimit(root)
	if file != "" && size <= MaxSize {
		spare = int64(size) - int64(charged) - Headroom
		limit = "the cgroup's limit of " + humanize.IBytes(size)
	}
	for _, l := range processLimits {
		size, limited := figure(root, "proc/self/limits", l.row)
		used, _ := figure(root, "proc/self/status", l.used+":")
		left := int64(size) - int64(used) - l.headroom
		if limited && size <= MaxSize && (limit == "" || left < spare) {
			spare = left
			limit = fmt.Sprintf("the `%s` of %s", l.command, humanize.IBytes(size))
		}
	}
	return spare, limit
}

// Meminfo returns a figure of /proc/meminfo: a count, or a size in bytes.
func Meminfo(root fs.FS, name string) (uint64, bool) { return figure(root, "proc/meminfo", name+":") }

// figure returns the number that follows a label at the start of a line, in bytes if its unit is kB.
func figure(root fs.FS, file, label string) (uint64, bool) {
	info, _ := fs.ReadFile(root, file)
	for line := range strings.Lines(string(info)) {
		var n uint64
		if _, err := fmt.Sscanf(line, label+" %d", &n); err == nil && strings.Contains(line, "kB") {
			return n << 10, true
		} else if err == nil {
			return n, true
		}
	}
	return 0, false
}
