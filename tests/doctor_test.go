package tests

import (
	"regexp"
	"strings"
	"testing"

	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/kvstore"
)

func TestDoctorTestsTheFabricToOneNode(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		cluster := path.ServeCluster(t, 2, "--replicas=1")
		tested, other := cluster.Nodes[0], cluster.Nodes[1]
		// The transport is left to the command, which must not take shared memory.
		report, err := output(t, "doctor", "--fabric", "--memory=2MiB", "--addr", tested.Addr, "--devices", path.Devices)
		t.Log(report)
		must(t, err)
		want := []string{
			`^warn +fabric .* is on this host`, `path .* by ` + path.Transport,
			`^ok +small +a get of 100 B takes \d`, `^ok +small +a put of 100 B takes \d`,
			`large +gets of .* run at \d.*link`, `large +puts of .* run at \d.*link`,
			`^ok +cancel +\d+ of \d+ puts were interrupted`, `^ok +kill +a client was killed`,
		}
		if path == testutil.RDMA {
			for device := range strings.SplitSeq(path.Devices, ",") {
				want = append(want, `nic .* has `+device+`:1.* MiB locked`, `large +\d+% went over `+device)
			}
		}
		for _, line := range want {
			if !regexp.MustCompile("(?m)" + line).MatchString(report) {
				t.Errorf("no line matches %s", line)
			}
		}
		if used := testutil.Status(t, other.Addr).GetPool().GetUsedBytes(); used > 0 {
			t.Errorf("the other node has %d bytes in use", used)
		}
		page, err := path.Dial(t, tested.Addr).List(t.Context(), kvstore.Query{})
		if err != nil || len(page.Entries) > 0 {
			t.Errorf("the test has left %v, or %v", page.Entries, err)
		}
	}, testutil.TCP, testutil.RDMA)
}

func TestDoctorEvictsNothingFromAFullBackup(t *testing.T) {
	flags := []string{"--mode=cache", "--replicas=2", "--partitions=8"}
	roomy := testutil.TCP.Serve(t, flags...)
	small := testutil.TCP.Serve(t, append(flags, "--memory=4MiB", "--join", roomy.Addr)...)
	testutil.AwaitCluster(t, roomy.Addr, testutil.Settled(2))
	c := testutil.TCP.Dial(t, roomy.Addr)
	put(t, c, "cached", 1, 1<<20)
	report, err := output(t, "doctor", "--fabric", "--memory=2MiB", "--addr", roomy.Addr)
	if err == nil || !strings.Contains(report, small.Addr+" has room for only") {
		t.Errorf("the command gave %v:\n%s", err, report)
	}
	wantValue(t, c, "cached", 1)
}
