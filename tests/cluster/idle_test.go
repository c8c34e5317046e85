package cluster

import (
	"fmt"
	"io"
	"testing"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/proto"
)

// sessions returns a condition for [testutil.Cluster.Await]: the nodes have so many sessions in all.
func sessions(want uint32) func(*proto.StatusResponse) bool {
	return func(s *proto.StatusResponse) bool {
		var total uint32
		for _, node := range s.GetNodes() {
			total += node.GetSessions()
		}
		return total == want
	}
}

func TestSessionsOpenOnDemandAndCloseWhenIdle(t *testing.T) {
	outsideVM(t)
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		const timeout = 2 * time.Second
		cluster := path.ServeCluster(t, 3, few, fmt.Sprint("--session-timeout=", timeout))
		first, second := cluster.Nodes[0].Addr, cluster.Nodes[1].Addr
		c := path.Dial(t, first, client.WithIdleTimeout(timeout))
		key := testutil.KeyOn(t, testutil.MapOf(t, first), first, second)
		_, err := c.Put(t.Context(), key, pattern.New(7, 100_000))
		must(t, err)
		if third := testutil.Status(t, cluster.Nodes[2].Addr); third.GetSessions() != 0 {
			t.Fatalf("a node that nobody has used has %d sessions", third.GetSessions())
		}

		// Only the session of an open reader is left, and the reader still works.
		reader, _, err := c.NewReader(t.Context(), key)
		must(t, err)
		cluster.Await(sessions(1))
		value, err := io.ReadAll(reader)
		if pattern.Identify(value) != 7 {
			t.Fatalf("the reader got write %d: %v", pattern.Identify(value), err)
		}
		must(t, reader.Close())
		cluster.Await(sessions(0))

		wantFilled(t, c, fill(t, c, 100))
		must(t, c.Flush(t.Context()))
	}, testutil.SomeOf(realPaths, testutil.Shm)...)
}
