package compare

import (
	"fmt"
	"net"
	"strings"
	"testing"

	"github.com/remotedram/remotedram/internal/cli/load"
	"github.com/remotedram/remotedram/internal/testutil"
)

// clusterStore is three nodes. The client and the nodes all take the same path to each other.
func clusterStore(path testutil.Path, replicas int) store {
	e := ours(site{}, path)
	e.name = fmt.Sprint(path.Transport, " replicas=", replicas)
	return store{func(b *testing.B) server {
		cluster := path.ServeCluster(b, 3, nodeFlags("--memory=768MiB", fmt.Sprint("--replicas=", replicas))...)
		return site{}.serverOf(b, cluster.Nodes...)
	}, []entrant{e}}
}

// startReplicatedValkey starts a primary and its replica, and waits until the replica follows.
func startReplicatedValkey(b *testing.B) server {
	primary := startValkey(b, site{}, "--repl-diskless-sync-delay", "0")
	host, port, err := net.SplitHostPort(primary.address)
	must(b, err)
	replica := startValkey(b, site{}, "--replicaof", host, port)
	c := valkeyClient{}.dial(b, site{}, primary)
	testutil.Await(b, "Valkey's replica", func() bool {
		info, err := c.Do(b.Context(), c.B().Info().Section("replication").Build()).ToString()
		must(b, err)
		return strings.Contains(info, "state=online")
	})
	primary.pids = append(primary.pids, replica.pids...)
	return primary
}

func BenchmarkReplicas(b *testing.B) {
	var local site
	clusters := []store{clusterStore(testutil.TCP, 1), clusterStore(testutil.TCP, 2), clusterStore(testutil.Shm, 1), clusterStore(testutil.Shm, 2)}
	valkey := store{startReplicatedValkey, []entrant{
		valkeyClient{wait: true}.entrant(local, "Valkey, a connection for each caller"),
		valkeyClient{wait: true, pipelined: true}.entrant(local, "Valkey, auto-pipelining"),
	}}
	compete(b, local, []row{{Op: load.Put, Size: smallSize, Clients: 32, Batch: 1, Shared: true}}, append(clusters, valkey)...)
	compete(b, local, []row{single(load.Put, 8<<20)}, clusters...)
}
