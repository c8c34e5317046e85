package doctor

import (
	"fmt"
	"maps"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/proto"
)

// problems returns the findings that are not OK, each of which must have a fix.
func problems(t *testing.T, all []Finding) (text string) {
	for _, f := range all {
		if f.Level != OK {
			text += fmt.Sprintln(f.Level, f.Check, f.Text, f.Fix)
		}
		if (f.Fix == "") != (f.Level == OK) {
			t.Errorf("%+v", f)
		}
	}
	return text
}

func TestEachFaultOfAHostIsFoundAlone(t *testing.T) {
	const port = "sys/class/infiniband/mlx5_0/ports/1/state"
	type files = map[string]string
	healthy := files{
		"proc/meminfo": "MemAvailable: 99999999 kB\nHugePages_Free: 0\nHugepagesize: 2048 kB", "proc/self/status": "CapEff:\t0000000000004000",
		"proc/self/cgroup": "0::/job", "proc/sys/kernel/osrelease": "6.8.0-1", "sys/kernel/mm/transparent_hugepage/shmem_enabled": "advise [never] deny",
		"sys/devices/system/node/has_memory": "0", port: "4: ACTIVE", "dev/infiniband/uverbs0": "-", "sys/class/infiniband/mlx5_0/device/numa_node": "1",
	}
	for _, c := range []struct {
		changes files
		want    string
	}{
		{nil, ""},
		{files{"proc/self/status": ""}, "fail memlock the limit is 8.0 MiB, so RDMA cannot pin 4.0 GiB set `ulimit -l"},
		{files{"sys/fs/cgroup/job/memory.max": "4294967296"}, "fail cgroup the limit is 4.0 GiB (/sys/fs/cgroup/job/memory.max)"},
		{files{"proc/meminfo": "MemAvailable: 1024 kB"}, "warn memory 1.0 MiB is available"},
		{files{"proc/sys/kernel/osrelease": "5.14.0"}, "vm.nr_hugepages=2048"},
		{files{"proc/sys/kernel/osrelease": "5.14.0", "proc/meminfo": "HugePages_Free: 2048\nHugepagesize: 2048 kB"}, ""},
		{files{"sys/devices/system/node/has_memory": "0-1"}, "--numa bind:1"},
		{files{port: "1: DOWN"}, "mlx5_0:1 is DOWN check its cable"},
		{files{port: "2: INIT"}, "subnet manager"},
		{files{port: ""}, "warn rdma no device"},
		{files{"dev/infiniband/uverbs0": ""}, "modprobe ib_uverbs"},
	} {
		all, root := maps.Clone(healthy), fstest.MapFS{}
		maps.Copy(all, c.changes)
		for name, text := range all {
			if text != "" {
				root[name] = &fstest.MapFile{Data: []byte(text + "\n")}
			}
		}
		got := problems(t, Host{Root: root, Memory: 4 << 30, Locked: 8 << 20, Files: 1 << 20}.Check())
		if !strings.Contains(got, c.want) || strings.Count(got, "\n") != min(len(c.want), 1) {
			t.Errorf("%v gave %q, want %q", c.changes, got, c.want)
		}
	}
}

func TestLockedMemoryCountsOnceForEachPort(t *testing.T) {
	root := fstest.MapFS{}
	for i, state := range []string{"4: ACTIVE", "4: ACTIVE", "4: ACTIVE", "1: DOWN"} {
		root[fmt.Sprintf("sys/class/infiniband/mlx5_%d/ports/1/state", i)] = &fstest.MapFile{Data: []byte(state)}
	}
	for _, c := range []struct {
		gibibytes     uint64
		devices, want string
	}{
		{6, "", ""},
		{5, "", "warn memlock the limit is 5.0 GiB, under twice the 3.0 GiB that RDMA locks"},
		{2, "", "warn memlock the limit is 2.0 GiB, but 3 RDMA ports lock 1.0 GiB each, so a node uses only some"},
		{1, "mlx5_0 mlx5_1", "fail memlock the limit is 1.0 GiB, but 2 RDMA ports lock 1.0 GiB each"},
		{2, "mlx5_0", ""},
		{1, "none", ""},
	} {
		f := &findings{check: "memlock"}
		Host{Root: root, Memory: 1 << 30, Devices: strings.Fields(c.devices), Locked: c.gibibytes << 30}.memlock(f)
		if got := problems(t, f.all); !strings.HasPrefix(got, c.want) || c.want == "" && got != "" {
			t.Errorf("%+v gave %q", c, got)
		}
	}
}

