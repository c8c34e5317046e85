package cluster

import (
	"context"
	"fmt"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/proto"
)

// hasReplicas accepts a settled cluster of three nodes, which all vote and hold exactly count copies of each partition.
func hasReplicas(count uint32) func(*proto.StatusResponse) bool {
	return func(s *proto.StatusResponse) bool {
		var copies uint32
		for _, node := range s.GetNodes() {
			if !node.GetVoter() || node.GetPartitions() == 0 {
				return false
			}
			copies += node.GetPartitions()
		}
		return testutil.Settled(3)(s) && s.GetCluster().GetReplicas() == count && copies == count*s.GetCluster().GetPartitions()
	}
}

func TestAClusterThatGrewFromOneNodeSurvivesADeath(t *testing.T) {
	outsideVM(t)
	first := testutil.Shm.Serve(t, few)
	c := testutil.Shm.Dial(t, first.Addr)
	written := fill(t, c, 200)
	testutil.Shm.Serve(t, "--join", first.Addr)
	last := testutil.Shm.Serve(t, "--join", first.Addr)
	testutil.AwaitCluster(t, first.Addr, hasReplicas(2))
	last.Kill()
	wantFilled(t, c, written)
}

func TestTheNumberOfReplicasChangesUnderLoad(t *testing.T) {
	outsideVM(t)
	cluster := testutil.Shm.ServeCluster(t, 3, few)
	c, at := testutil.Shm.Dial(t, cluster.Addr()), " --addr "+cluster.Addr()
	written := fill(t, c, 500)
	for _, count := range []string{"0", "9", "many"} {
		rdram(t, 2, "replicas "+count+at, "between 1 and 8")
	}
	rdram(t, 0, "replicas"+at, "2\n")

	const loadKeys = 100
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	var load errgroup.Group
	load.Go(func() error {
		for id := uint64(1); id <= loadKeys || ctx.Err() == nil; id++ {
			key := fmt.Sprint("load", id%loadKeys)
			if value, _, err := c.Get(t.Context(), key); id > loadKeys && pattern.Identify(value) != id-loadKeys {
				return fmt.Errorf("%s has lost write %d: %w", key, id-loadKeys, err)
			}
			if _, err := c.Put(t.Context(), key, pattern.New(id, 100)); err != nil {
				return err
			}
		}
		return nil
	})
	for _, count := range []uint32{3, 1, 2} {
		rdram(t, 0, fmt.Sprint("replicas ", count, at))
		rdram(t, 0, "replicas"+at, fmt.Sprintln(count))
		cluster.Await(hasReplicas(count))
	}
	stop()
	must(t, load.Wait())
	wantFilled(t, c, written)
	cluster.Await(func(s *proto.StatusResponse) bool {
		return s.GetCluster().GetKeys() == 500+loadKeys && replicasAgree(s)
	})
}
