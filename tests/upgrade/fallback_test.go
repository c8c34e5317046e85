package upgrade

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/internal/protocol/stable"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/disks"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvcache"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/kvstore/kvstoretest"
	"github.com/remotedram/remotedram/proto"
	"github.com/remotedram/remotedram/versions"
)

// The tests in this file use a client and a command of this release on nodes of the release after the next.

// bothRanges is what such a client's errors must say.
var bothRanges = fmt.Sprintf("the client speaks %v, and the node %v; upgrade the client", compat.Own(), compat.Range{Min: next, Max: next + 1})

func laterRelease(t *testing.T) string { return testutil.PlantedProgram(t, "rdram", "later-release") }

func serveLater(t *testing.T, nodes int, flags ...string) *testutil.Cluster {
	t.Helper()
	return testutil.Shm.ServeClusterOf(t, laterRelease(t), nodes, append(flags, "--partitions=16")...)
}

func isOnFallback(c *client.Client) bool {
	path := c.Path()
	return path.Name == "grpc" && strings.Contains(strings.Join(path.Skipped, ""), bothRanges)
}

// dialAuto connects a client that chooses its own path.
func dialAuto(t *testing.T, addresses string, opts ...client.Option) *client.Client {
	t.Helper()
	c, err := client.Dial(t.Context(), addresses, append(opts, client.WithDevices("none"))...)
	testutil.Must(t, err)
	t.Cleanup(func() { testutil.Must(t, c.Close()) })
	return c
}

func dialFallback(t *testing.T, addresses string, opts ...client.Option) *client.Client {
	t.Helper()
	c := dialAuto(t, addresses, opts...)
	if !isOnFallback(c) {
		t.Fatalf("the client's path is %+v", c.Path())
	}
	return c
}

// dialService connects to the stable service as a program without this module's client would.
func dialService(t *testing.T, address string) proto.StoreClient {
	t.Helper()
	channel, err := control.Dial(t.Context(), address)
	testutil.Must(t, err)
	t.Cleanup(channel.Close)
	return proto.NewStoreClient(channel)
}

func put(t *testing.T, c *client.Client, key string, value []byte, opts ...kvstore.WriteOption) kvstore.Generation {
	t.Helper()
	generation, err := c.Put(t.Context(), key, value, opts...)
	testutil.Must(t, err)
	return generation
}

func wantValue(t *testing.T, c *client.Client, key string, want []byte) kvstore.Info {
	t.Helper()
	got, info, err := c.Get(t.Context(), key)
	if err != nil || !bytes.Equal(got, want) {
		t.Fatalf("%s has %d bytes %.8x, want %d bytes %.8x: %v", key, len(got), got, len(want), want, err)
	}
	return info
}

func wantKind(t *testing.T, failed, want error) {
	t.Helper()
	_, err := stable.DecodeError(failed)
	testutil.WantError(t, err, want)
}

func TestTheFallbackKeepsTheContract(t *testing.T) {
	kvstoretest.Run(t, dialFallback(t, serveLater(t, 1, "--memory=64MiB").Addr()))
}

func TestOneNodeOfALaterRelease(t *testing.T) {
	address := serveLater(t, 1, "--memory=192MiB").Addr()
	c := dialFallback(t, address)
	t.Run("Options", func(t *testing.T) { checkOptions(t, c) })
	t.Run("Readers", func(t *testing.T) { checkReaders(t, c, address) })
	t.Run("Writers", func(t *testing.T) { checkWriters(t, c) })
	t.Run("Reservations", func(t *testing.T) { checkReservations(t, c) })
	t.Run("Waits", func(t *testing.T) { checkWaits(t, c) })
	t.Run("PrivateCalls", func(t *testing.T) { checkPrivateCalls(t, c, address) })
	t.Run("Service", func(t *testing.T) { checkService(t, c, address) })
	t.Run("Commands", func(t *testing.T) { checkCommands(t, address) })
}

