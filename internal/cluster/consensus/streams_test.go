package consensus

import (
	"context"
	"net"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/remotedram/remotedram/internal/partition"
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
	synctest.Test(t, func(t *testing.T) {
		must := func(err error) {
			t.Helper()
			if err != nil {
				t.Fatal(err)
			}
		}
		follower, err := Start(Config{ID: 2, Address: "follower", Lease: time.Second, Dial: func(context.Context, string) (net.Conn, error) {
			return nil, net.ErrClosed
		}}, false)
		must(err)
		var open atomic.Int32
		leader, err := Start(Config{ID: 1, Address: "leader", Lease: time.Second, Dial: func(context.Context, string) (net.Conn, error) {
			near, far := net.Pipe()
			open.Add(1)
			go follower.Accept(far)
			return &counted{Conn: near, open: &open}, nil
		}}, true)
		must(err)
		<-leader.Elected()
		must(leader.Add(&partition.Member{ID: 2, Address: "follower"}))
		if time.Sleep(time.Minute); open.Load() == 0 {
			t.Error("there is no stream to a voter")
		}
		must(leader.Remove(2))
		if time.Sleep(time.Minute); open.Load() != 0 {
			t.Errorf("%d streams are still open", open.Load())
		}
		leader.Close()
		follower.Close()
		time.Sleep(time.Minute)
	})
}
