package compare

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"path/filepath"
	"testing"

	"github.com/valkey-io/valkey-go"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/cli/load"
	"github.com/remotedram/remotedram/internal/testutil"
)

func startValkey(b *testing.B, at site, flags ...string) server {
	folder, port := testutil.ShortTempDir(b), freePort(b)
	socket := filepath.Join(folder, "socket")
	command := []string{
		"valkey-server", "--bind", at.ip(), "--protected-mode", "no", "--unixsocket", socket, "--dir", folder,
		"--save", "", "--appendonly", "no", "--loglevel", "warning", "--latency-tracking", "no",
	}
	if at.secrets == nil {
		command = append(command, "--port", port)
	} else {
		// The version and the cipher are those that two Go programs agree on, given a CPU with AES instructions.
		command = append(command, "--port", "0", "--tls-port", port, "--tls-auth-clients", "no",
			"--tls-cert-file", at.secrets.Path(auth.NodeCertFile), "--tls-key-file", at.secrets.Path(auth.NodeKeyFile),
			"--tls-protocols", "TLSv1.3", "--tls-ciphersuites", tls.CipherSuiteName(tls.TLS_AES_128_GCM_SHA256))
	}
	s := startPeer(b, at, "tcp", net.JoinHostPort(at.ip(), port), append(command, flags...)...)
	// Valkey listens on its port before it does on the socket.
	awaitListener(b, "unix", socket)
	s.socket = socket
	return s
}

// valkeyClient is a configuration of valkey-go.
type valkeyClient struct {
	unix bool
	// pipelined makes the callers share one connection, by auto-pipelining. Otherwise each call takes a connection for
	// itself, which is faster for a lone caller.
	pipelined bool
	// wait follows each put with WAIT, in the same round trip.
	wait bool
}

func (v valkeyClient) dial(b *testing.B, at site, s server) valkey.Client {
	url := "redis://" + s.address
	if v.unix {
		url = "unix://" + s.socket
	}
	option := valkey.MustParseURL(url)
	option.DisableCache, option.ForceSingleClient, option.PipelineMultiplex = true, true, -1
	option.DisableAutoPipelining = !v.pipelined
	if at.secrets != nil {
		option.TLSConfig = testutil.StandardTLS(b, at.credentials())
	}
	c, err := valkey.NewClient(option)
	must(b, err)
	b.Cleanup(c.Close)
	return c
}

func (v valkeyClient) entrant(at site, name string) entrant {
	return entrant{name: name, connect: func(b *testing.B, s server) func() load.Store {
		c := v.dial(b, at, s)
		return func() load.Store { return valkeyStore{c, v} }
	}}
}

func valkeyStores(at site) []store {
	start := func(threads string) func(*testing.B) server {
		return func(b *testing.B) server { return startValkey(b, at, "--io-threads", threads) }
	}
	return []store{
		{start("1"), []entrant{
			valkeyClient{}.entrant(at, "Valkey").in(isUnshared),
			valkeyClient{pipelined: true}.entrant(at, "Valkey, auto-pipelining").in(isShared),
			valkeyClient{unix: true}.entrant(at, "Valkey, Unix socket").in(at.comparesOnOneHost),
		}},
		{start("2"), []entrant{
			valkeyClient{}.entrant(at, "Valkey, 2 I/O threads").in(isUnshared).in(isSmallCrowd),
			valkeyClient{pipelined: true}.entrant(at, "Valkey, 2 I/O threads, auto-pipelining").in(isShared),
		}},
	}
}

// valkeyStore sends a batch as MGET or MSET, which is faster than a pipeline. It ignores its caller's context, since
// valkey-go is faster with one that cannot be cancelled.
type valkeyStore struct {
	valkey.Client
	config valkeyClient
}

func (s valkeyStore) write(call *load.Call) valkey.Completed {
	if len(call.Keys) == 1 {
		return s.B().Set().Key(call.Keys[0]).Value(valkey.BinaryString(call.Values[0])).Build()
	}
	command := s.B().Mset().KeyValue()
	for i, key := range call.Keys {
		command = command.KeyValue(key, valkey.BinaryString(call.Values[i]))
	}
	return command.Build()
}

func (s valkeyStore) Put(_ context.Context, call *load.Call) error {
	if !s.config.wait {
		return s.Do(context.Background(), s.write(call)).Error()
	}
	wait := s.B().Wait().Numreplicas(1).Timeout(testutil.Patience.Milliseconds()).Build()
	if s.config.pipelined {
		wait = wait.ToPipe() // or a command that blocks would get a connection for itself
	}
	results := s.DoMulti(context.Background(), s.write(call), wait)
	if err := results[0].Error(); err != nil {
		return err
	}
	replicas, err := results[1].AsInt64()
	if err == nil && replicas != 1 {
		return fmt.Errorf("WAIT says that %d replicas have the write, want 1", replicas)
	}
	return err
}

func (s valkeyStore) Get(_ context.Context, call *load.Call) (err error) {
	ctx := context.Background()
	if len(call.Keys) > 1 {
		values, err := s.Do(ctx, s.B().Mget().Key(call.Keys...).Build()).ToArray()
		for i := 0; i < len(values) && err == nil; i++ {
			call.Values[i], err = values[i].AsBytes()
		}
		return err
	}
	get := s.B().Get().Key(call.Keys[0]).Build()
	if s.config.pipelined {
		call.Values[0], err = s.Do(ctx, get).AsBytes()
		return err
	}
	// A stream lands in the caller's buffer, as our gets do. It cannot share a connection.
	stream, into := s.DoStream(ctx, get), &filler{buffer: call.Values[0]}
	_, err = stream.WriteTo(into)
	call.Values[0] = into.buffer[:into.n]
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
