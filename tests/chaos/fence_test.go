package chaos

import (
	"strings"
	"testing"

	"github.com/remotedram/remotedram/internal/testutil"
)

// serveSplit returns a cluster whose first node is cut off, and has been given a quorum of its own.
// Freezing a side would not do for a cut, since that side would find the other's packets when it woke.
func serveSplit(t *testing.T, flags ...string) *trio {
	s := newTrio(t)
	for host := range 3 {
		s.serve(host, flags...)
	}
	s.await(0, "healthy")
	s.eachLink(s.net.Cut)
	s.await(0, "no quorum")
	s.must(0, "accept-loss", "--without-quorum")
	return s
}

// eachLink changes the links between the first host and the others.
func (s *trio) eachLink(change func(from, to int)) {
	for host := 1; host < 3; host++ {
		change(0, host)
		change(host, 0)
	}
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
		testutil.Must(t, node.Wait())
		if log := node.Log(); !strings.Contains(log, "new quorum") || !strings.Contains(log, "was removed from its cluster") {
			t.Errorf("%s wrote:\n%s", node.Addr, log)
		}
	}
	s.await(0, "healthy", "1 of 1 nodes up")
}
