package server_test

import (
	"context"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/server"
)

// The client would notice its session's end and stop writing. This one does not.
func TestAnEndedSessionsRkeyWritesNothing(t *testing.T) {
	const size = 1 << 20
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		node := path.Start(t, server.Config{Memory: 2 << 20})
		s := open(t, node.Addr())
		conn, closeConn := attach(t, path, s)
		defer closeConn()
		late := []transport.Piece{{Addr: reserve(t, conn, size).Addr, Buf: pattern.New(1, size), Handle: 1}}
		must(t, conn.Memory().Write(t.Context(), late))
		s.Close()
		testutil.AwaitStatus(t, node.Addr(), testutil.NothingHeld)

		// The node has room for one such value, so this one lies where the reservation did.
		c := path.Dial(t, node.Addr())
		_, err := c.Put(t.Context(), "next", pattern.New(2, size))
		must(t, err)
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
		defer cancel()
		if conn.Memory().Write(ctx, late) == nil {
			t.Error("a write with the old rkey succeeded")
		}
		if value, _, err := c.Get(t.Context(), "next"); pattern.Identify(value) != 2 {
			t.Errorf("the new value has changed, or %v", err)
		}
	}, testutil.Emulated, testutil.RDMA)
}

func TestATwoSidedSessionGetsNoRkeys(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		s := open(t, path.Start(t, server.Config{Memory: 2 << 20}).Addr())
		conn, closeConn := attach(t, path, s)
		defer closeConn()
		if modes := s.Info.GetUcxModes(); len(modes) != 1 || conn.Memory() != nil {
			t.Errorf("a node with no RDMA device offers %v", modes)
		}
	}, testutil.UCXOverTCP)
}