func checkOptions(t *testing.T, c *client.Client) {
	put(t, c, "options", []byte("value"), kvstore.TTL(time.Hour), kvstore.Pinned(), kvstore.Meta([]byte("meta")))
	info := wantValue(t, c, "options", []byte("value"))
	left := time.Until(info.Expires)
	if left < 59*time.Minute || left > time.Hour || !info.Pinned || string(info.Meta) != "meta" {
		t.Errorf("the value has %+v", info)
	}
	put(t, c, "options", []byte("held"), kvstore.TTL(time.Second))
	info, err := c.Stat(t.Context(), "options", kvstore.Hold(time.Minute))
	testutil.Must(t, err)
	time.Sleep(time.Until(info.Expires.Add(10 * time.Millisecond)))
	wantValue(t, c, "options", []byte("held"))

	// The node keeps TTLs off an array for a client that cannot.
	put(t, c, "array/zarr.json", []byte(`{"zarr_format":3,"node_type":"array"}`))
	_, err = c.Put(t.Context(), "array/c/0", nil, kvstore.TTL(time.Hour))
	testutil.WantError(t, err, kvstore.ErrDenied)
}

func checkReaders(t *testing.T, c *client.Client, address string) {
	value := pattern.New(2, 3<<20)
	put(t, c, "read", value)
	view, _, err := c.View(t.Context(), "read", kvstore.Suffix(1000))
	testutil.Must(t, err)
	defer view.Release()
	buffer, err := c.Alloc(len(value))
	testutil.Must(t, err)
	defer buffer.Free()
	_, _, err = c.GetInto(t.Context(), "read", buffer.Bytes())
	testutil.Must(t, err)
	reader, _, err := c.NewReader(t.Context(), "read", kvstore.From(100))
	testutil.Must(t, err)

	testutil.Must(t, c.Delete(t.Context(), "read"))
	streamed, err := io.ReadAll(reader)
	testutil.Must(t, err)
	if !bytes.Equal(streamed, value[100:]) || !bytes.Equal(view.Bytes(), value[len(value)-1000:]) || !bytes.Equal(buffer.Bytes(), value) {
		t.Error("a reader, a view or a buffer has the wrong bytes")
	}
	testutil.Must(t, reader.Close())
	_, err = reader.ReadAt(make([]byte, 1), 0)
	testutil.WantError(t, err, kvstore.ErrClosed)
	testutil.AwaitStatus(t, address, testutil.NothingHeld)
}

func checkWriters(t *testing.T, c *client.Client) {
	// The last size is more than a writer keeps in memory.
	for _, size := range []int{0, 1 << 20, 66 << 20} {
		value := pattern.New(3, size)
		w, err := c.NewWriter(t.Context(), "written")
		testutil.Must(t, err)
		_, err = io.Copy(w, struct{ io.Reader }{bytes.NewReader(value)})
		testutil.Must(t, err)
		back := make([]byte, size+1)
		n, err := w.ReadAt(back, int64(size/2))
		if !errors.Is(err, io.EOF) || !bytes.Equal(back[:n], value[size/2:]) {
			t.Fatalf("a writer of %d bytes reads back %d: %v", size, n, err)
		}
		_, err = w.Commit()
		testutil.Must(t, err)
		wantValue(t, c, "written", value)
		_, err = w.Write([]byte("late"))
		testutil.WantError(t, err, kvstore.ErrClosed)
	}
	testutil.Must(t, c.Delete(t.Context(), "written"))
}

