package memory

import (
	"fmt"
	"strings"
	"testing"
	"testing/fstest"
)

func TestTheTightestLimitSaysWhatIsSpare(t *testing.T) {
	const gib = 1 << 30
	for _, c := range []struct {
		cgroup, data, addresses string
		spare                   int64
		limit                   string
	}{
		{"max", "unlimited", "unlimited", 0, ""},
		{"9223372036854771712", "unlimited", "unlimited", 0, ""},
		{fmt.Sprint(5 * gib), "unlimited", "unlimited", gib - Headroom, "cgroup's limit of 5.0 GiB"},
		{fmt.Sprint(4 * gib), "unlimited", "unlimited", -Headroom, "cgroup's limit of 4.0 GiB"},
		{fmt.Sprint(9 * gib), fmt.Sprint(2 * gib), "unlimited", gib - 2*Headroom, "`ulimit -d` of 2.0 GiB"},
		{"max", fmt.Sprint(9 * gib), fmt.Sprint(8 * gib), gib, "`ulimit -v` of 8.0 GiB"},
	} {
		spare, limit := spareUnder(fstest.MapFS{
			"proc/self/cgroup":             {Data: []byte("0::/job\n")},
			"sys/fs/cgroup/job/memory.max": {Data: []byte(c.cgroup + "\n")},
			"proc/self/status":             {Data: []byte("VmSize:\t 6291456 kB\nVmData:\t 1048576 kB\n")},
			"proc/self/limits":             {Data: fmt.Appendf(nil, "Max data size   %s  unlimited  bytes\nMax address space   %s  unlimited  bytes\n", c.data, c.addresses)},
		}, 4*gib)
		if spare != c.spare || !strings.HasSuffix(limit, c.limit) || (limit == "") != (c.limit == "") {
			t.Errorf("%+v gave %d under %q", c, spare, limit)
		}
	}
}
