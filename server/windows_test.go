package server_test

import (
	"testing"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/server"
)

func TestAWindowLastsUntilItsLastHandleIsReleased(t *testing.T) {
	const size = 1 << 20
	node := testutil.Shm.Start(t, server.Config{Memory: 4 << 20})
	join := func(want byte) (*client.Reservation, []byte) {
		t.Helper()
		r, err := testutil.Shm.Dial(t, node.Addr()).Reserve(t.Context(), "w", size, request.Window)
		must(t, err)
		shared, err := r.Bytes()
		must(t, err)
		if shared[size-1] != want {
			t.Errorf("the window has %d, want %d", shared[size-1], want)
		}
		return r, shared
	}
	first, shared := join(0)
	shared[size-1] = 7
	second, _ := join(7)
	first.Abort()
	third, _ := join(7)
	_, err := testutil.Shm.Dial(t, node.Addr()).Reserve(t.Context(), "w", size+1, request.Window)
	testutil.WantError(t, err, kvstore.ErrConflict)
	second.Abort()
	third.Abort()
	testutil.AwaitStatus(t, node.Addr(), testutil.NothingHeld)
	fresh, _ := join(0)
	fresh.Abort()
}

func TestASessionWithoutSharedMemoryGetsNoWindow(t *testing.T) {
	s := startSecured(t, testutil.GRPC, server.Config{})
	conn, closeConn := attach(t, testutil.GRPC, s.open(t, "own"))
	defer closeConn()
	send(t, conn, request.Append(nil, &request.Attach{Name: "ours/w", Handle: 1, Size: 4096}, compat.Max))
	frame, err := conn.Receive(t.Context(), 0)
	must(t, err)
	var reply request.Reply
	_, err = reply.Decode(frame, compat.Max)
	must(t, err)
	testutil.WantError(t, reply.Err, kvstore.ErrDenied)
}
