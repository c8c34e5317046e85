package dist

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc/metadata"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
	"github.com/remotedram/remotedram/proto/tsgrpc"
)

// capped starts a node that cannot take more than 512 MiB beside its --memory. It also returns a client, which must
// still work when the test ends.
func capped(t *testing.T, flags ...string) (testutil.Node, *client.Client) {
	serve := testutil.Shm.ServeCommand(t, flags...)
	node := testutil.Ready(testutil.Spawn(t, exec.Command("bash", append([]string{"-c", `ulimit -d 524288 && exec "$@"`, "-"}, serve.Args...)...)))
	c := testutil.GRPC.Dial(t, node.Addr)
	t.Cleanup(func() {
		_, err := c.Put(context.Background(), "bystander", nil)
		must(t, err)
	})
	return node, c
}

// refused makes a call that must fail within a second, with an error that contains the given words.
func refused(t *testing.T, words string, call func(context.Context) error) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	if err := call(ctx); err == nil || ctx.Err() != nil || !strings.Contains(err.Error(), words) {
		t.Errorf("got %v, want a refusal that says %q", err, words)
	}
}

func last[T any](_ T, err error) error { return err }

func TestPastTheLimitsOfARequest(t *testing.T) {
	node, c := capped(t)
	long := strings.Repeat("k", 5<<20)
	refused(t, "limit is 4096", func(ctx context.Context) error { return last(c.Put(ctx, long, nil)) })
	refused(t, "limit is 1024", func(ctx context.Context) error { return last(c.Put(ctx, "k", nil, kvstore.Meta([]byte(long)))) })
	refused(t, "limit is the node's memory", func(ctx context.Context) error { return last(c.Reserve(ctx, "k", 1<<40)) })
	refused(t, "larger than max", func(ctx context.Context) error {
		return last(control.Call(ctx, node.Addr, proto.NodeClient.Admin, &proto.AdminCommand{Node: long}))
	})
	refused(t, "", func(ctx context.Context) error {
		return last(control.Status(metadata.AppendToOutgoingContext(ctx, "padding", long), node.Addr))
	})
	refused(t, "431", func(context.Context) error {
		conn, err := net.Dial("tcp", node.Addr)
		must(t, err)
		defer conn.Close()
		_, _ = fmt.Fprintf(conn, "GET /metrics HTTP/1.1\r\nPadding: %s", long[:30_000])
		line, _ := bufio.NewReader(conn).ReadString('\n')
		return errors.New(line)
	})
}

func TestPastTheLimitOfSessions(t *testing.T) {
	node, _ := capped(t, "--max-sessions=3", "--partitions=8")
	testutil.Shm.Dial(t, node.Addr)
	third := testutil.TCP.Dial(t, node.Addr)
	refused(t, "limit of 3 sessions", func(ctx context.Context) error { return last(client.Dial(ctx, node.Addr)) })
	// A full node still says so, and takes other nodes.
	wantWords(t, run(t, exec.Command(testutil.Program(t, "rdram"), "status", "--addr", node.Addr)), "healthy")
	second := testutil.Shm.Serve(t, "--join", node.Addr)
	testutil.AwaitCluster(t, node.Addr, testutil.Settled(2))
	second.Signal(syscall.SIGTERM)
	must(t, second.Wait())
	must(t, third.Close())
	testutil.Await(t, "room", func() bool {
		c, err := client.Dial(t.Context(), node.Addr)
		return err == nil && c.Close() == nil
	})
}

func TestPastTheMemoryForSessions(t *testing.T) {
	node, _ := capped(t, "--partitions=8")
	for range 250 {
		c, err := client.Dial(t.Context(), node.Addr, client.WithTransport("grpc"))
		if errors.Is(err, kvstore.ErrFull) {
			wantWords(t, err.Error(), "`ulimit -d` of 512 MiB")
			return
		}
		must(t, err)
		defer c.Close()
		must(t, last(c.Put(t.Context(), "k", make([]byte, 1<<20))))
	}
	t.Error("no client was refused")
}

func TestPastTheLimitOfConnections(t *testing.T) {
	node, _ := capped(t, "--max-sessions=3")
	var conn net.Conn
	for range 4096 + 3 {
		var err error
		conn, err = net.Dial("tcp", node.Addr)
		must(t, err)
		defer conn.Close()
	}
	refused(t, "", func(ctx context.Context) error { return last(control.Status(ctx, node.Addr)) })
	testutil.Await(t, "the log", func() bool { return strings.Contains(node.Log(), "limit of 4099 connections") })
}

func TestPastTheLimitOfStreams(t *testing.T) {
	node, _ := capped(t, "--max-streams=20")
	channel, err := control.Dial(t.Context(), node.Addr)
	must(t, err)
	defer channel.Close()
	stock := tsgrpc.NewKvStoreServiceClient(channel)
	stuck, release := context.WithCancel(t.Context())
	defer release()
	for i := range 20 {
		stream, err := stock.Write(stuck)
		must(t, err)
		must(t, stream.Send(&tsgrpc.WriteRequest{Key: fmt.Append(nil, i), ValuePart: make([]byte, 300_000)}))
	}
	remove := func(ctx context.Context) error {
		return last(stock.Delete(ctx, &tsgrpc.DeleteRequest{Key: []byte("k")}))
	}
	refused(t, "limit of 20 such streams", remove)
	testutil.Status(t, node.Addr)
	release()
	testutil.Await(t, "room", func() bool { return remove(t.Context()) == nil })
	testutil.AwaitStatus(t, node.Addr, testutil.NothingHeld)
}

func TestPastTheLimitsOfHeldMemory(t *testing.T) {
	node, _ := capped(t, "--max-held=3MiB")
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		c := path.Dial(t, node.Addr)
		batch, reads := make([]kvstore.Write, 4), make([]kvstore.Read, 4)
		for i := range batch {
			batch[i], reads[i].Key = kvstore.Write{Key: fmt.Sprint(i), Value: make([]byte, (1+i)<<20)}, fmt.Sprint(i)
		}
		// Batches take their turns within the limit, and a lone value may be past it.
		must(t, c.PutBatch(t.Context(), batch))
		must(t, c.GetBatch(t.Context(), reads))
		reader, _, err := c.NewReader(t.Context(), "1")
		must(t, err)
		const words = "holds 2.0 MiB in views, streams and reservations, and its limit is 3.0 MiB"
		refused(t, words, func(ctx context.Context) error { return last(c.Reserve(ctx, "k", 2<<20)) })
		refused(t, words, func(ctx context.Context) error { _, _, err := c.NewReader(ctx, "2"); return err })
		must(t, c.GetBatch(t.Context(), reads))
		// A bulk call gives its pin up just after it has answered.
		testutil.AwaitStatus(t, node.Addr, func(s *proto.NodeStatus) bool {
			return len(s.GetHolders()) == 1 && s.GetHolders()[0].GetHeldBytes() == 2<<20
		})
		must(t, reader.Close())
	}, testutil.Shm, testutil.TCP, testutil.GRPC)

	c := testutil.Shm.Dial(t, node.Addr)
	for range 1 << 16 {
		must(t, last(c.Reserve(t.Context(), "k", 0)))
	}
	refused(t, "may have 65536", func(ctx context.Context) error { return last(c.Reserve(ctx, "k", 0)) })
}