func checkReservations(t *testing.T, c *client.Client) {
	r, err := c.Reserve(t.Context(), "reserved", 6, kvstore.IfAbsent())
	testutil.Must(t, err)
	testutil.Must(t, r.Fill(t.Context(), []byte("ab"), 3))
	generation, err := r.Commit(t.Context())
	testutil.Must(t, err)
	wantValue(t, c, "reserved", []byte("\x00\x00\x00ab\x00"))
	testutil.WantError(t, r.Fill(t.Context(), []byte("a"), 0), kvstore.ErrClosed)

	for _, condition := range []kvstore.WriteOption{kvstore.IfAbsent(), kvstore.IfGeneration(kvstore.Generation{1})} {
		_, err = c.Reserve(t.Context(), "reserved", 6, condition)
		testutil.WantError(t, err, kvstore.ErrConflict)
	}
	_, err = c.Reserve(t.Context(), "reserved", 1<<40)
	testutil.WantError(t, err, kvstore.ErrTooLarge)
	r, err = c.Reserve(t.Context(), "reserved", 0, kvstore.IfGeneration(generation))
	testutil.Must(t, err)
	r.Abort()
	_, err = r.Commit(t.Context())
	testutil.WantError(t, err, kvstore.ErrClosed)
}

// checkWaits has more waits than one connection has streams, and still makes other calls.
func checkWaits(t *testing.T, c *client.Client) {
	short, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	var waiting errgroup.Group
	for range 300 {
		waiting.Go(func() error {
			info, err := c.Wait(t.Context(), "awaited", kvstore.Generation{})
			if err == nil && info.Size != 4 {
				return fmt.Errorf("a wait has ended with %+v", info)
			}
			return err
		})
	}
	_, err := c.Wait(short, "awaited", kvstore.Generation{})
	testutil.WantError(t, err, context.DeadlineExceeded)
	generation := put(t, c, "awaited", []byte("here"))
	testutil.Must(t, waiting.Wait())

	time.AfterFunc(50*time.Millisecond, func() { _ = c.Delete(t.Context(), "awaited") })
	_, err = c.Wait(t.Context(), "awaited", generation)
	testutil.WantError(t, err, kvstore.ErrNotFound)
}

func checkPrivateCalls(t *testing.T, c *client.Client, address string) {
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
	defer cancel()
	cache, err := kvcache.New(c, "kv/", kvcache.Options{Namespace: kvcache.Namespace{Model: "model"}})
	testutil.Must(t, err)
	defer cache.Close()
	_, matchErr := cache.Match(ctx, [][]byte{make([]byte, 32)})
	_, beginErr := versions.Begin(ctx, c, "name", versions.BeginOptions{})
	_, openErr := versions.Open(ctx, c, "name", versions.Selector{})
	_, refreshErr := c.Refresh(ctx, "")
	failures := []error{matchErr, beginErr, openErr, refreshErr}
	for _, demand := range []client.Option{client.WithTransport("shm"), client.WithTransport("tcp"), client.WithoutFallback()} {
		_, err := client.Dial(ctx, address, demand)
		failures = append(failures, err)
	}
	for i, err := range failures {
		if !errors.Is(err, compat.ErrMismatch) || !strings.Contains(err.Error(), bothRanges) {
			t.Errorf("call %d gave %v", i, err)
		}
	}
}

func checkService(t *testing.T, c *client.Client, address string) {
	service := dialService(t, address)
	write := func(req *proto.PutRequest) error {
		stream, err := service.Put(t.Context())
		testutil.Must(t, err)
		testutil.Must(t, stream.Send(req))
		_, err = stream.CloseAndRecv()
		return err
	}
	err := write(&proto.PutRequest{Key: []byte("broken"), Data: make([]byte, 1<<20)})
	if err == nil {
		t.Error("a put without its last request has succeeded")
	}
	wantKind(t, write(&proto.PutRequest{Cluster: 1, Key: []byte("broken"), Last: true}), kvstore.ErrUnavailable)
	_, err = c.Stat(t.Context(), "broken")
	testutil.WantError(t, err, kvstore.ErrNotFound)
	testutil.AwaitStatus(t, address, testutil.NothingHeld)

	piece := hidden.Name{Kind: hidden.Piece}.Key("owner")
	wantKind(t, write(&proto.PutRequest{Key: []byte(piece), Last: true}), kvstore.ErrDenied)
	_, _, err = c.Get(t.Context(), piece)
	testutil.WantError(t, err, kvstore.ErrDenied)
}

