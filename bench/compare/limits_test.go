package compare

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"strings"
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

func memcpy(b *testing.B, size int) *entrant {
	values := array(hugePages(b, workingSet))
	return &entrant{name: "memcpy", connect: func() load.Store { return values }, enters: func(r row) bool { return isSingle(r) && size >= streamFrom }}
}

// Values of streamFrom bytes or more go as a stream, and shorter ones as a ping-pong.
const streamFrom = 64 << 10

// exchangeHeader starts a series of exchanges over bare TCP. The server ends the series with one byte.
type exchangeHeader struct {
	Size, Count int64
	Get         bool
}

func serveBareTCP([]string) error {
	values, err := memory.Anonymous(workingSet)
	if err != nil {
		return err
	}
	clear(values.Bytes)
	l, err := net.Listen("tcp", "127.0.0.1:0")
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
	if o.Size < streamFrom && o.Get {
		move(!server, value[:1])
	}
	move(server == o.Get, value)
	if o.Size < streamFrom && !o.Get {
		move(server, value[:1])
	}
	return err
}

func bareTCP(b *testing.B, server testutil.Node, r row) contestant {
	conn, err := net.Dial("tcp", server.Addr)
	must(b, err)
	b.Cleanup(func() { must(b, conn.Close()) })
	value, o := hugePages(b, r.Size), exchangeHeader{int64(r.Size), int64(min(128<<20/r.Size, 2000)), r.Op == load.Get}
	clear(value)
	return contestant{name: "bare TCP", servers: []int{server.PID()}, round: func(d time.Duration) (result load.Result) {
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

// ucxPerftest has a network namespace to itself, since it listens on every interface.
func ucxPerftest(b *testing.B, size int) {
	test, messages := "ucp_am_bw", 1.0
	if size < streamFrom {
		test, messages = "ucp_am_lat", 2 // which counts both ways
	}
	const script = `ip link set lo up; timeout 60 ucx_perftest >/dev/null & sleep 1; timeout 60 ucx_perftest 127.0.0.1 -f -v -w 10 "$@" && wait`
	command := exec.Command("unshare", "--net", "--map-root-user", "sh", "-c", script, "sh", "-t", test, "-s", fmt.Sprint(size), "-n", fmt.Sprint(min(4<<30/size, 50_000)))
	command.Env = append(os.Environ(), "UCX_TLS=tcp", "UCX_NET_DEVICES=lo", "UCX_TCP_PUT_ENABLE=n", "UCX_TCP_TX_SEG_SIZE=256k", "UCX_TCP_RX_SEG_SIZE=256k")
	output, err := command.CombinedOutput()
	var rate float64
	if err == nil {
		_, err = fmt.Sscan(string(output[strings.LastIndexByte(string(output), ',')+1:]), &rate)
	}
	if err != nil {
		b.Fatalf("ucx_perftest: %v: %s", err, output)
	}
	save(b, row{Table: "perftest", Op: test, Size: size, Clients: 1, Batch: 1, Figures: map[string]figure{"ucx_perftest": {Rate: rate / messages}}})
}
