package tests

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/kvstore"
)

// after returns a command that runs a line of shell, and then executes the node's command in the same process.
func after(shell string, node *exec.Cmd) *exec.Cmd {
	command := exec.Command("/bin/bash", append([]string{"-c", shell + ` && exec "$@"`, "-"}, node.Args...)...)
	command.Env = node.Env
	return command
}

func wantRefusal(t *testing.T, node *testutil.Process, words ...string) {
	t.Helper()
	err := node.Wait()
	for _, word := range words {
		if fmt.Sprint(err) != "exit status 1" || !strings.Contains(node.Log(), word) {
			t.Errorf("the node ended with %v, want a refusal that says %q", err, word)
		}
	}
}

func TestALowLockLimitIsNamed(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		testutil.SkipOnSim(t, "it locks no memory")
		command := after("ulimit -l 8192", path.ServeCommand(t))
		if os.Geteuid() == 0 {
			command = asNobody(t, command)
		}
		process := testutil.Spawn(t, command)
		const advice = "limit is 8.0 MiB; raise it with `ulimit -l`"
		if path == testutil.RDMA {
			wantRefusal(t, process, "RDMA needs pinned memory", advice)
			return
		}
		node := testutil.Ready(process)
		c := path.Dial(t, node.Addr)
		put(t, c, "k", 1, 20<<20)
		wantValue(t, c, "k", 1)
		if log := node.Log(); testutil.Status(t, node.Addr).GetMemory().GetPinned() || !strings.Contains(log, "not pinned") || !strings.Contains(log, advice) {
			t.Errorf("the node did not say that it is unpinned: %s", log)
		}
	})
}

// crowd connects 250 clients, and returns the admitted ones. The others must get ErrFull, with the given words.
func crowd(t *testing.T, path testutil.Path, address, words string) (admitted []*client.Client) {
	t.Helper()
	const clients = 250
	for range clients {
		c, err := client.Dial(t.Context(), address, client.WithTransport(path.Transport), client.WithDevices(path.Devices))
		if err == nil {
			t.Cleanup(func() { _ = c.Close() })
			admitted = append(admitted, c)
		} else if !errors.Is(err, kvstore.ErrFull) || !strings.Contains(err.Error(), words) {
			t.Fatalf("beside %d clients, the next got %v", len(admitted), err)
		}
	}
	if len(admitted) < 10 || len(admitted) == clients {
		t.Fatalf("%d clients were let in", len(admitted))
	}
	return admitted
}

func TestSessionsAreRefusedBeforeTheDiskOrPeersRunShort(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		flags := []string{"--partitions=8", "--replicas=2", "--transport=" + path.Transport}
		serve := path.ServeCommand(t, append(flags, "--data-dir", t.TempDir())...)
		node := testutil.Ready(testutil.Spawn(t, after("ulimit -n 1024", serve)))
		admitted := crowd(t, path, node.Addr, "raise the node's `ulimit -n`")

		// Each large value is a file.
		for i := range 8 {
			put(t, admitted[0], key(i), 1, 1<<20)
		}
		must(t, admitted[0].Flush(t.Context()))
		path.Serve(t, append(flags, "--data-dir", t.TempDir(), "--join", node.Addr)...)
		testutil.AwaitCluster(t, node.Addr, testutil.Settled(2))
		put(t, admitted[0], key(0), 2, 1<<20)
		must(t, admitted[0].Flush(t.Context()))
		log := node.Log()
		if strings.Count(log, "\n") > 100 || strings.Contains(log, "too many open files") {
			t.Errorf("the log has %d lines", strings.Count(log, "\n"))
		}

		for _, c := range admitted {
			must(t, c.Close())
		}
		testutil.Await(t, "room", func() bool {
			c, err := client.Dial(t.Context(), node.Addr)
			return err == nil && c.Close() == nil
		})
	}, testutil.Shm, testutil.TCP, testutil.UCXOverTCP, testutil.GRPC)
}

func TestAValueSpansRegions(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		node := path.Serve(t, "--max-region=4MiB")
		if regions := testutil.Status(t, node.Addr).GetMemory().GetRegions(); regions != 8 {
			t.Errorf("32 MiB are in %d regions of 4 MiB", regions)
		}
		c := path.Dial(t, node.Addr)
		put(t, c, "k", 1, 13<<20)
		wantValue(t, c, "k", 1)
	}, testutil.Emulated, testutil.RDMA)
}

func TestMoreMemoryThanTheHostHasIsRefused(t *testing.T) {
	wantRefusal(t, testutil.Spawn(t, testutil.GRPC.ServeCommand(t, "--memory=7TiB")), "get 7.0 TiB of memory", "ask for less")
}

// This runs in the virtual machine alone, whose cgroups are the test's to change.
func TestMoreMemoryThanTheCgroupAllowsIsRefused(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		testutil.SkipOnSim(t, "the cgroups are the host's")
		const root = "/sys/fs/cgroup"
		must(t, unix.Mount("cgroup2", root, "cgroup2", 0, ""))
		must(t, os.WriteFile(filepath.Join(root, "cgroup.subtree_control"), []byte("+memory"), 0))
		must(t, os.Mkdir(filepath.Join(root, "small"), 0o755))
		must(t, os.WriteFile(filepath.Join(root, "small/memory.max"), []byte("200M"), 0))
		const join = "echo $$ >" + root + "/small/cgroup.procs"
		wantRefusal(t, testutil.Spawn(t, after(join, path.ServeCommand(t, "--memory=256MiB"))), "the cgroup's limit is 200 MiB")
		testutil.Ready(testutil.Spawn(t, after(join, path.ServeCommand(t, "--memory=64MiB"))))
	}, testutil.RDMA)
}

// socketsOf returns what a node's descriptors refer to. A socket is "socket:[INODE]".
func socketsOf(node testutil.Node) map[string]bool {
	own := map[string]bool{}
	descriptors, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", node.PID()))
	for _, descriptor := range descriptors {
		target, _ := os.Readlink(descriptor)
		own[target] = true
	}
	return own
}

func TestEverySocketIsOnTheListenAddress(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		node := path.Serve(t)
		put(t, path.Dial(t, node.Addr), "k", 1, 100)
		own := socketsOf(node)
		found := 0
		for _, table := range []string{"tcp", "tcp6", "udp", "udp6"} {
			text, _ := os.ReadFile("/proc/net/" + table)
			for line := range strings.Lines(string(text)) {
				if fields := strings.Fields(line); own["socket:["+fields[9]+"]"] {
					found++
					if !strings.HasPrefix(fields[1], "0100007F:") {
						t.Errorf("a %s socket is bound to %s", table, fields[1])
					}
				}
			}
		}
		if found < 2 {
			t.Errorf("only %d sockets were found", found)
		}
	}, testutil.All...)
}