func checkCommands(t *testing.T, address string) {
	rdram := func(code int, line string, words ...string) {
		t.Helper()
		testutil.Rdram(t, code, line+" --addr "+address, words...)
	}
	rdram(0, "status", "healthy", bothRanges)
	rdram(0, "status --json --transport shm", `"path":"grpc"`, bothRanges)
	rdram(0, "protocol auto --transport shm")
	rdram(0, "protocol", fmt.Sprint(next+1))
	rdram(0, "policy set cache/ --mode cache --replicas 1")
	rdram(0, "policy set cache/ --mode store --replicas all")
	rdram(1, "ls --transport tcp", bothRanges)
	report, _ := command{testutil.Program(t, "rdram"), address}.run(nil, "doctor") // This host may fail other checks.
	if !bytes.Contains(report, []byte("fix: use a client of the cluster's release")) {
		t.Errorf("doctor says:\n%s", report)
	}

	dir := t.TempDir()
	source, saved := filepath.Join(dir, "source"), filepath.Join(dir, "saved")
	testutil.Must(t, os.Mkdir(source, 0o700))
	testutil.Must(t, os.WriteFile(source+"/file", []byte("content"), 0o600))
	rdram(0, "put files/a "+source+"/file")
	testutil.Rdram(t, 0, "cp -r "+source+" rdram://"+address+"/files/copied")
	rdram(0, "backup files/ "+saved, "2 keys")
	rdram(0, "rm files/a")
	rdram(0, "restore "+saved, "2 keys")
	rdram(0, "ls files/", "files/a", "files/copied/")
	rdram(0, "stat files/a")
	rdram(0, "get files/copied/file", "content")
	rdram(0, "flush")

	_, err := command{laterRelease(t), address}.run(nil, "versions", "commit", "files/name", source)
	testutil.Must(t, err)
	rdram(1, "backup files/ "+saved, "files/name", bothRanges)
	rdram(1, "get files/name", "has versions")
}

func TestTheFallbackKeepsToItsToken(t *testing.T) {
	secrets := testutil.NewSecrets(t)
	writer, reader := secrets.Add("writer", auth.ReadWrite, "mine/"), secrets.Add("reader", auth.ReadOnly, "")
	serve := testutil.Shm.ServeCommand(t, "--secrets", secrets.Dir, "--tensorstore-prefix", "mine/", "--partitions=16")
	serve.Path = laterRelease(t)
	address := testutil.Ready(testutil.Spawn(t, serve)).Addr

	limited := dialFallback(t, address, client.WithCredentials(writer))
	path := limited.Path()
	if !path.Checked || !path.Encrypted {
		t.Errorf("the path is %v", path)
	}
	put(t, limited, "mine/a", []byte("a"))
	testutil.Must(t, limited.Flush(t.Context()))
	readOnly := dialFallback(t, address, client.WithCredentials(reader))
	wantValue(t, readOnly, "mine/a", []byte("a"))

	ctx := t.Context()
	_, putErr := limited.Put(ctx, "theirs", nil)
	_, _, getErr := limited.Get(ctx, "theirs")
	_, _, openErr := limited.NewReader(ctx, "theirs")
	_, listErr := limited.List(ctx, kvstore.Query{})
	_, readOnlyErr := readOnly.Put(ctx, "mine/a", nil)
	_, anonymousErr := client.Dial(ctx, address, client.WithCredentials(secrets.With("")))
	for _, err := range []error{
		putErr, getErr, openErr, listErr, limited.Delete(ctx, "theirs"), readOnlyErr, readOnly.Delete(ctx, "mine/a"), readOnly.Flush(ctx), anonymousErr,
	} {
		testutil.WantError(t, err, kvstore.ErrDenied)
	}

	// A prefix that is open to stock TensorStore is not open to this service.
	channel, err := control.Dial(testutil.As(t, secrets.With("")), address)
	testutil.Must(t, err)
	defer channel.Close()
	_, err = proto.NewStoreClient(channel).List(ctx, &proto.ListRequest{Prefix: []byte("mine/")})
	testutil.WantError(t, control.PlainError(err), kvstore.ErrDenied)
}

