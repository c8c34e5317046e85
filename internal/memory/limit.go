package memory

import (
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"
)

// headroom is left under a limit for the node's own code, heap and buffers.
const headroom = 64 << 20

// checkAvailable refuses a size that would get the process killed for memory.
func checkAvailable(root fs.FS, size uint64) error {
	if limit, file := cgroupLimit(root); file != "" && size+headroom > limit {
		return fmt.Errorf("get %s of memory: the cgroup's limit is %s (/%s), of which the node itself needs %s; ask for less or raise the limit",
			humanize.IBytes(size), humanize.IBytes(limit), file, humanize.IBytes(headroom))
	}
	if available, ok := hostAvailable(root); ok && size+headroom > available {
		return fmt.Errorf("get %s of memory: this host has %s available; ask for less",
			humanize.IBytes(size), humanize.IBytes(available))
	}
	return nil
}

// cgroupLimit returns the lowest limit of this process's cgroup and its
// ancestors, in either version of cgroups, and the file that sets it.
func cgroupLimit(root fs.FS) (limit uint64, file string) {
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

func hostAvailable(root fs.FS) (uint64, bool) {
	info, _ := fs.ReadFile(root, "proc/meminfo")
	for line := range strings.Lines(string(info)) {
		var kib uint64
		if _, err := fmt.Sscanf(line, "MemAvailable: %d kB", &kib); err == nil {
			return kib << 10, true
		}
	}
	return 0, false
}
