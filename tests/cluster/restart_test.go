package cluster

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

func serveDurable(t *testing.T, flags ...string) *testutil.Cluster {
	t.Helper()
	outsideVM(t)
	return testutil.Shm.ServeDurableCluster(t, 3, append(flags, few, "--memory=2MiB")...)
}

func killAll(cluster *testutil.Cluster) {
	for _, node := range cluster.Nodes {
		node.Signal(syscall.SIGKILL)
	}
	for _, node := range cluster.Nodes {
		node.Kill()
	}
}

// restartAll is for a cluster of three.
func restartAll(cluster *testutil.Cluster) {
	cluster.Restart(0, 1, 2)
	cluster.AwaitSettled(3)
}

func copied(status *proto.StatusResponse) (bytes uint64) {
	for _, node := range status.GetNodes() {
		bytes += node.GetCopiedBytes()
	}
	return bytes
}

// One client lives through all of it.
func TestAWholeClusterRestartsFromItsDisks(t *testing.T) {
	for _, durability := range []string{"async", "sync"} {
		t.Run(durability, func(t *testing.T) {
			cluster := serveDurable(t, "--durability", durability)
			c := testutil.Shm.Dial(t, cluster.Addr())
			rdram(t, 0, "policy set kv/ --mode cache --addr "+cluster.Addr())
			written := fill(t, c, 2000)
			if durability == "async" {
				must(t, c.Flush(t.Context()))
			}
			killAll(cluster)
			restartAll(cluster)
			// A node serves before it has counted its keys.
			status := cluster.Await(func(s *proto.StatusResponse) bool { return s.GetCluster().GetKeys() == 2000 })
			// Every replica has every write, so nothing is copied again.
			if copied(status) != 0 {
				t.Fatalf("%d bytes were copied: %v", copied(status), status.GetCluster())
			}
			wantFilled(t, c, written)

			written = fill(t, c, 2100)
			for _, node := range cluster.Nodes {
				node.Signal(syscall.SIGTERM)
			}
			for _, node := range cluster.Nodes {
				must(t, node.Wait())
			}
			restartAll(cluster)
			wantFilled(t, c, written)
			rdram(t, 0, "policy --addr "+cluster.Addr(), "kv/", "cache")
		})
	}
}

func TestFoldersMayComeBackAtOtherAddresses(t *testing.T) {
	cluster := serveDurable(t, "--durability=sync", "--replicas=1")
	written := fill(t, testutil.Shm.Dial(t, cluster.Addr()), 500)
	killAll(cluster)
	cluster.Nodes = nil
	for range 3 {
		cluster.Add()
	}
	cluster.AwaitSettled(3)
	wantFilled(t, testutil.Shm.Dial(t, cluster.Addr()), written)
}

func TestAQuorumComesBackAroundASurvivor(t *testing.T) {
	cluster := serveDurable(t)
	c := testutil.Shm.Dial(t, cluster.Addr())
	written := fill(t, c, 500)
	must(t, c.Flush(t.Context()))
	cluster.Nodes[0].Kill()
	cluster.Nodes[2].Kill()
	cluster.Restart(0)
	cluster.Restart(2)
	cluster.AwaitSettled(3)
	wantFilled(t, c, written)
}

func TestAMinorityOfFoldersWaitsUntilTheOthersAreGivenUp(t *testing.T) {
	cluster := serveDurable(t, "--replicas=3")
	c := testutil.Shm.Dial(t, cluster.Addr())
	written := fill(t, c, 500)
	must(t, c.Flush(t.Context()))
	killAll(cluster)
	cluster.Restart(1)
	cluster.Await(func(s *proto.StatusResponse) bool {
		problems := fmt.Sprint(s.GetCluster().GetProblems())
		return strings.Contains(problems, cluster.Nodes[0].Addr) && strings.Contains(problems, cluster.Nodes[2].Addr) && strings.Contains(problems, "--without-quorum")
	})
	rdram(t, 0, "accept-loss --without-quorum --addr "+cluster.Nodes[1].Addr, "0 partitions were lost")
	wantFilled(t, c, written)

	// The two are a majority of the old voters, but they join the new era.
	cluster.Restart(0)
	cluster.Restart(2)
	cluster.AwaitSettled(3)
	wantOneEra(t, cluster.Nodes)
	wantFilled(t, c, written)
}

