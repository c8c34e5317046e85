package cluster

import (
	"testing"

	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/disks"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
)

func TestANodeWhoseDiskHangsFailsOverAndComesBack(t *testing.T) {
	cluster := serveDurable(t, "--durability=sync")
	well, sick := cluster.Nodes[0], cluster.Nodes[2]
	c, key := testutil.Shm.Dial(t, well.Addr), testutil.KeyOn(t, testutil.MapOf(t, well.Addr), sick.Addr)
	putFile(t, c, key, 1)

	release := disks.HangValues(t, cluster.Folder(2))
	putFile(t, c, key, 2)
	testutil.Await(t, "another primary", func() bool {
		m := testutil.MapOf(t, well.Addr)
		return m.Member(m.Partitions[m.PartitionOf(key)].Primary()).Address != sick.Addr
	})

	release()
	cluster.AwaitSettled(3)
	value, _, err := c.Get(t.Context(), key)
	if pattern.Identify(value) != 2 {
		t.Errorf("the key has write %d: %v", pattern.Identify(value), err)
	}
}
