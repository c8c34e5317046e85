package compare

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"os/user"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/bradfitz/gomemcache/memcache"

	"github.com/remotedram/remotedram/internal/cli/load"
	"github.com/remotedram/remotedram/internal/testutil"
)

// maxCallers is the most callers in any row.
const maxCallers = 256

// startMemcached starts a server on "tcp" or "unix". One server cannot listen on both.
func startMemcached(b *testing.B, at site, network string, threads int) server {
	self, err := user.Current()
	must(b, err)
	// -R lets a connection run a whole batch before the server turns to the next one.
	command := []string{
		"memcached", "-u", self.Username, "-m", "2048", "-I", "128m", "-U", "0", "-c", "4096", "-R", "1000", "-t", strconv.Itoa(threads),
	}
	if network == "unix" {
		socket := filepath.Join(testutil.ShortTempDir(b), "socket")
		s := startPeer(b, at, network, socket, append(command, "-s", socket)...)
		s.socket = socket
		return s
	}
	port := freePort(b)
	return startPeer(b, at, network, net.JoinHostPort(at.ip(), port), append(command, "-l", at.ip(), "-p", port)...)
}

func memcachedStores(at site) []store {
	start := func(network string, threads int) func(*testing.B) server {
		return func(b *testing.B) server { return startMemcached(b, at, network, threads) }
	}
	direct := func(name string) entrant { return entrant{name: name, connect: connectDirectly, enters: isUnshared} }
	// Across a delay line, gomemcache enters only the large puts, in which it can be the faster client.
	library := func(name string) entrant {
		return entrant{name: name + ", gomemcache", connect: connectGomemcache, enters: func(r row) bool {
			return r.Batch == 1 && (at.line == nil || isLarge(r) && r.Op == load.Put)
		}}
	}
	const one, two, four = "memcached, 1 thread", "memcached, 2 threads", "memcached, 4 threads"
	return []store{
		{start("tcp", 1), []entrant{direct(one).in(isSmallCrowd)}},
		{start("tcp", 2), []entrant{direct(two), library(two)}},
		{start("tcp", 4), []entrant{direct(four).in(isSmallCrowd), library(four).in(isShared)}},
		{start("unix", 2), []entrant{direct("memcached, Unix socket").in(at.comparesOnOneHost)}},
	}
}

func connectGomemcache(b *testing.B, s server) func() load.Store {
	c := memcache.New(s.address)
	c.Timeout, c.MaxIdleConns = testutil.Patience, maxCallers
	b.Cleanup(func() { must(b, c.Close()) })
	return func() load.Store { return gomemcacheStore{c} }
}

// gomemcacheStore makes a call for each key, so it enters no row of batches.
type gomemcacheStore struct{ client *memcache.Client }

func (s gomemcacheStore) Put(_ context.Context, call *load.Call) (err error) {
	for i := 0; i < len(call.Keys) && err == nil; i++ {
		err = s.client.Set(&memcache.Item{Key: call.Keys[i], Value: call.Values[i]})
	}
	return err
}

func (s gomemcacheStore) Get(_ context.Context, call *load.Call) error {
	for i, key := range call.Keys {
		item, err := s.client.Get(key)
		if err != nil {
			return err
		}
		call.Values[i] = item.Value
	}
	return nil
}

// directStore speaks memcached's text protocol itself. It does two things that the server can do and gomemcache cannot:
// it sends a batch of puts in one round trip, and it reads values into the caller's buffer.
type directStore struct {
	// The writer keeps its first error, and Flush returns it.
	*bufio.ReadWriter
}

func connectDirectly(b *testing.B, s server) func() load.Store {
	network := "tcp"
	if s.socket != "" {
		network = "unix"
	}
	return func() load.Store {
		conn, err := net.Dial(network, s.address)
		must(b, err)
		b.Cleanup(func() { must(b, conn.Close()) })
		// The buffers fit a batch of small values, and most of a large value bypasses them.
		const size = 16 << 10
		return directStore{bufio.NewReadWriter(bufio.NewReaderSize(conn, size), bufio.NewWriterSize(conn, size))}
	}
}

// Put uses quiet meta commands, which answer only if they fail. The server answers the final no-op after all of them.
func (s directStore) Put(_ context.Context, call *load.Call) error {
	for i, key := range call.Keys {
		header := append(append(append(s.AvailableBuffer(), "ms "...), key...), ' ')
		_, _ = s.Write(append(strconv.AppendInt(header, int64(len(call.Values[i])), 10), " q\r\n"...))
		_, _ = s.Write(call.Values[i])
		_, _ = s.WriteString("\r\n")
	}
	_, _ = s.WriteString("mn\r\n")
	if err := s.Flush(); err != nil {
		return err
	}
	return s.expect("MN\r\n")
}

func (s directStore) Get(_ context.Context, call *load.Call) error {
	_, _ = s.WriteString("get")
	for _, key := range call.Keys {
		_ = s.WriteByte(' ')
		_, _ = s.WriteString(key)
	}
	_, _ = s.WriteString("\r\n")
	if err := s.Flush(); err != nil {
		return err
	}
	for _, value := range call.Values {
		if err := s.readValue(value); err != nil {
			return err
		}
	}
	return s.expect("END\r\n")
}

// readValue reads the next item of an answer, which must be as long as value.
func (s directStore) readValue(value []byte) error {
	line, err := s.ReadSlice('\n')
	if err != nil {
		return err
	}
	length, err := strconv.Atoi(string(bytes.TrimSpace(line[bytes.LastIndexByte(line, ' ')+1:])))
	if err != nil || length != len(value) || !bytes.HasPrefix(line, []byte("VALUE ")) {
		return fmt.Errorf("memcached said %q, want a value of %d bytes", line, len(value))
	}
	if _, err := io.ReadFull(s, value); err != nil {
		return err
	}
	return s.expect("\r\n")
}

func (s directStore) expect(want string) error {
	line, err := s.ReadSlice('\n')
	if err == nil && string(line) != want {
		return fmt.Errorf("memcached said %q, want %q", line, want)
	}
	return err
}
