package chaos

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/testbed"
	"github.com/remotedram/remotedram/internal/testbed/network"
)

// splitCluster is three nodes on hosts of their own. Freezing a side would not do
// for a cut, since that side would find the other's packets when it woke.
type splitCluster struct {
	t     *testing.T
	net   *network.Network
	nodes []testbed.Node
}

// serveSplit returns a cluster whose first node is cut off, and has been given a quorum of its own.
func serveSplit(t *testing.T, flags ...string) *splitCluster {
	s := &splitCluster{t: t, net: network.New(t, 3)}
	for host := range 3 {
		args := []string{"serve", "--partitions=64", "--insecure", "--memory=8MiB", "--devices=none", "--transport=grpc", "--bootstrap-expect=3"}
		args = append(args, "--listen", s.address(host), "--join", s.address(2))
		s.nodes = append(s.nodes, testbed.Ready(testbed.Spawn(t, s.command(host, append(args, flags...)...))))
	}
	s.await(0, "healthy")
	s.eachLink(s.net.Cut)
	s.await(0, "no quorum")
	s.must(0, "accept-loss", "--without-quorum")
	return s
}

func (s *splitCluster) address(host int) string { return s.net.IP(host) + ":7400" }

func (s *splitCluster) eachLink(change func(from, to int)) {
	for host := 1; host < 3; host++ {
		change(0, host)
		change(host, 0)
	}
}

func (s *splitCluster) command(host int, args ...string) *exec.Cmd {
	command := s.net.Command(host, testbed.Program(s.t, "rdram"), args...)
	command.Env = append(os.Environ(), "GORACE=atexit_sleep_ms=0", "RDRAM_TRANSPORT=grpc", "RDRAM_ADDR="+s.address(host))
	return command
}

// run runs a client command on a host, against that host's node.
func (s *splitCluster) run(host int, args ...string) (string, error) {
	output, err := s.command(host, args...).CombinedOutput()
	return string(output), err
}

func (s *splitCluster) must(host int, args ...string) {
	s.t.Helper()
	if output, err := s.run(host, args...); err != nil {
		s.t.Fatalf("rdram %v: %v: %s", args, err, output)
	}
}

// await returns once the status at a host has all these words.
func (s *splitCluster) await(host int, words ...string) {
	s.t.Helper()
	testbed.Await(s.t, fmt.Sprint(words), func() bool {
		time.Sleep(50 * time.Millisecond)
		status, _ := s.run(host, "status")
		for _, word := range words {
			if !strings.Contains(status, word) {
				return false
			}
		}
		return true
	})
}

func TestTheOldSideOfACutJoinsAForcedQuorum(t *testing.T) {
	s := serveSplit(t, "--replicas=3")
	s.must(0, "put", "lock", "--if-absent")
	s.await(1, s.address(0)+" is down")
	s.must(1, "put", "behind the cut")

	s.eachLink(s.net.Heal)
	for host := range 3 {
		s.await(host, "healthy", "3 of 3 nodes up")
		if output, _ := s.run(host, "put", "lock", "--if-absent"); !strings.Contains(output, "condition failed") {
			t.Errorf("a second try for the lock, on host %d, got %q", host, output)
		}
		if output, _ := s.run(host, "get", "behind the cut"); !strings.Contains(output, "not found") {
			t.Errorf("a read of the old side's key, on host %d, got %q", host, output)
		}
	}
}

// With one replica, each side removes the other's nodes when it accepts the loss.
func TestAnOldSideThatTheForcedQuorumRemovedStops(t *testing.T) {
	s := serveSplit(t, "--replicas=1")
	s.await(1, "data lost")
	s.must(1, "accept-loss")
	s.await(1, "healthy", "2 of 2 nodes up")
	s.await(0, "healthy", "1 of 1 nodes up")

	s.eachLink(s.net.Heal)
	for _, node := range s.nodes[1:] {
		testbed.Must(t, node.Wait())
		if log := node.Log(); !strings.Contains(log, "new quorum") || !strings.Contains(log, "was removed from its cluster") {
			t.Errorf("%s wrote:\n%s", node.Addr, log)
		}
	}
	s.await(0, "healthy", "1 of 1 nodes up")
}
