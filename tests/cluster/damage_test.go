package cluster

import (
	"slices"
	"strconv"
	"testing"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/disks"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// damagedKey would clear a terminal that it was printed to as it is.
const damagedKey = "damaged\x1b[2J"

// putFile stores a value that is large enough for a file of its own, as none of fill's is.
func putFile(t *testing.T, c *client.Client, key string, id uint64) {
	t.Helper()
	_, err := c.Put(t.Context(), key, pattern.New(id, 200_000))
	must(t, err)
}

// serveDamaged returns a single node that has the keys of fill, and damagedKey only on its disk.
func serveDamaged(t *testing.T, flags ...string) (testutil.Node, []kvstore.Write) {
	t.Helper()
	outsideVM(t)
	folder := t.TempDir()
	flags = append(flags, "--partitions=4", "--data-dir", folder)
	node := testutil.Shm.Serve(t, flags...)
	c := testutil.Shm.Dial(t, node.Addr)
	written := fill(t, c, 100)
	putFile(t, c, damagedKey, 1)
	stopCleanly(t, node)
	disks.DamageValues(t, folder)
	return testutil.Shm.Serve(t, flags...), written
}

func TestDamageOnAnOnlyReplicaCostsOneKey(t *testing.T) {
	first, written := serveDamaged(t, "--replicas=2")
	var joined []testutil.Node
	for range 2 {
		joined = append(joined, testutil.Shm.Serve(t, "--data-dir", t.TempDir(), "--join", first.Addr))
	}
	testutil.AwaitCluster(t, first.Addr, func(s *proto.StatusResponse) bool {
		c := s.GetCluster()
		allVote := len(s.GetNodes()) == 3 && !slices.ContainsFunc(s.GetNodes(), func(node *proto.NodeStatus) bool { return !node.GetVoter() })
		return allVote && c.GetUnderReplicatedPartitions()+c.GetMovingPartitions() == 0 && c.GetLostKeys() == 1
	})
	first.Kill()
	awaitOnly(t, joined...)

	c, at := testutil.Shm.Dial(t, joined[0].Addr), " --addr "+joined[0].Addr
	wantFilled(t, c, written)
	_, _, err := c.Get(t.Context(), damagedKey)
	wantError(t, err, kvstore.ErrDataLost)
	_, err = c.Put(t.Context(), damagedKey, nil, kvstore.IfAbsent())
	wantError(t, err, kvstore.ErrDataLost)
	rdram(t, 1, "flush"+at, "data lost", strconv.Quote(damagedKey))

	rdram(t, 0, "accept-loss"+at, "0 partitions were lost", "1 keys had lost their latest values", strconv.Quote(damagedKey))
	_, _, err = c.Get(t.Context(), damagedKey)
	wantError(t, err, kvstore.ErrNotFound)
	rdram(t, 0, "flush"+at)
	wantFilled(t, c, written)
}

func TestTheScrubFindsDamageThatNobodyHasRead(t *testing.T) {
	node, _ := serveDamaged(t)
	testutil.AwaitCluster(t, node.Addr, func(s *proto.StatusResponse) bool { return s.GetCluster().GetLostKeys() == 1 })
	at := " --addr " + node.Addr
	rdram(t, 1, "status"+at, "data lost: cluster", "has found damage", "write them again", "lost keys: "+strconv.Quote(damagedKey))

	putFile(t, testutil.Shm.Dial(t, node.Addr), damagedKey, 2)
	testutil.AwaitCluster(t, node.Addr, testutil.Healthy(1))
	rdram(t, 0, "flush"+at)
}

// No client reads a value before it is repaired. The node is the primary of some, and the backup of others.
func TestTheScrubRepairsDamageFromTheOtherReplica(t *testing.T) {
	cluster := serveDurable(t)
	c := testutil.Shm.Dial(t, cluster.Addr())
	const count = 20
	for i := range count {
		putFile(t, c, key(i), uint64(i+1))
	}
	must(t, c.Flush(t.Context()))
	killAll(cluster)
	damaged := disks.DamageValues(t, cluster.Folder(0))
	restartAll(cluster)
	testutil.Await(t, "the damaged files to be replaced", damaged.Gone)
	cluster.Await(func(s *proto.StatusResponse) bool {
		return testutil.Settled(3)(s) && s.GetCluster().GetKeys() == count && replicasAgree(s)
	})
	for i := range count {
		if value, _, err := c.Get(t.Context(), key(i)); pattern.Identify(value) != uint64(i+1) {
			t.Errorf("%s has write %d: %v", key(i), pattern.Identify(value), err)
		}
	}
}

// Until the quorum is forced, the node has no map, and its status names no lost key.
func TestAForcedQuorumNamesTheKeysThatItGivesUp(t *testing.T) {
	cluster := serveDurable(t, "--replicas=1", "--handover-timeout=0")
	survivor := cluster.Nodes[0]
	c, lost := testutil.Shm.Dial(t, survivor.Addr), testutil.KeyOn(t, testutil.MapOf(t, survivor.Addr), survivor.Addr)
	putFile(t, c, lost, 1)
	stopCleanly(t, cluster.Nodes...)
	disks.DamageValues(t, cluster.Folder(0))
	restartAll(cluster)
	_, _, err := c.Get(t.Context(), lost)
	wantError(t, err, kvstore.ErrDataLost)
	must(t, c.Flush(t.Context()))
	killAll(cluster)

	cluster.Restart(0)
	rdram(t, 0, "accept-loss --without-quorum --addr "+survivor.Addr, "any key may lack", "1 keys had lost their latest values", "  "+lost+"\n")
	_, _, err = testutil.Shm.Dial(t, survivor.Addr).Get(t.Context(), lost)
	wantError(t, err, kvstore.ErrNotFound)
}