// The node that comes back has lost its keys in one case, and its folder in the other.
func TestWhatACrashDiscardsIsLostAndNotMissing(t *testing.T) {
	cluster := serveDurable(t, "--durability=none", "--replicas=1")
	c, m := testutil.Shm.Dial(t, cluster.Addr()), testutil.MapOf(t, cluster.Nodes[0].Addr)
	keys := []string{testutil.KeyOn(t, m, cluster.Nodes[0].Addr), testutil.KeyOn(t, m, cluster.Nodes[1].Addr)}
	for _, key := range keys {
		_, err := c.Put(t.Context(), key, []byte("v"))
		must(t, err)
	}
	cluster.Nodes[0].Kill()
	cluster.Restart(0)
	cluster.Await(func(s *proto.StatusResponse) bool { return len(s.GetNodes()) == 3 && health("data lost")(s) })
	_, _, err := c.Get(t.Context(), keys[0])
	wantError(t, err, kvstore.ErrDataLost)
	rdram(t, 0, "accept-loss --addr "+cluster.Addr())
	cluster.AwaitSettled(3)
}

func TestAFolderIsWaitedForThoughAnotherNodeTookItsAddress(t *testing.T) {
	cluster := serveDurable(t, "--durability=sync", "--replicas=1")
	c := testutil.Shm.Dial(t, cluster.Addr())
	written := fill(t, c, 500)
	cluster.Nodes[1].Kill()
	testutil.Shm.Serve(t, "--memory=2MiB", "--data-dir", t.TempDir(), "--listen", cluster.Nodes[1].Addr, "--join", cluster.Addr())
	cluster.Await(health("data lost"))
	testutil.Shm.Serve(t, "--memory=2MiB", "--data-dir", cluster.Folder(1))
	cluster.AwaitSettled(4)
	wantFilled(t, c, written)
}

func describeFolder(t *testing.T, dir string) (text string) {
	must(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil {
			info, _ := entry.Info()
			text += fmt.Sprintln(path, info.Size(), info.ModTime())
		}
		return err
	}))
	return text
}

func TestAnotherNodesFolderIsRefusedUntouched(t *testing.T) {
	outsideVM(t)
	dir, twin := t.TempDir(), t.TempDir()
	serve := "serve --listen 127.0.0.1:0 --memory 2M --devices none --data-dir "
	node := testutil.Shm.Serve(t, few, "--data-dir", dir)
	rdram(t, 0, "flush --addr "+node.Addr)
	rdram(t, 1, serve+dir, "another node is using it")
	must(t, os.CopyFS(twin, os.DirFS(dir)))
	rdram(t, 1, serve+twin, "a copy of it", node.Addr)
	node.Kill()
	before := describeFolder(t, dir)
	rdram(t, 1, serve+dir+" --cluster blue", `cluster "default", not "blue"`)
	rdram(t, 1, serve+dir+" --join "+testutil.Shm.Serve(t, few).Addr, "another cluster")
	if after := describeFolder(t, dir); after != before {
		t.Errorf("the folder was\n%s\nand is\n%s", before, after)
	}
}

func TestAnOlderCopyOfARunningNodesFolderIsRefused(t *testing.T) {
	outsideVM(t)
	dir, twin := t.TempDir(), t.TempDir()
	serveTwin := "serve --listen 127.0.0.1:0 --memory 2M --devices none --data-dir " + twin
	node := testutil.Shm.Serve(t, few, "--data-dir", dir)
	node.Kill()
	must(t, os.CopyFS(twin, os.DirFS(dir)))
	node = testutil.Shm.Serve(t, few, "--data-dir", dir, "--listen", node.Addr)
	// A supervisor would try again.
	for range 2 {
		rdram(t, 1, serveTwin, "a copy of it", node.Addr)
	}
	node.Kill()
	node = testutil.Shm.Serve(t, few, "--data-dir", dir)
	rdram(t, 1, serveTwin+" --join "+node.Addr, "a copy of it", node.Addr)
}

func TestADamagedValueComesBackFromItsBackup(t *testing.T) {
	cluster := serveDurable(t)
	c := testutil.Shm.Dial(t, cluster.Addr())
	for i := range 60 {
		_, err := c.Put(t.Context(), key(i), pattern.New(uint64(i+1), 200_000))
		must(t, err)
	}
	must(t, c.Flush(t.Context()))
	files, err := filepath.Glob(cluster.Folder(0) + "/values/*/*")
	must(t, err)
	for _, file := range files {
		must(t, os.Truncate(file, 1000))
	}
	for i := range 60 {
		value, _, err := c.Get(t.Context(), key(i))
		must(t, err)
		if pattern.Identify(value) != uint64(i+1) {
			t.Fatalf("%s has the wrong bytes", key(i))
		}
	}
	cluster.Await(func(s *proto.StatusResponse) bool {
		return s.GetCluster().GetUnderReplicatedPartitions()+s.GetCluster().GetMovingPartitions() == 0 && replicasAgree(s)
	})
	if !strings.Contains(cluster.Nodes[0].Log(), "found damage") {
		t.Error("no read met the damage")
	}
}
