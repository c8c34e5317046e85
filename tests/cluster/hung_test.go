package cluster

import (
	"errors"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
)

// hangOpens makes every open of a file in a folder block, until release is called or the test ends. It registers with
// fanotify to approve each open, and never answers.
func hangOpens(t *testing.T, folder string) (release func()) {
	t.Helper()
	fd, err := unix.FanotifyInit(unix.FAN_CLASS_CONTENT|unix.FAN_CLOEXEC, unix.O_RDONLY)
	if errors.Is(err, unix.EPERM) && os.Getenv("CI") == "" {
		t.Skip("it takes CAP_SYS_ADMIN to hold up another process's files")
	}
	must(t, err)
	watcher := os.NewFile(uintptr(fd), "fanotify")
	release = func() { _ = watcher.Close() }
	t.Cleanup(release)
	must(t, unix.FanotifyMark(fd, unix.FAN_MARK_ADD, unix.FAN_OPEN_PERM|unix.FAN_EVENT_ON_CHILD, unix.AT_FDCWD, folder))
	return release
}

func TestANodeWhoseDiskHangsFailsOverAndComesBack(t *testing.T) {
	cluster := serveDurable(t, "--durability=sync")
	well, sick := cluster.Nodes[0], cluster.Nodes[2]
	c, key := testutil.Shm.Dial(t, well.Addr), testutil.KeyOn(t, testutil.MapOf(t, well.Addr), sick.Addr)
	putFile(t, c, key, 1)

	release := hangOpens(t, cluster.Folder(2)+"/values/0")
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
