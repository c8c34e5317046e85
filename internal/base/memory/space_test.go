package memory

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"testing/fstest"

	"golang.org/x/sys/unix"
)

func TestSharedSpaceIsSealedAndSeenThroughOtherMappings(t *testing.T) {
	space, err := NewSpace(t.Context(), 2*PageSize, NUMAPolicy{})
	if err != nil {
		t.Fatal(err)
	}
	defer space.Close()
	if err := unix.Ftruncate(space.FD, 0); err == nil {
		t.Error("the file could be shrunk")
	}
	other, err := MapFile(space.FD, 2*PageSize, false)
	if err != nil {
		t.Fatal(err)
	}
	defer other.Close()
	space.Bytes[PageSize+1] = 7
	if other.Bytes[PageSize+1] != 7 {
		t.Error("a write does not show in a second mapping")
	}
	if _, err := MapFile(space.FD, 3*PageSize, false); err == nil {
		t.Error("mapped past the end of the file")
	}
}

func TestMapFileRefusesAFileThatCouldShrink(t *testing.T) {
	fd, err := unix.MemfdCreate("unsealed", unix.MFD_ALLOW_SEALING)
	if err != nil || unix.Ftruncate(fd, 4096) != nil {
		t.Fatal(err)
	}
	defer unix.Close(fd)
	if _, err := MapFile(fd, 4096, false); err == nil {
		t.Fatal("mapped an unsealed file")
	}
}

func TestNUMAPolicyReachesTheKernel(t *testing.T) {
	for _, spec := range []string{"bind:0", "interleave:0"} {
		policy, _ := ParseNUMA(spec)
		space, err := NewSpace(t.Context(), PageSize, policy)
		if err != nil {
			t.Fatal(err)
		}
		maps, _ := os.ReadFile("/proc/self/numa_maps")
		if want := fmt.Sprintf("%x %s ", Address(space.Bytes), spec); !strings.Contains(string(maps), want) {
			t.Errorf("numa_maps lacks %q", want)
		}
		space.Close()
	}
	_, err := NewSpace(t.Context(), PageSize, NUMAPolicy{Nodes: []int{0, 1000}})
	if err == nil || !strings.Contains(err.Error(), "NUMA node 1000") {
		t.Errorf("a missing node gave %v", err)
	}
}

func TestParseNUMA(t *testing.T) {
	for text, want := range map[string]string{
		"": "default", "1": "bind:1", "Bind: 0, 2-3": "bind:0,2,3", "interleave=1,0,1": "interleave:0,1",
		"bind": "", "3-1": "", "-1": "", "0-99999": "", "spread": "",
	} {
		policy, err := ParseNUMA(text)
		if (err != nil) != (want == "") || err == nil && policy.String() != want {
			t.Errorf("ParseNUMA(%q) = %v, %v; want %q", text, policy, err, want)
		}
	}
}

func TestSizePastALimitIsRefusedByName(t *testing.T) {
	for name, c := range map[string]struct {
		files map[string]string
		want  string
	}{
		"cgroup v2, on an ancestor": {map[string]string{
			"proc/self/cgroup":                  "0::/job/step\n",
			"sys/fs/cgroup/job/step/memory.max": "max\n",
			"sys/fs/cgroup/job/memory.max":      "1073741824\n",
		}, "limit is 1.0 GiB (/sys/fs/cgroup/job/memory.max)"},
		"cgroup v1, in a container": {map[string]string{
			"proc/self/cgroup":                           "5:cpu:/x\n4:memory:/docker/abc\n",
			"sys/fs/cgroup/memory/memory.limit_in_bytes": "536870912\n",
		}, "limit is 512 MiB"},
		"host": {map[string]string{"proc/meminfo": "MemFree: 5 kB\nMemAvailable:    1048576 kB\n"}, "1.0 GiB available"},
	} {
		root := fstest.MapFS{}
		for path, text := range c.files {
			root[path] = &fstest.MapFile{Data: []byte(text)}
		}
		if err := checkAvailable(root, 1<<30); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: got %v, want %q", name, err, c.want)
		}
		if err := checkAvailable(root, 256<<20); err != nil {
			t.Errorf("%s: a size within the limit gave %v", name, err)
		}
	}
}
