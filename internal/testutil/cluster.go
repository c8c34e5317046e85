package testutil

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto"
	"github.com/remotedram/remotedram/server"
)

// Cluster is a set of nodes, each in its own process, that use one path among themselves.
type Cluster struct {
	Nodes []Node
	// Program, if set, is the rdram that later nodes run, in place of this checkout's.
	Program string
	t       testing.TB
	path    Path
	flags   []string
	// folders is the parent of the nodes' data folders. It is empty if the nodes have none.
	folders string
}

// ServeCluster starts the given number of nodes, and returns once they form a settled cluster.
func (p Path) ServeCluster(t testing.TB, nodes int, flags ...string) *Cluster {
	t.Helper()
	return p.serveCluster(t, "", nodes, "", flags)
}

// ServeClusterOf is ServeCluster with another rdram than this checkout's.
func (p Path) ServeClusterOf(t testing.TB, program string, nodes int, flags ...string) *Cluster {
	t.Helper()
	return p.serveCluster(t, program, nodes, "", flags)
}

// ServeDurableCluster is ServeCluster with a data folder for each node.
func (p Path) ServeDurableCluster(t testing.TB, nodes int, flags ...string) *Cluster {
	t.Helper()
	return p.serveCluster(t, "", nodes, t.TempDir(), flags)
}

// Folder returns a node's data folder.
func (c *Cluster) Folder(i int) string { return fmt.Sprint(c.folders, "/", i) }

func (p Path) serveCluster(t testing.TB, program string, nodes int, folders string, flags []string) *Cluster {
	t.Helper()
	flags = append([]string{fmt.Sprint("--bootstrap-expect=", nodes), "--transport=" + p.Transport}, flags...)
	c := &Cluster{Program: program, t: t, path: p, folders: folders, flags: flags}
	for range nodes {
		c.Add()
	}
	c.AwaitSettled(nodes)
	return c
}

// Addr returns the addresses of all nodes, running or not, separated by commas.
func (c *Cluster) Addr() string {
	var addresses []string
	for _, node := range c.Nodes {
		addresses = append(addresses, node.Addr)
	}
	return strings.Join(addresses, ",")
}

func (c *Cluster) spawn(i int, flags ...string) *Process {
	c.t.Helper()
	if c.folders != "" {
		flags = append(flags, "--data-dir", c.Folder(i))
	}
	if len(c.Nodes) > 0 {
		flags = append(flags, "--join="+c.Addr())
	}
	command := c.path.ServeCommand(c.t, slices.Concat(c.flags, flags)...)
	command.Path = cmp.Or(c.Program, command.Path)
	return Spawn(c.t, command)
}

// Add starts one more node.
func (c *Cluster) Add(flags ...string) Node {
	c.t.Helper()
	node := Ready(c.spawn(len(c.Nodes), flags...))
	c.Nodes = append(c.Nodes, node)
	return node
}

// Restart starts new processes for nodes that have ended, at the same addresses. The processes start concurrently, so
// that on a busy machine the first ones do not form a quorum long before the last one is ready.
func (c *Cluster) Restart(indices ...int) {
	c.t.Helper()
	for _, i := range indices {
		c.Nodes[i].Process = c.spawn(i, "--listen="+c.Nodes[i].Addr)
	}
	for _, i := range indices {
		c.Nodes[i] = Ready(c.Nodes[i].Process)
	}
}

// Await polls the first node that answers until ready accepts the cluster's status, and returns that status.
func (c *Cluster) Await(ready func(*proto.StatusResponse) bool) *proto.StatusResponse {
	c.t.Helper()
	return AwaitCluster(c.t, c.Addr(), ready)
}

// AwaitSettled waits until the cluster is [Settled] with the given number of nodes.
func (c *Cluster) AwaitSettled(nodes int) *proto.StatusResponse {
	c.t.Helper()
	return c.Await(Settled(nodes))
}

// AwaitCluster is [Cluster.Await] for a list of addresses.
func AwaitCluster(t testing.TB, addresses string, ready func(*proto.StatusResponse) bool) (status *proto.StatusResponse) {
	t.Helper()
	for deadline := time.Now().Add(Patience); time.Now().Before(deadline); time.Sleep(50 * time.Millisecond) {
		for address := range strings.SplitSeq(addresses, ",") {
			var err error
			status, err = control.Status(t.Context(), address)
			if err != nil {
				continue
			}
			if ready(status) {
				return status
			}
			break
		}
	}
	t.Fatalf("gave up waiting; the status is %v", status)
	return nil
}

// Healthy returns a condition for [Cluster.Await]: the cluster is healthy, and exactly this many nodes are up.
func Healthy(nodes int) func(*proto.StatusResponse) bool {
	return func(s *proto.StatusResponse) bool {
		up := slices.DeleteFunc(slices.Clone(s.GetNodes()), func(n *proto.NodeStatus) bool { return n.GetState() != "up" })
		return s.GetCluster().GetHealth() == "healthy" && len(up) == nodes
	}
}

// Settled is like [Healthy], but also requires that no partition is moving.
func Settled(nodes int) func(*proto.StatusResponse) bool {
	return func(s *proto.StatusResponse) bool {
		return Healthy(nodes)(s) && s.GetCluster().GetMovingPartitions() == 0
	}
}

// MapOf returns a node's current cluster map.
func MapOf(t testing.TB, address string) *clustermap.Map {
	t.Helper()
	m, _, err := control.FetchMap(t.Context(), address)
	Must(t, err)
	return m
}

// KeyOn returns a key whose first replicas, from the primary on, are at these addresses.
func KeyOn(t testing.TB, m *clustermap.Map, addresses ...string) string {
	t.Helper()
	for i := range 100_000 {
		key := fmt.Sprint("on", i)
		replicas := m.Partitions[m.PartitionOf(key)].Replicas
		if slices.EqualFunc(replicas[:len(addresses)], addresses, func(id clustermap.NodeID, address string) bool { return m.Member(id).Address == address }) {
			return key
		}
	}
	t.Fatalf("no partition is on %v", addresses)
	return ""
}

// StartCluster runs a cluster of count nodes in this process until the test ends. It returns once they have settled.
func (p Path) StartCluster(t testing.TB, count int, config server.Config) (nodes []*server.Node) {
	t.Helper()
	config.BootstrapExpect, config.Transport = count, p.Transport
	for range count {
		nodes = append(nodes, p.Start(t, config))
		config.Join = []string{nodes[0].Addr()}
	}
	AwaitCluster(t, nodes[0].Addr(), Settled(count))
	return nodes
}

// SendAdmin sends an admin command about one node, such as a drain, to the node at address.
func SendAdmin(t testing.TB, address string, action proto.AdminCommand_Action, node string) {
	t.Helper()
	_, err := control.Call(t.Context(), address, proto.NodeClient.Admin, &proto.AdminCommand{Action: action, Node: node})
	Must(t, err)
}

// SetPolicy changes a policy, and returns once every node that is up has a cluster map with the change.
func SetPolicy(t testing.TB, address string, change *proto.PolicyChange) {
	t.Helper()
	done, err := control.Call(t.Context(), address, proto.NodeClient.Admin, &proto.AdminCommand{Action: proto.AdminCommand_ACTION_SET_POLICY, Policy: change})
	Must(t, err)
	for _, member := range MapOf(t, address).Members {
		Await(t, "the policy", func() bool { return member.Down || MapOf(t, member.Address).Version >= done.GetMapVersion() })
	}
}
