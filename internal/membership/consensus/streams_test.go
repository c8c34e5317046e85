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

func TestAFormerLeaderKeepsNoStreams(t *testing.T) {
	runGroup(t, 3, func(conn net.Conn) net.Conn { return conn }, func(t *testing.T, g *testGroup) {
		dialedBy := func(server *Group) (count int) {
			for range server.streams.dialed.Range {
				count++
			}
			return count
		}
		version, former := g.advance(1), g.leader()
		must(t, former.raft.LeadershipTransfer().Error())
		time.Sleep(time.Minute)
		if dialedBy(former) != 0 || dialedBy(g.leader()) == 0 {
			t.Errorf("the former leader has %d streams, and the new one %d", dialedBy(former), dialedBy(g.leader()))
		}
		if g.advance(1) <= version {
			t.Error("the group has committed nothing since")
		}
	})
}
