package compare

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/cli/load"
	"github.com/remotedram/remotedram/internal/testutil"
)

// array is a store with no index, whose only cost is the copy.
type array []byte

func (a array) Put(_ context.Context, call *load.Call) error {
	for i, value := range call.Values {
		copy(a[call.Numbers[i]*len(value):], value)
	}
	return nil
}

func (a array) Get(_ context.Context, call *load.Call) error {
	for i, value := range call.Values {
		copy(value, a[call.Numbers[i]*len(value):])
	}
	return nil
}

func memcpyStore() store {
	var values array
	start := func(b *testing.B) server {
		values = hugePages(b, workingSet)
		return server{}
	}
	connect := func(*testing.B, server) func() load.Store { return func() load.Store { return values } }
	return store{start, []entrant{{name: "memcpy", connect: connect, enters: func(r row) bool { return r.isSingle() && isLarge(r) }}}}
}

func bareTCPStore(at site) store {
	start := func(b *testing.B) server {
		helper := testutil.Ready(at.spawn(b, helperCommand(b, "bare-tcp", at.ip())))
		return server{address: helper.Addr, pids: []int{helper.PID()}}
	}
	enters := func(r row) bool {
		if at.line != nil {
			// Here it only shows what the line does, for which one direction is enough.
			return r.isSingle() && r.Op == load.Get
		}
		return r.Op != load.Mixed && (r.isSingle() || r.Clients > 1 && !r.Shared && !isLarge(r))
	}
	return store{start, []entrant{{name: bareTCPName, enters: enters, baseline: bareTCP}}}
}

const bareTCPName = "bare TCP"

// exchangeHeader starts a series of exchanges over bare TCP. The server ends the series with one byte. Large values
// go as a stream, and others as a ping-pong.
type exchangeHeader struct {
	Size, Count int64
	Get         bool
}

// serveBareTCP takes the IP address to listen on.
func serveBareTCP(args []string) error {
	values, err := memory.Anonymous(workingSet)
	if err != nil {
		return err
	}
	clear(values.Bytes)
	l, err := net.Listen("tcp", args[0]+":0")
	if err != nil {
		return err
	}
	fmt.Println("ready", l.Addr())
	for {
		conn, err := l.Accept()
		if err != nil {
			return err
		}
		go func() {
			for o := new(exchangeHeader); binary.Read(conn, binary.LittleEndian, o) == nil; _, _ = conn.Write([]byte{0}) {
				for range o.Count {
					_ = o.exchange(conn, values.Bytes[rand.Int64N(workingSet/o.Size)*o.Size:][:o.Size], true) // the client reports it
				}
			}
		}()
	}
}

func (o *exchangeHeader) exchange(conn net.Conn, value []byte, server bool) (err error) {
	move := func(send bool, p []byte) {
		if err == nil && send {
			_, err = conn.Write(p)
		} else if err == nil {
			_, err = io.ReadFull(conn, p)
		}
	}
	if o.Size < largeFrom && o.Get {
		move(!server, value[:1])
	}
	move(server == o.Get, value)
	if o.Size < largeFrom && !o.Get {
		move(server, value[:1])
	}
	return err
}

// series runs one series of exchanges as the client.
func (o *exchangeHeader) series(conn net.Conn, value []byte) error {
	err := binary.Write(conn, binary.LittleEndian, o)
	for i := int64(0); i < o.Count && err == nil; i++ {
		err = o.exchange(conn, value, false)
	}
	if err == nil {
		_, err = conn.Read(value[:1])
	}
	return err
}

func bareTCP(b *testing.B, s server, r row) contestant {
	conns := make([]net.Conn, r.Clients)
	for i := range conns {
		conn, err := net.Dial("tcp", s.address)
		must(b, err)
		b.Cleanup(func() { must(b, conn.Close()) })
		conns[i] = conn
	}
	// A series must be short enough for a round, and a stream long enough that its start and end count for little.
	values, o := hugePages(b, r.Clients*r.Size), exchangeHeader{int64(r.Size), 100, r.Op == load.Get}
	if isLarge(r) {
		o.Count = int64(64 << 20 / r.Size)
	}
	clear(values)
	return contestant{name: bareTCPName, servers: s.pids, round: func(d time.Duration) load.Result {
		var exchanges atomic.Int64
		var clients errgroup.Group
		start := time.Now()
		for i, conn := range conns {
			clients.Go(func() (err error) {
				for err == nil && time.Since(start) < d {
					err = o.series(conn, values[i*r.Size:][:r.Size])
					exchanges.Add(o.Count)
				}
				return err
			})
		}
		must(b, clients.Wait())
		return load.Result{Operations: exchanges.Load(), Rate: float64(exchanges.Load()) / time.Since(start).Seconds()}
	}}
}
