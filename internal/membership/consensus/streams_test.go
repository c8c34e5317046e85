package consensus

import (
	"net"
	"sync/atomic"
	"testing"
	"time"
)

type counted struct {
	net.Conn
	open   *atomic.Int32
	closed atomic.Bool
}

func (c *counted) Close() error {
	if !c.closed.Swap(true) {
		c.open.Add(-1)
	}
	return c.Conn.Close()
}

func TestStreamsToAFormerVoterAreClosed(t *testing.T) {
	var open atomic.Int32
	count := func(conn net.Conn) net.Conn {
		open.Add(1)
		return &counted{Conn: conn, open: &open}
	}
	runGroup(t, 2, count, func(t *testing.T, g *testGroup) {
		time.Sleep(time.Minute)
		if open.Load() == 0 {
			t.Error("there is no stream to a voter")
		}
		must(t, g.leader().RemoveVoter(2))
		time.Sleep(time.Minute)
		if open.Load() != 0 {
			t.Errorf("%d streams are still open", open.Load())
		}
	})
}
