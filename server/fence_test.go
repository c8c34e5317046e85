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
func TestAnEndedSessionWritesNothing(t *testing.T) {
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
			t.Error("a write of the ended session succeeded")
		}
		if value, _, err := c.Get(t.Context(), "next"); pattern.Identify(value) != 2 {
			t.Errorf("the new value has changed, or %v", err)
		}
	}, testutil.Emulated, testutil.RDMA)
}

// On some transports the read itself still works, because the rkey lives on.
func TestAnEndedSessionsReadOfPinnedMemoryFails(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		node := path.Start(t, server.Config{Memory: 2 << 20})
		s := open(t, node.Addr())
		conn, closeConn := attach(t, path, s)
		defer closeConn()
		held := []transport.Piece{{Addr: reserve(t, conn, 100).Addr, Buf: make([]byte, 100), Handle: 1}}
		must(t, conn.Memory().Read(t.Context(), held))
		s.Close()
		testutil.AwaitStatus(t, node.Addr(), testutil.NothingHeld)
		// The next session gets the same word.
		path.Dial(t, node.Addr())
		testutil.WantError(t, conn.Memory().Read(t.Context(), held), transport.ErrPeerGone)
	}, testutil.RDMA)
}

func TestAWriteOutsideTheSessionsReservationEndsTheSession(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		node := path.Start(t, server.Config{Memory: 2 << 20})
		for name, change := range map[string]func(*transport.Piece){
			"another handle": func(p *transport.Piece) { p.Handle = 2 },
			"before":         func(p *transport.Piece) { p.Addr-- },
			"after":          func(p *transport.Piece) { p.Addr += 4096 },
		} {
			s := open(t, node.Addr())
			conn, closeConn := attach(t, path, s)
			piece := transport.Piece{Addr: reserve(t, conn, 100).Addr, Buf: make([]byte, 100), Handle: 1}
			change(&piece)
			// Only a real client would learn from its gRPC stream that the session has ended.
			ctx, cancel := context.WithCancel(t.Context())
			context.AfterFunc(s.Alive, cancel)
			if conn.Memory().Write(ctx, []transport.Piece{piece}) == nil {
				t.Errorf("a write to %s succeeded", name)
			}
			cancel()
			closeConn()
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