func TestTheFallbackLastsThroughFailuresButNotANewCluster(t *testing.T) {
	cluster := serveLater(t, 3)
	value := pattern.New(4, 17<<20)
	// Each client picks a node at random, so some of these lose theirs.
	clients := make([]*client.Client, 12)
	for i := range clients {
		clients[i] = dialFallback(t, cluster.Addr())
		put(t, clients[i], fmt.Sprint(i), []byte("before"))
	}
	c := clients[0]
	put(t, c, "striped", value)
	info := wantValue(t, c, "striped", value)
	if !info.Striped {
		t.Fatalf("the value has %+v", info)
	}
	parts := []kvstore.Part{{Offset: 16 << 20, Buf: make([]byte, 100)}, {Offset: 5, Buf: make([]byte, 3<<20)}}
	_, err := c.GetParts(t.Context(), "striped", parts)
	if err != nil || !bytes.Equal(parts[0].Buf, value[16<<20:][:100]) || !bytes.Equal(parts[1].Buf, value[5:][:3<<20]) {
		t.Fatalf("the parts have the wrong bytes: %v", err)
	}
	_, _, err = c.View(t.Context(), "striped")
	testutil.WantError(t, err, errors.ErrUnsupported)
	testutil.Must(t, c.Delete(t.Context(), "striped"))

	var readers []*client.Reader
	var calls errgroup.Group
	for i, c := range clients {
		reader, _, err := c.NewReader(t.Context(), "0")
		testutil.Must(t, err)
		defer reader.Close()
		readers = append(readers, reader)
		calls.Go(func() error {
			_, err := c.Wait(t.Context(), fmt.Sprint("after", i), kvstore.Generation{})
			return err
		})
	}
	// A frozen node closes no connection, so only the map tells its clients to move.
	cluster.Nodes[0].Freeze()
	for i, c := range clients {
		calls.Go(func() error {
			_, err := c.Put(t.Context(), fmt.Sprint("after", i), nil, kvstore.IfAbsent())
			return errors.Join(err, c.Flush(t.Context()))
		})
	}
	testutil.Must(t, calls.Wait())
	for i, reader := range readers {
		wantValue(t, clients[i], fmt.Sprint(i), []byte("before"))
		got, err := io.ReadAll(reader)
		if string(got) != "before" {
			t.Fatalf("a reader gives %q: %v", got, err)
		}
	}

	cluster.Nodes[0].Kill()
	testutil.Rdram(t, 0, "remove "+cluster.Nodes[0].Addr+" --addr "+cluster.Nodes[1].Addr)
	cluster.Nodes[1].Kill()
	cluster.Nodes[2].Kill()
	cluster.Restart(0, 1, 2)
	cluster.AwaitSettled(3)
	_, _, err = c.Get(t.Context(), "0")
	testutil.WantError(t, err, kvstore.ErrDataLost)
	_, err = c.Put(t.Context(), "0", nil)
	testutil.WantError(t, err, kvstore.ErrDataLost)

	testutil.Rdram(t, 0, "replicas 2 --addr "+cluster.Addr())
	testutil.Rdram(t, 0, "drain "+cluster.Nodes[2].Addr+" --addr "+cluster.Addr(), "is drained")
}

