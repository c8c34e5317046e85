package cluster

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// flood puts the given number of bytes from four goroutines, singly and in batches. Each goroutine stops at an error.
func flood(t *testing.T, c *client.Client, prefix string, bytes int) error {
	var writers errgroup.Group
	for writer := range 4 {
		writers.Go(func() (err error) {
			for sent, round := 0, 0; sent < bytes/4 && err == nil; round++ {
				batch := make([]kvstore.Write, 1+round%2*7)
				for i := range batch {
					batch[i] = kvstore.Write{Key: fmt.Sprint(prefix, writer, "/", round, "/", i), Value: pattern.New(2, []int{300, 9000, 70_000}[(round+i)%3])}
					sent += len(batch[i].Value)
				}
				err = c.PutBatch(t.Context(), batch)
			}
			return err
		})
	}
	return writers.Wait()
}

// replicasAgree accepts a cluster in which each key is on two nodes.
func replicasAgree(s *proto.StatusResponse) bool {
	var copies uint64
	for _, node := range s.GetNodes() {
		copies += node.GetKeys()
	}
	return copies == 2*s.GetCluster().GetKeys()
}

func TestAReplicatedCacheEvictsOnAllReplicasAndRepairsWhileFull(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		cluster := path.ServeCluster(t, 3, few, "--mode=cache", "--memory=8MiB")
		cluster.Add("--memory=4MiB")
		cluster.AwaitSettled(4)
		c := path.Dial(t, cluster.Addr())
		_, err := c.Put(t.Context(), "pinned", []byte("v"), kvstore.Pinned())
		must(t, errors.Join(err, flood(t, c, "a", 40<<20)))
		if use := cluster.Await(replicasAgree).GetCluster().GetPolicies()[0].GetUse(); use.GetBytes() < 10<<20 {
			t.Errorf("of 14 MiB, the cache uses %v", use)
		}
		cluster.Nodes[1].Kill()
		cluster.Await(func(s *proto.StatusResponse) bool { return testutil.Settled(3)(s) && replicasAgree(s) })
		must(t, flood(t, c, "b", 16<<20))
		if info, err := c.Stat(t.Context(), "pinned"); err != nil || !info.Pinned {
			t.Errorf("the pinned key is %+v: %v", info, err)
		}
	}, testutil.Shm, testutil.GRPC)
}

func TestACacheOfOnePartitionStillEvicts(t *testing.T) {
	outsideVM(t)
	cluster := testutil.Shm.ServeCluster(t, 2, "--partitions=1", "--mode=cache", "--memory=4MiB")
	must(t, flood(t, testutil.Shm.Dial(t, cluster.Addr()), "a", 16<<20))
}

func TestACacheForgetsWhatItLoses(t *testing.T) {
	outsideVM(t)
	cluster := testutil.Shm.ServeCluster(t, 3, few, "--mode=cache", "--replicas=1")
	c, lost := testutil.Shm.Dial(t, cluster.Addr()), testutil.KeyOn(t, testutil.MapOf(t, cluster.Nodes[0].Addr), cluster.Nodes[2].Addr)
	_, err := c.Put(t.Context(), lost, nil)
	must(t, err)
	cluster.Nodes[2].Kill()
	cluster.Await(func(s *proto.StatusResponse) bool {
		return s.GetNodes()[1].GetState() == "down" || s.GetNodes()[2].GetState() == "down"
	})
	testutil.Await(t, "the key to be missing", func() bool {
		_, _, err := c.Get(t.Context(), lost)
		return errors.Is(err, kvstore.ErrNotFound)
	})
}

func TestAQuotaCoversTheWholeCluster(t *testing.T) {
	outsideVM(t)
	const quota, slack = 4 << 20, 4<<20/16 + 3*70_000
	cluster := testutil.Shm.ServeCluster(t, 3, few)
	c := testutil.Shm.Dial(t, cluster.Addr())
	for i, mode := range []string{"cache", "store"} {
		testutil.SetPolicy(t, cluster.Nodes[0].Addr, &proto.PolicyChange{Prefix: []byte(mode), Mode: &mode, QuotaBytes: new(int64(quota))})
		wantError(t, flood(t, c, mode, 3*quota), []error{nil, kvstore.ErrFull}[i])
		if use := cluster.Await(replicasAgree).GetCluster().GetPolicies()[1+i].GetUse(); use.GetBytes() < quota*3/4 || use.GetBytes() > quota+slack {
			t.Errorf("the prefix has %v", use)
		}
	}
	// A partition that changes hands must not count twice meanwhile.
	testutil.SendAdmin(t, cluster.Nodes[0].Addr, proto.AdminCommand_ACTION_DRAIN, cluster.Nodes[2].Addr)
	var puts int
	cluster.Await(func(s *proto.StatusResponse) bool {
		for range 10 {
			puts++
			_, err := c.Put(t.Context(), fmt.Sprint("cache", puts), make([]byte, 3000))
			must(t, err)
		}
		return slices.ContainsFunc(s.GetNodes(), func(node *proto.NodeStatus) bool { return node.GetState() == "drained" })
	})
	if use := cluster.Await(replicasAgree).GetCluster().GetPolicies()[1].GetUse(); use.GetBytes() < quota*7/8 {
		t.Errorf("after a drain the prefix has %v", use)
	}
}

func TestExpiryIsReplicatedAndOutlastsAFailover(t *testing.T) {
	outsideVM(t)
	cluster := testutil.Shm.ServeCluster(t, 3, few)
	c, batch := testutil.Shm.Dial(t, cluster.Addr()), make([]kvstore.Write, 300)
	for i := range batch {
		batch[i] = kvstore.Write{Key: key(i), Value: make([]byte, i%2*40_000), Options: []kvstore.WriteOption{kvstore.TTL([]time.Duration{time.Hour, time.Second, time.Second}[i%3])}}
	}
	must(t, c.PutBatch(t.Context(), batch))
	before, err := c.List(t.Context(), kvstore.Query{})
	must(t, err)
	cluster.Nodes[0].Kill()
	cluster.Await(func(s *proto.StatusResponse) bool { return s.GetCluster().GetKeys() == 100 && replicasAgree(s) })
	for _, entry := range before.Entries {
		info, err := c.Stat(t.Context(), entry.Key)
		if lasts := time.Until(entry.Info.Expires) > time.Minute; lasts && !info.Expires.Equal(entry.Info.Expires) || !lasts && !errors.Is(err, kvstore.ErrNotFound) {
			t.Fatalf("%+v is now %+v: %v", entry, info, err)
		}
	}
}
