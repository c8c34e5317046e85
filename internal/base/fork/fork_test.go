package fork

import (
	"net"
	"testing"
)

// racingGuard forks just before each of the first sockets is reported.
type racingGuard struct {
	noGuard
	races, forks, sockets uint64
}

func (g *racingGuard) Forks() uint64 { return g.forks }

func (g *racingGuard) CloseInChild(int) {
	g.sockets++
	g.forks = min(g.sockets, g.races)
}

func TestASocketThatAChildMayHaveIsNotUsed(t *testing.T) {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	defer SetGuard(noGuard{})
	for races, want := range map[uint64]uint64{0: 1, 3: 4, 1000: maxDials} {
		g := &racingGuard{races: races}
		SetGuard(g)
		conn, err := Dial(t.Context(), "tcp", listener.Addr().String())
		if err != nil {
			t.Fatal(err)
		}
		_ = conn.Close()
		if g.sockets != want {
			t.Errorf("with %d forks, Dial made %d sockets; want %d", races, g.sockets, want)
		}
	}
}
