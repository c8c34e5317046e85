package port

import (
	"context"
	"errors"
	"net"
	"testing"
	"testing/synctest"
	"time"
)

type closable struct {
	net.Conn
	closed bool
}

func (c *closable) Close() error {
	c.closed = true
	return nil
}

func TestAFullLobbyClosesOnlyTheLongestIdle(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLobby(4)
		var node, session, busy, newcomer, older, newer closable
		l.enter(t.Context(), &node).Exempt()
		l.enter(t.Context(), &session).BeginSession()
		l.enter(t.Context(), &busy).BeginCall()
		l.enter(t.Context(), &newcomer)
		for _, conn := range []*closable{&older, &newer} {
			done := l.enter(t.Context(), conn).BeginCall()
			done()
		}
		began := time.Now()
		l.enter(t.Context(), new(closable))
		if !older.closed || node.closed || session.closed || busy.closed || newcomer.closed || newer.closed || time.Since(began) != lobbyGrace {
			t.Errorf("after %v it has closed %v", time.Since(began), []closable{node, session, busy, newcomer, older, newer})
		}
		l.enter(t.Context(), new(closable))
		l.enter(t.Context(), new(closable))
		if !newer.closed || !newcomer.closed || time.Since(began) != newcomerGrace {
			t.Errorf("after %v it has closed %v", time.Since(began), []closable{newcomer, newer})
		}
	})
}

func TestALobbyFullOfCallsHasNewcomersWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLobby(1)
		first := l.enter(t.Context(), new(closable))
		first.BeginCall()
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		var second closable
		if l.enter(ctx, &second) != nil || !second.closed {
			t.Error("a connection got into a full lobby, or was left open")
		}
		time.AfterFunc(time.Millisecond, func() { _ = first.Close() })
		if l.enter(t.Context(), new(closable)) == nil {
			t.Error("a closed connection kept its place")
		}
	})
}

func TestAConnectionIsChargedAndRefundedOnce(t *testing.T) {
	l := NewLobby(1)
	s := l.enter(t.Context(), new(closable))
	full := errors.New("full")
	err := s.Promote(func() (func(), error) { return nil, full })
	if !errors.Is(err, full) || l.taken != 1 {
		t.Errorf("a failed charge gave %v, and left %d in the lobby", err, l.taken)
	}
	var charges, refunds int
	for range 2 {
		_ = s.Promote(func() (func(), error) {
			charges++
			return func() { refunds++ }, nil
		})
	}
	_, _ = s.Close(), s.Close()
	if charges != 1 || refunds != 1 || l.taken != 0 {
		t.Errorf("there were %d charges and %d refunds, and %d are in the lobby", charges, refunds, l.taken)
	}
}