func TestARateIsComparedWithTheLinks(t *testing.T) {
	for _, c := range []struct {
		rate, link float64
		otherLimit string
		level      Level
		want       string
	}{
		{180e9, 200e9, "", OK, "gets of 16 MiB run at 180 Gb/s, 90% of the link's 200 Gb/s"},
		{40e9, 200e9, "", Warning, "gets of 16 MiB run at 40 Gb/s, 20% of the link's 200 Gb/s"},
		{40e9, 200e9, "with replication", OK, "gets of 16 MiB run at 40 Gb/s with replication, 20% of the link's 200 Gb/s"},
		{1.5e9, 0, "", OK, "gets of 16 MiB run at 1.5 Gb/s; the link reports no rate"},
	} {
		f := new(findings)
		f.compareWithLink("get", 16<<20, c.rate, c.link, c.otherLimit)
		if got := f.all[0]; got.Level != c.level || got.Text != c.want {
			t.Errorf("%+v gave %+v", c, got)
		}
	}
}

func TestAPortThatCarriesLittleIsFound(t *testing.T) {
	f := new(findings)
	f.shares([]client.NIC{{Name: "a"}, {Name: "b", MovedBytes: 900}}, []client.NIC{{Name: "a", MovedBytes: 900}, {Name: "b", MovedBytes: 1000}})
	if got := problems(t, f.all); !strings.Contains(got, "10% went over b") || strings.Count(got, "\n") != 1 {
		t.Errorf("the findings are %+v", f.all)
	}
}

func TestOnlyOneVersionIsAWholeValue(t *testing.T) {
	for value, want := range map[string]bool{"\x05\x05\x05": true, "\x05\x05": false, "\x05\x04\x05": false, "\x00\x00\x00": false, "\xee\xee\xee": false} {
		if isWhole([]byte(value), 3) != want {
			t.Errorf("isWhole(%q) is not %v", value, want)
		}
	}
}

func TestASlowAnswerIsNoSkew(t *testing.T) {
	before := time.UnixMilli(1e12)
	for offset, want := range map[time.Duration]string{0: "", 3 * time.Second: "", 5 * time.Second: "2s ahead", -time.Second: "1s behind"} {
		f := new(findings)
		f.clock(&proto.NodeStatus{ClockMillis: before.Add(offset).UnixMilli()}, before, before.Add(3*time.Second))
		if got := problems(t, f.all); !strings.Contains(got, want) || want == "" && got != "" {
			t.Errorf("%v gave %q", offset, got)
		}
	}
}

func TestAFallbackToTCPNamesTheSideThatLacksRDMA(t *testing.T) {
	tcp := client.Path{Name: "tcp", Skipped: []string{"shm: far away"}}
	for _, c := range []struct {
		here  bool
		there []string
		want  string
	}{{false, []string{"mlx5_0:1"}, "give this host"}, {true, nil, "the node uses no RDMA"}, {true, []string{"mlx5_0:1"}, "share a fabric"}} {
		f := new(findings)
		f.path(tcp, &proto.NodeStatus{Paths: []string{"shm"}, RdmaDevices: c.there}, c.here)
		if !strings.Contains(problems(t, f.all), c.want) {
			t.Errorf("%+v gave %+v", c, f.all)
		}
	}
}
