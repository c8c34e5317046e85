package tests

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// expiry returns a session timeout that is short enough to wait for, but too long for a busy machine to hit by chance.
func expiry() time.Duration { return time.Duration(fewerInVM(3, 15)) * time.Second }

func sessions(n uint32) func(*proto.NodeStatus) bool {
	return func(s *proto.NodeStatus) bool { return s.GetSessions() == n }
}

// fill puts values until the node is full. Key i holds write 1000+i.
func fill(t *testing.T, size int, clients ...*client.Client) (count int) {
	t.Helper()
	for ; ; count++ {
		_, err := clients[count%len(clients)].Put(t.Context(), key(count), pattern.New(uint64(1000+count), size))
		if errors.Is(err, kvstore.ErrFull) {
			return count
		}
		must(t, err)
	}
}

func TestAReaderStoppedMidReadNeverSeesReusedMemory(t *testing.T) {
	const size = 64 << 20
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		node := path.Serve(t, "--memory=80MiB")
		c, reader := path.Dial(t, node.Addr), startActor(t, path, node)
		for range 10 {
			must(t, c.DeleteRange(t.Context(), "", ""))
			put(t, c, "k", 1, size)
			reader.Send("get-and-stop", "k", size)
			reader.AwaitFrozen()
			must(t, c.Delete(t.Context(), "k"))
			fill(t, 6<<20, c)
			must(t, c.Delete(t.Context(), key(0)))
			put(t, c, "k", 2, 5<<20)
			reader.Resume()

			got := reader.Line()
			if !slices.Contains([]string{"1", "2", kvstore.ErrNotFound.Error()}, got) {
				t.Fatalf("the reader got %q", got)
			}
			testutil.AwaitStatus(t, node.Addr, testutil.NothingHeld)
			// A two-sided read pins the old value. A one-sided one was caught only if it had to start over.
			if got != "1" || !path.OneSided {
				return
			}
		}
		t.Error("the reader never stopped before the end of its read")
	})
}

func TestAWriterThatOutsleptItsSessionChangesNothing(t *testing.T) {
	const size = 4 << 20
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		node := path.Serve(t, "--memory=16MiB", "--lease=500ms", "--session-timeout="+expiry().String())
		writer := startActor(t, path, node)
		ask(t, writer, "ok", "reserve", "k", size, 1)
		writer.Freeze()
		// The command is queued now, so that on waking the writer starts to write before it knows that its session ended.
		writer.Send("write")
		testutil.AwaitStatus(t, node.Addr, func(s *proto.NodeStatus) bool {
			if path == testutil.Shm {
				return s.GetSessions() == 0 && s.GetPool().GetQuarantinedBytes() == size
			}
			return s.GetSessions() == 0 && testutil.NothingHeld(s)
		})
		c := path.Dial(t, node.Addr)
		count := fill(t, 1<<20, c)
		if reused := count > 12; reused == (path == testutil.Shm) {
			t.Errorf("%d MiB went in; only shm, which cannot be fenced, should keep the reservation", count)
		}

		writer.Resume()
		writer.Line()
		writer.Send("commit")
		if got := writer.Line(); got != kvstore.ErrUnavailable.Error() && got != kvstore.ErrOutcomeUnknown.Error() {
			t.Errorf("the commit gave %q", got)
		}
		ask(t, writer, kvstore.ErrNotFound, "get", "k")
		for i := range count {
			wantValue(t, c, key(i), uint64(1000+i))
		}
		testutil.AwaitStatus(t, node.Addr, testutil.NothingHeld)
	})
}

func TestQuarantineKeepsViewsAndHasACap(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		node := path.Serve(t, "--lease=500ms", "--session-timeout="+expiry().String())
		viewer := startActor(t, path, node)
		ask(t, viewer, "ok", "put", "k", 17<<20, 1)
		ask(t, viewer, "ok", "view", "k")
		viewer.Freeze()
		testutil.AwaitStatus(t, node.Addr, func(s *proto.NodeStatus) bool { return s.GetPool().GetQuarantinedBytes() > 0 })
		if status, err := output(t, "status", "--addr", node.Addr); !strings.Contains(status, fmt.Sprintf("17 MiB quarantined for process %d of", viewer.PID())) {
			t.Errorf("the status does not name the owner, or %v:\n%s", err, status)
		}

		c := path.Dial(t, node.Addr)
		wantValue(t, c, "k", 1)
		must(t, c.Delete(t.Context(), "k"))
		if _, err := c.Reserve(t.Context(), "r", 1<<20); !errors.Is(err, kvstore.ErrFull) || !strings.Contains(fmt.Sprint(err), "quarantined") {
			t.Errorf("a reservation past the cap gave %v", err)
		}
		fill(t, 1<<20, testutil.GRPC.Dial(t, node.Addr))
		viewer.Resume()
		ask(t, viewer, 1, "look")
		viewer.Kill()
		testutil.AwaitStatus(t, node.Addr, testutil.NothingHeld)
		put(t, c, "r", 2, 16<<20)
	}, testutil.Shm)
}

func TestOneViewOfAnEndedSessionKeepsOnlyItsOwnValue(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		quarantined := func(size uint64) func(*proto.NodeStatus) bool {
			return func(s *proto.NodeStatus) bool { return s.GetPool().GetQuarantinedBytes() == size }
		}
		node := path.Serve(t, "--lease=500ms", "--session-timeout="+expiry().String())
		viewer := startActor(t, path, node)
		ask(t, viewer, "ok", "put", "k", 1000, 1)
		ask(t, viewer, "ok", "view", "k")
		ask(t, viewer, "ok", "reserve", "r", 1<<20, 2)
		viewer.Freeze()
		testutil.AwaitStatus(t, node.Addr, quarantined(1000+1<<20))
		viewer.Resume()
		viewer.Send("commit")
		viewer.Line()
		testutil.AwaitStatus(t, node.Addr, quarantined(1000))
		ask(t, viewer, 1, "look")
	}, testutil.Shm)
}
