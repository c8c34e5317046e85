package server_test

import (
	"testing"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/plan"
	"github.com/remotedram/remotedram/internal/testbed"
	"github.com/remotedram/remotedram/internal/wire"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/server"
)

func TestAWindowLastsUntilItsLastHolderHasGone(t *testing.T) {
	const size = 1 << 20
	node := testbed.Shm.Start(t, server.Config{Memory: 4 << 20})
	join := func(want byte) (*client.Reservation, []byte) {
		t.Helper()
		r, err := testbed.Shm.Dial(t, node.Addr()).Reserve(t.Context(), "w", size, plan.Window)
		must(t, err)
		shared, err := r.Bytes()
		if must(t, err); shared[size-1] != want {
			t.Errorf("the window has %d, want %d", shared[size-1], want)
		}
		return r, shared
	}
	first, shared := join(0)
	shared[size-1] = 7
	second, _ := join(7)
	first.Abort()
	third, _ := join(7)
	_, err := testbed.Shm.Dial(t, node.Addr()).Reserve(t.Context(), "w", size+1, plan.Window)
	testbed.WantError(t, err, kvstore.ErrConflict)
	second.Abort()
	third.Abort()
	testbed.AwaitStatus(t, node.Addr(), testbed.NothingHeld)
	fresh, _ := join(0)
	fresh.Abort()
}

func TestASessionWithoutSharedMemoryGetsNoWindow(t *testing.T) {
	s := startSecured(t, testbed.GRPC, server.Config{})
	conn, closeConn := attach(t, testbed.GRPC, s.open(t, "own"))
	defer closeConn()
	send(t, conn, (&wire.Request{Op: wire.OpAttach, Key: "ours/w", Handle: 1, Size: 4096}).Append(nil))
	frame, err := conn.Receive(t.Context(), 0)
	must(t, err)
	var reply wire.Reply
	_, err = reply.Decode(frame)
	must(t, err)
	testbed.WantError(t, reply.Err, kvstore.ErrDenied)
}