func TestAStoppingNodeFinishesTheWritesThatItHasAccepted(t *testing.T) {
	node := serveLater(t, 1).Nodes[0]
	service := dialService(t, node.Addr)
	stream, err := service.Put(t.Context())
	testutil.Must(t, err)
	_, err = stream.Header()
	testutil.Must(t, err)

	node.Signal(syscall.SIGTERM)
	testutil.Await(t, "the node to refuse calls", func() bool {
		_, err := service.List(t.Context(), &proto.ListRequest{})
		return err != nil
	})
	testutil.Must(t, stream.Send(&proto.PutRequest{Key: []byte("last"), Last: true}))
	_, err = stream.CloseAndRecv()
	testutil.Must(t, err)
	testutil.Must(t, node.Wait())
}

func TestAWriteWhoseNodeDiesIsNotSentAgain(t *testing.T) {
	cluster := serveLater(t, 2, "--replicas=2", "--lease=20s")
	c := dialFallback(t, cluster.Nodes[0].Addr)
	put(t, c, "key", nil)
	// Whichever node the client uses holds the write, since the other never stores its copy.
	reader, _, err := c.NewReader(t.Context(), "key")
	testutil.Must(t, err)
	defer reader.Close()
	used := 0
	isReader := func(h *proto.Holder) bool { return h.GetPid() == 0 }
	if !slices.ContainsFunc(testutil.Status(t, cluster.Nodes[0].Addr).GetHolders(), isReader) {
		used = 1
	}
	cluster.Nodes[1-used].Freeze()
	time.AfterFunc(time.Second, cluster.Nodes[used].Kill)
	_, err = c.Put(t.Context(), "key", []byte("in doubt"))
	testutil.WantError(t, err, kvstore.ErrOutcomeUnknown)
	if errors.Is(err, kvstore.ErrUnavailable) {
		t.Errorf("the error also says that the write was not applied: %v", err)
	}
}

func TestAFlushOnTheFallbackReportsACrashToTheClientThatWrote(t *testing.T) {
	r := newRolling(t, testutil.Shm.ServeDurableCluster(t, 1, "--partitions=16", "--durability=async", "--lease=300ms"))
	c := dialAuto(t, r.Addr())
	w, err := c.NewWriter(t.Context(), "written")
	testutil.Must(t, err)
	value := pattern.New(6, 1<<20)
	_, err = w.Write(value[:100])
	testutil.Must(t, err)

	// The writer's next call is the first to find that the node has been upgraded.
	r.roll(laterRelease(t), 0)
	// With a file in the place of their folder, no large value can be saved.
	obstacle := filepath.Join(r.Folder(0), "values/0")
	testutil.Must(t, os.WriteFile(obstacle, nil, 0o600))
	_, err = w.Write(value[100:])
	testutil.Must(t, err)
	_, err = w.Commit()
	testutil.Must(t, err)
	wantValue(t, c, "written", value)

	idle := dialFallback(t, r.Addr())
	r.Nodes[0].Kill()
	testutil.Must(t, os.Remove(obstacle))
	r.Restart(0)
	testutil.Must(t, idle.Flush(t.Context()))
	testutil.WantError(t, c.Flush(t.Context()), kvstore.ErrDataLost)
	testutil.Must(t, c.Flush(t.Context()))
	testutil.Rdram(t, 0, "accept-loss --addr "+r.Addr())
	_, err = c.Stat(t.Context(), "written")
	testutil.WantError(t, err, kvstore.ErrNotFound)
}

