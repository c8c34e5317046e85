package compare

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/cli/load"
	"github.com/remotedram/remotedram/internal/node"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/proto"
)

// largeCluster is many nodes on loopback, with default timeouts. They use tcp among themselves, as on different hosts.
type largeCluster struct {
	*testing.B
	// running has the nodes that have not been killed.
	running []testutil.Node
}

// startLargeCluster starts all nodes at once, each with the addresses of all.
func startLargeCluster(b *testing.B, nodes int) *largeCluster {
	var addresses []string
	port := freePort(b)
	for i := range nodes {
		addresses = append(addresses, fmt.Sprintf("127.0.1.%d:%s", i+1, port))
	}
	var processes []*testutil.Process
	for _, address := range addresses {
		command := testutil.TCP.ServeCommand(b, "--listen="+address, "--join="+strings.Join(addresses, ","), fmt.Sprint("--bootstrap-expect=", nodes),
			"--transport=tcp", "--pprof", "--session-timeout="+sessionTimeout.String())
		processes = append(processes, testutil.Spawn(b, command))
	}
	c := &largeCluster{B: b}
	for _, process := range processes {
		c.running = append(c.running, testutil.Ready(process))
	}
	return c
}

// awaitWhole waits until exactly the running nodes are up, and all partitions have their replicas and stand still. It polls one
// node's map, since a status would ask all nodes.
func (c *largeCluster) awaitWhole() (m *clustermap.Map) {
	testutil.AwaitStatus(c, c.running[0].Addr, (*proto.NodeStatus).GetLeased)
	testutil.Await(c, "a whole cluster", func() bool {
		time.Sleep(100 * time.Millisecond)
		m = testutil.MapOf(c, c.running[0].Addr)
		unsettled := func(p clustermap.Partition) bool { return p.Moving() || m.Live(&p) < m.Replicas }
		return len(m.UpMembers()) == len(c.running) && !slices.ContainsFunc(m.Partitions, unsettled)
	})
	return m
}

// footprint is the descriptors and the live heap of some nodes, each in ascending order.
type footprint struct{ descriptors, heap []float64 }

// measure returns the footprint of the nodes that do not vote, and that of the leader.
func (c *largeCluster) measure(m *clustermap.Map) (plain, leader footprint) {
	for _, n := range c.running {
		page := site{}.serverOf(c.B, n).pages[0]
		// The second collection empties the pools that the first has only marked.
		page("/debug/pprof/heap?gc=1")
		page("/debug/pprof/heap?gc=1")
		metrics := page("/metrics")
		votes := len(m.MembersWhere(func(member *clustermap.Member) bool { return member.Voter && member.Address == n.Addr })) > 0
		into := &plain
		if votes && testutil.Status(c, n.Addr).GetLeader() {
			into = &leader
		} else if votes {
			continue
		}
		into.descriptors = append(into.descriptors, testutil.Metric(c, metrics, "process_open_fds"))
		into.heap = append(into.heap, testutil.Metric(c, metrics, "go_memstats_heap_alloc_bytes"))
	}
	slices.Sort(plain.descriptors)
	slices.Sort(plain.heap)
	return plain, leader
}

// mostPeers returns the most nodes that any node shares partitions with.
func mostPeers(m *clustermap.Map) (most int) {
	for _, member := range m.Members {
		sharing := map[clustermap.NodeID]bool{}
		for _, p := range m.Partitions {
			for _, id := range p.Replicas {
				if id != member.ID && p.Has(member.ID) {
					sharing[id] = true
				}
			}
		}
		most = max(most, len(sharing))
	}
	return most
}

// A cluster forms, is filled, and rests until its sessions have closed. It then loses an eighth of its nodes, each once it has
// healed from the loss before. No key may be lost.
func BenchmarkLarge(b *testing.B) {
	for _, nodes := range []int{16, 64} {
		b.Run(fmt.Sprint(nodes), func(b *testing.B) {
			began := time.Now()
			c := startLargeCluster(b, nodes)
			m := c.awaitWhole()
			values := map[string]float64{"form": float64(time.Since(began))}

			const size = 1 << 10
			set := load.NewSet(keyPrefix, scaled(1000*nodes), size)
			withClient := func(work func(load.Caller) error) {
				store, err := client.Dial(b.Context(), c.running[0].Addr, client.WithTransport("tcp"))
				must(b, err)
				must(b, work(load.Caller{Store: load.Of(store), Buffer: make([]byte, 1000*size)}))
				must(b, store.Close())
			}
			withClient(func(caller load.Caller) error { return set.Fill(b.Context(), caller) })
			busy, _ := c.measure(m)
			time.Sleep(node.IdleTimeout(sessionTimeout) + 2*sessionTimeout)
			idle, leader := c.measure(m)
			for name, measured := range map[string][]float64{
				"busy descriptors": busy.descriptors, "idle descriptors": idle.descriptors, "leader descriptors": leader.descriptors,
				"busy heap": busy.heap, "idle heap": idle.heap, "leader heap": leader.heap,
			} {
				values[name] = measured[len(measured)/2]
			}

			for range nodes / 8 {
				victim := rand.IntN(len(c.running))
				c.running[victim].Kill()
				c.running = slices.Delete(c.running, victim, victim+1)
				began = time.Now()
				m = c.awaitWhole()
				values["heal"] = max(values["heal"], float64(time.Since(began)))
			}
			values["peers"] = float64(mostPeers(m))
			testutil.AwaitCluster(b, c.running[0].Addr, testutil.Healthy(len(c.running)))
			withClient(func(caller load.Caller) error { return set.Verify(b.Context(), caller) })
			save(b, row{Values: values})
		})
	}
}
