package cluster

import (
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/membership/placement"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// patientLease keeps a stall of a busy machine from passing for a failure, which would rightly take unreplicated keys.
const patientLease = "--lease=4s"

// cached is what a test has written under the prefix kv/: the id of each key's value, in the terms of package pattern.
type cached map[string]uint64

func setCacheReplicas(t *testing.T, cluster *testutil.Cluster, count uint32) {
	t.Helper()
	testutil.SetPolicy(t, cluster.Nodes[0].Addr, &proto.PolicyChange{Prefix: []byte("kv/"), Mode: new("cache"), Replicas: &count})
}

// put writes count keys of a family, a few of them too large for one message. Their values' ids begin at firstID.
func (w cached) put(t *testing.T, c *client.Client, family string, count int, firstID uint64, options ...kvstore.WriteOption) {
	t.Helper()
	batch := make([]kvstore.Write, count)
	for i := range batch {
		name, size := fmt.Sprint("kv/", family, i), 100
		if i%50 == 0 {
			size = 100_000
		}
		w[name] = firstID + uint64(i)
		batch[i] = kvstore.Write{Key: name, Value: pattern.New(w[name], size), Options: options}
	}
	must(t, c.PutBatch(t.Context(), batch))
}

// missing returns the keys that are not found. All others must have their latest values.
func (w cached) missing(t *testing.T, c *client.Client) (names []string) {
	t.Helper()
	for name, id := range w {
		value, _, err := c.Get(t.Context(), name)
		if errors.Is(err, kvstore.ErrNotFound) {
			names = append(names, name)
		} else if err != nil || pattern.Identify(value) != id {
			t.Fatalf("%s has write %d, want %d: %v", name, pattern.Identify(value), id, err)
		}
	}
	slices.Sort(names)
	return names
}

// wantMissing wants exactly these keys, which are sorted, to be missing.
func (w cached) wantMissing(t *testing.T, c *client.Client, want ...string) {
	t.Helper()
	if got := w.missing(t, c); !slices.Equal(got, want) {
		t.Fatalf("of %d keys %d are missing, want %d:\n%v\n%v", len(w), len(got), len(want), got, want)
	}
}

// on returns, sorted, the keys whose primary is at the address.
func (w cached) on(m *clustermap.Map, address string) (names []string) {
	for name := range w {
		if primaryAddress(m, name) == address {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

func primaryAddress(m *clustermap.Map, key string) string {
	return m.Member(m.Partitions[m.PartitionOf(key)].Primary()).Address
}

// awaitCopies waits until so many nodes have settled, and have so many keys between them.
func awaitCopies(cluster *testutil.Cluster, nodes, want int) {
	cluster.Await(func(s *proto.StatusResponse) bool {
		var copies uint64
		for _, node := range s.GetNodes() {
			copies += node.GetKeys()
		}
		return testutil.Settled(nodes)(s) && copies == uint64(want)
	})
}

// awaitRest returns the map once the cluster has settled, and placement has no further move to make. A status can show no move
// between two plans, so the primaries must be balanced too.
func awaitRest(t *testing.T, cluster *testutil.Cluster, nodes int) (m *clustermap.Map) {
	t.Helper()
	cluster.AwaitSettled(nodes)
	testutil.Await(t, "placement to end", func() bool {
		m = testutil.MapOf(t, cluster.Nodes[0].Addr)
		d := m.Draft()
		placement.Plan(d, nil)
		return !d.Changed() && !slices.ContainsFunc(m.Partitions, func(p clustermap.Partition) bool { return p.Moving() })
	})
	return m
}

func TestAnUnreplicatedCacheOutlastsAJoinADrainAndAStop(t *testing.T) {
	outsideVM(t)
	t.Parallel()
	cluster := testutil.TCP.ServeCluster(t, 3, few, patientLease)
	c, cache := testutil.GRPC.Dial(t, cluster.Addr()), cached{}
	setCacheReplicas(t, cluster, 1)
	written := fill(t, c, 100)
	cache.put(t, c, "old", 200, 1000)
	awaitCopies(cluster, 3, 2*len(written)+len(cache))

	// Writes go on while the partitions move.
	cluster.Add()
	var round uint64
	cluster.Await(func(s *proto.StatusResponse) bool {
		round++
		cache.put(t, c, "new", 60, 1000*(1+round))
		return testutil.Settled(4)(s)
	})
	awaitCopies(cluster, 4, 2*len(written)+len(cache))
	cache.wantMissing(t, c)

	testutil.SendAdmin(t, cluster.Nodes[0].Addr, proto.AdminCommand_ACTION_DRAIN, cluster.Nodes[3].Addr)
	cluster.Await(func(s *proto.StatusResponse) bool {
		return slices.ContainsFunc(s.GetNodes(), func(node *proto.NodeStatus) bool { return node.GetState() == "drained" })
	})
	cache.wantMissing(t, c)
	stopCleanly(t, cluster.Nodes[2])
	cache.wantMissing(t, c)
	wantFilled(t, c, written)
}

func TestAKilledNodeTakesOnlyItsOwnUnreplicatedKeys(t *testing.T) {
	outsideVM(t)
	t.Parallel()
	cluster := testutil.TCP.ServeDurableCluster(t, 3, few, patientLease)
	c, cache, safe := testutil.GRPC.Dial(t, cluster.Addr(), client.WithStripesAbove(200_000)), cached{}, cached{}
	written := fill(t, c, 100)

	// The policy changes both ways while the keys exist. Each key follows the policy of its latest write.
	setCacheReplicas(t, cluster, 0)
	cache.put(t, c, "once-replicated", 100, 1000)
	safe.put(t, c, "before", 50, 2000)
	setCacheReplicas(t, cluster, 1)
	cache.put(t, c, "once-replicated", 100, 3000)
	safe.put(t, c, "pinned", 50, 4000, kvstore.Pinned())
	safe.put(t, c, "rewritten", 50, 5000)
	striped := cached{}
	for i := range uint64(8) {
		name, options, family := fmt.Sprint("kv/striped", i), []kvstore.WriteOption(nil), striped
		if i < 2 {
			options, family = []kvstore.WriteOption{kvstore.Pinned()}, safe
		}
		family[name] = 6000 + i
		_, err := c.Put(t.Context(), name, pattern.New(family[name], 1<<20), options...)
		must(t, err)
	}
	setCacheReplicas(t, cluster, 0)
	safe.put(t, c, "rewritten", 50, 7000)
	must(t, c.Flush(t.Context()))

	m, victim := awaitRest(t, cluster, 3), cluster.Nodes[2]
	lost, lostStriped := cache.on(m, victim.Addr), striped.on(m, victim.Addr)
	for _, piece := range testutil.HiddenKeys(t, c) {
		if request.IsUnreplicated(piece.Info.Generation) && primaryAddress(m, piece.Key) == victim.Addr {
			lostStriped = append(lostStriped, hidden.Owner(piece.Key))
		}
	}
	slices.Sort(lostStriped)
	wantOnlyThoseLost := func() {
		t.Helper()
		cache.wantMissing(t, c, lost...)
		striped.wantMissing(t, c, slices.Compact(slices.Clone(lostStriped))...)
		safe.wantMissing(t, c)
		wantFilled(t, c, written)
	}
	victim.Kill()
	awaitOnly(t, cluster.Nodes[:2]...)
	wantOnlyThoseLost()

	// The node comes back with the lost values on its disk, and becomes the primary of its share again.
	cluster.Restart(2)
	awaitRest(t, cluster, 3)
	wantOnlyThoseLost()
}

func TestARestartFromDataFoldersKeepsUnreplicatedKeys(t *testing.T) {
	outsideVM(t)
	t.Parallel()
	for _, nodes := range []int{1, 3} {
		t.Run(fmt.Sprint(nodes, " nodes"), func(t *testing.T) {
			t.Parallel()
			cluster := testutil.TCP.ServeDurableCluster(t, nodes, few, patientLease)
			c, cache := testutil.GRPC.Dial(t, cluster.Addr()), cached{}
			setCacheReplicas(t, cluster, 1)
			written := fill(t, c, 100)
			cache.put(t, c, "", 200, 1000)
			must(t, c.Delete(t.Context(), "kv/7"))
			m := awaitRest(t, cluster, nodes)
			// The reads wait for the takeovers, whose repairs the flush must cover too.
			cache.wantMissing(t, c, "kv/7")
			must(t, c.Flush(t.Context()))
			killAll(cluster)
			cluster.Restart([]int{0, 1, 2}[:nodes]...)
			cluster.AwaitSettled(nodes)
			wantFilled(t, c, written)

			// A node that is back more than a lease after a majority has failed over, and has taken its share along.
			missing := cache.missing(t, c)
			wasLate := func(node testutil.Node) bool {
				share := append(cache.on(m, node.Addr), "kv/7")
				slices.Sort(share)
				return nodes > 1 && slices.Equal(missing, slices.Compact(share))
			}
			if slices.ContainsFunc(cluster.Nodes, wasLate) {
				t.Log("one node was late")
			} else {
				cache.wantMissing(t, c, "kv/7")
			}
		})
	}
}
