package compare

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"testing"
	"time"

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
	// Across a delay line it only shows what the line does, for which one direction is enough.
	enters := func(r row) bool { return r.isSingle() && (r.Op == load.Get || r.Op == load.Put && at.line == nil) }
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

func bareTCP(b *testing.B, s server, r row) contestant {
	conn, err := net.Dial("tcp", s.address)
	must(b, err)
	b.Cleanup(func() { must(b, conn.Close()) })
	// A series must be short enough for a round, and a stream long enough that its start and end count for little.
	value, o := hugePages(b, r.Size), exchangeHeader{int64(r.Size), 100, r.Op == load.Get}
	if isLarge(r) {
		o.Count = int64(64 << 20 / r.Size)
	}
	clear(value)
	return contestant{name: bareTCPName, servers: s.pids, round: func(d time.Duration) (result load.Result) {
		start := time.Now()
		for ; time.Since(start) < d; result.Operations += o.Count {
			must(b, binary.Write(conn, binary.LittleEndian, o))
			for range o.Count {
				if err := o.exchange(conn, value, false); err != nil {
					b.Fatal(err)
				}
			}
			_, err := conn.Read(value[:1])
			must(b, err)
		}
		result.Rate = float64(result.Operations) / time.Since(start).Seconds()
		return result
	}}
}
