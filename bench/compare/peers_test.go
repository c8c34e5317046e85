package compare

import (
	"context"
	"io"
	"net"
	"os/exec"
	"os/user"
	"path/filepath"
	"testing"

	"github.com/bradfitz/gomemcache/memcache"
	"github.com/valkey-io/valkey-go"

	"github.com/remotedram/remotedram/internal/cli/load"
	"github.com/remotedram/remotedram/internal/testutil"
)

func freeAddress(b *testing.B) (address, port string) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	must(b, err)
	must(b, l.Close())
	_, port, _ = net.SplitHostPort(l.Addr().String())
	return l.Addr().String(), port
}

func startPeer(b *testing.B, network, address string, command ...string) []int {
	server := testutil.Spawn(b, exec.Command(command[0], command[1:]...))
	testutil.Await(b, command[0], func() bool {
		conn, err := net.Dial(network, address)
		return err == nil && conn.Close() == nil
	})
	return []int{server.PID()}
}

func valkeyEntrants(b *testing.B) (entrants []*entrant) {
	socket := filepath.Join(testutil.ShortTempDir(b), "socket")
	address, port := freeAddress(b)
	server := startPeer(b, "unix", socket, "valkey-server", "--bind", "127.0.0.1", "--port", port, "--unixsocket", socket,
		"--save", "", "--appendonly", "no", "--loglevel", "warning", "--latency-tracking", "no")
	for name, url := range map[string]string{"unix": "unix://" + socket, "tcp": "redis://" + address} {
		connect := func(multiKey bool) func() load.Store {
			return func() load.Store {
				option := valkey.MustParseURL(url)
				option.DisableCache, option.ForceSingleClient, option.PipelineMultiplex = true, true, -1
				// Each client has one caller, for which this is the faster way.
				option.DisableAutoPipelining = true
				c, err := valkey.NewClient(option)
				must(b, err)
				b.Cleanup(c.Close)
				return &valkeyStore{Client: c, multiKey: multiKey}
			}
		}
		entrants = append(entrants, &entrant{name: "Valkey, " + name, servers: server, connect: connect(false)},
			&entrant{name: "Valkey MGET/MSET, " + name, servers: server, connect: connect(true), enters: func(r row) bool { return r.Batch > 1 }})
	}
	return entrants
}

// valkeyStore sends a batch as a pipeline, or with multiKey as one command.
type valkeyStore struct {
	valkey.Client
	multiKey bool
	commands valkey.Commands
}

func (s *valkeyStore) Put(ctx context.Context, call *load.Call) error {
	if len(call.Keys) == 1 {
		return s.Do(ctx, s.B().Set().Key(call.Keys[0]).Value(valkey.BinaryString(call.Values[0])).Build()).Error()
	}
	if s.multiKey {
		command := s.B().Mset().KeyValue()
		for i, key := range call.Keys {
			command = command.KeyValue(key, valkey.BinaryString(call.Values[i]))
		}
		return s.Do(ctx, command.Build()).Error()
	}
	s.commands = s.commands[:0]
	for i, key := range call.Keys {
		s.commands = append(s.commands, s.B().Set().Key(key).Value(valkey.BinaryString(call.Values[i])).Build())
	}
	for _, result := range s.DoMulti(ctx, s.commands...) {
		if err := result.Error(); err != nil {
			return err
		}
	}
	return nil
}

func (s *valkeyStore) Get(ctx context.Context, call *load.Call) (err error) {
	if len(call.Keys) == 1 {
		// A stream lands in the caller's buffer, as our gets do.
		stream, into := s.DoStream(ctx, s.B().Get().Key(call.Keys[0]).Build()), &filler{buffer: call.Values[0]}
		_, err = stream.WriteTo(into)
		call.Values[0] = into.buffer[:into.n]
		return err
	}
	if s.multiKey {
		values, err := s.Do(ctx, s.B().Mget().Key(call.Keys...).Build()).ToArray()
		for i := 0; i < len(values) && err == nil; i++ {
			call.Values[i], err = values[i].AsBytes()
		}
		return err
	}
	s.commands = s.commands[:0]
	for _, key := range call.Keys {
		s.commands = append(s.commands, s.B().Get().Key(key).Build())
	}
	for i, result := range s.DoMulti(ctx, s.commands...) {
		call.Values[i], err = result.AsBytes()
		if err != nil {
			return err
		}
	}
	return nil
}

// One memcached serves either kind of socket, but not both.
func memcachedEntrants(b *testing.B) (entrants []*entrant) {
	self, err := user.Current()
	must(b, err)
	socket := filepath.Join(testutil.ShortTempDir(b), "socket")
	address, port := freeAddress(b)
	for network, listen := range map[string][]string{"unix": {socket, "-s", socket}, "tcp": {address, "-l", "127.0.0.1", "-p", port}} {
		command := append([]string{"memcached", "-u", self.Username, "-m", "2048", "-I", "128m", "-t", "2", "-U", "0"}, listen[1:]...)
		entrants = append(entrants, &entrant{name: "memcached, " + network, servers: startPeer(b, network, listen[0], command...), connect: func() load.Store {
			c := memcache.New(listen[0])
			c.Timeout = testutil.Patience
			b.Cleanup(func() { must(b, c.Close()) })
			return memcachedStore{c}
		}})
	}
	return entrants
}

type memcachedStore struct{ client *memcache.Client }

// The client has no batch of puts.
func (s memcachedStore) Put(_ context.Context, call *load.Call) (err error) {
	for i := 0; i < len(call.Keys) && err == nil; i++ {
		err = s.client.Set(&memcache.Item{Key: call.Keys[i], Value: call.Values[i]})
	}
	return err
}

func (s memcachedStore) Get(_ context.Context, call *load.Call) error {
	if len(call.Keys) == 1 {
		item, err := s.client.Get(call.Keys[0])
		if err == nil {
			call.Values[0] = item.Value
		}
		return err
	}
	items, err := s.client.GetMulti(call.Keys)
	for i, key := range call.Keys {
		call.Values[i] = nil
		if items[key] != nil {
			call.Values[i] = items[key].Value
		}
	}
	return err
}

// filler takes a stream with no copy in between.
type filler struct {
	buffer []byte
	n      int
}

func (f *filler) Write(p []byte) (int, error) {
	n := copy(f.buffer[f.n:], p)
	f.n += n
	return n, nil
}

func (f *filler) ReadFrom(r io.Reader) (int64, error) {
	n, err := io.ReadFull(r, f.buffer[f.n:])
	f.n += n
	return int64(n), err
}