func TestTheFallbackNoticesAnOlderCopyOfTheOnlyFolder(t *testing.T) {
	for name, startsOnFallback := range map[string]bool{"on the fallback": true, "on the way into it": false} {
		t.Run(name, func(t *testing.T) {
			r := newRolling(t, testutil.Shm.ServeDurableCluster(t, 1, "--partitions=16", "--lease=300ms"))
			if startsOnFallback {
				r.roll(laterRelease(t), 0)
			}
			c := dialAuto(t, r.Addr())
			put(t, c, "key", []byte("old"))
			testutil.Must(t, c.Flush(t.Context()))
			r.stop(0)
			restore := disks.Snapshot(t, r.Folder(0))

			// A restart on the folder itself is no rollback.
			r.Restart(0)
			put(t, c, "key", []byte("new"))
			testutil.Must(t, c.Flush(t.Context()))
			r.Nodes[0].Kill()

			restore()
			r.Program = laterRelease(t)
			r.Restart(0)
			// Others' writes take the folder past the count that the client knows, and must not make it pass for the right one.
			other := dialFallback(t, r.Addr())
			for range 3 {
				_, _, err := c.Get(t.Context(), "key")
				testutil.WantError(t, err, kvstore.ErrDataLost)
				put(t, other, "other", nil)
				testutil.Must(t, other.Flush(t.Context()))
				testutil.WantError(t, c.Flush(t.Context()), kvstore.ErrDataLost)
			}
			wantValue(t, other, "key", []byte("old"))
		})
	}
}

func TestTheFallbackGoesOnAfterARestartThatNoCallHasSeen(t *testing.T) {
	r := newRolling(t, testutil.Shm.ServeDurableCluster(t, 1, "--partitions=16", "--lease=300ms"))
	r.roll(laterRelease(t), 0)
	c := dialFallback(t, r.Addr())
	put(t, c, "key", []byte("value"))
	r.roll(laterRelease(t), 0)
	// The client learns of the new incarnation within a second, and keeps its idle link to the old one for five.
	time.Sleep(1500 * time.Millisecond)
	wantValue(t, c, "key", []byte("value"))
}

func TestAClientThatIsAheadOfItsClusterFallsBackToo(t *testing.T) {
	ahead := command{laterRelease(t), testutil.Shm.Serve(t, "--partitions=16").Addr}
	testutil.Must(t, ahead.put("key", []byte("value")))
	value, err := ahead.get("key")
	testutil.Must(t, err)
	status, err := ahead.run(nil, "status")
	if string(value) != "value" || !bytes.Contains(status, []byte("upgrade the nodes")) {
		t.Errorf("the key has %q, and the status is %s: %v", value, status, err)
	}
	_, page := testutil.Page(t, nil, client.Credentials{}, ahead.addresses, "/metrics")
	if calls := testutil.Metric(t, page, "remotedram_stable_calls_total"); calls < 2 {
		t.Errorf("the node has counted %v calls", calls)
	}
}

func TestNoCallFailsWhileAClusterRollsOutOfRange(t *testing.T) {
	successor := testutil.PlantedProgram(t, "rdram", "next-release")
	r := newRolling(t, testutil.Shm.ServeClusterOf(t, successor, 3, "--partitions=16"))
	r.awaitProtocol(next)
	c, demanding := dialAuto(t, r.Addr()), testutil.Shm.Dial(t, r.Addr())
	wantKept := fill(t, c)
	busy := newLoad(t)
	busy.add("library", library{c}, 16)
	busy.add("other", library{dialAuto(t, r.Addr())}, 16)

	// One node that refuses the client is enough, and the client returns once that node is gone.
	r.roll(laterRelease(t), 0)
	testutil.Await(t, "the fallback", func() bool { return isOnFallback(c) })
	w, err := c.NewWriter(t.Context(), "written")
	testutil.Must(t, err)
	_, err = w.Write(pattern.New(5, 1<<20))
	testutil.Must(t, err)
	r.roll(successor, 0)
	testutil.Await(t, "shared memory", func() bool { return c.Path().Name == "shm" })

	r.roll(laterRelease(t), 0, 1, 2)
	r.awaitProtocol(next + 1)
	busy.finish()
	wantKept()
	_, err = w.Commit()
	testutil.Must(t, err)
	wantValue(t, c, "written", pattern.New(5, 1<<20))
	testutil.Must(t, c.Flush(t.Context()))
	_, err = demanding.Stat(t.Context(), "written")
	testutil.WantError(t, err, compat.ErrMismatch)
}
