package node

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"net"
	"testing"
	"time"

	"google.golang.org/grpc"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/membership"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/replication"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/ucx"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto/tsgrpc"
)

// stubGateway has TensorStore's service with no implementation. It has no Put, which a cluster of one never needs.
type stubGateway struct{ Gateway }

func (stubGateway) NewServer(_ *Guard, _ Self, options ...grpc.ServerOption) *grpc.Server {
	server := grpc.NewServer(options...)
	tsgrpc.RegisterKvStoreServiceServer(server, tsgrpc.UnimplementedKvStoreServiceServer{})
	return server
}

func (stubGateway) Collect(HiddenKeys)            {}
func (stubGateway) Uncommitted() (uint64, uint64) { return 0, 0 }
func (stubGateway) Close()                        {}

// answerChannel is a responder that passes its answer on.
type answerChannel chan []byte

func (c answerChannel) Send(answer []byte) { c <- answer }
func (c answerChannel) Flush()             {}

// newTestHandler returns the handler of a session that may send any request.
func newTestHandler(t testing.TB, n *Node) *handler {
	return newHandler(n, &session{alive: t.Context(), end: func(error) {}, grant: &auth.Grant{Role: auth.Node}, counters: &n.counters})
}

// startNode runs a cluster of one until the test ends.
func startNode(t testing.TB) *Node { return startNodeIn(t, "") }

// startNodeIn is startNode with a mode for the cluster.
func startNodeIn(t testing.TB, mode string) *Node {
	t.Helper()
	keyring, err := auth.NewKeyring(auth.Secrets{})
	if err != nil {
		t.Fatal(err)
	}
	n, err := Start(t.Context(), Config{
		Listen: "127.0.0.1:0", CheckAddress: func(*net.TCPAddr) error { return nil }, Memory: 2 << 20, MaxRegion: 2 << 20,
		SessionTimeout: time.Hour, MaxSessions: 16, MaxStreams: 16, CopyRate: 1 << 20, UCX: ucx.Preference{Devices: []string{ucx.NoDevices}},
		Keyring: keyring, Logger: slog.Default(), Membership: membership.Config{Name: "test", Expect: 1, Partitions: 8, Lease: time.Hour, Mode: mode},
		NewGateway: func(context.Context, string) Gateway { return stubGateway{} },
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = n.Close() })
	return n
}

func TestEveryMethodHasARule(t *testing.T) {
	for service, info := range startNode(t).grpc.GetServiceInfo() {
		for _, method := range info.Methods {
			if _, found := rules["/"+service+"/"+method.Name]; !found {
				t.Errorf("%s of %s has no rule", method.Name, service)
			}
		}
	}
}

// The one allocation of a small request is its key, as a string.
func TestASmallPutOrGetAllocatesOnlyItsKey(t *testing.T) {
	h := newTestHandler(t, startNode(t))
	buffer := make([]byte, 0, 6*request.Overhead)
	for _, r := range []request.Request{
		&request.Put{Write: request.Write{Key: "a/b"}, Value: []byte("value")},
		&request.Get{Key: "a/b", Want: request.WantBytes, MaxBytes: 100, Inline: 100},
	} {
		frame := request.Append(nil, r, compat.Max)
		var reply request.Reply
		allocations := testing.AllocsPerRun(1000, func() {
			replies, deferred, err := h.Handle(frame, buffer, nil)
			if err == nil && deferred == nil {
				_, err = reply.Decode(replies, compat.Max)
			}
			if err != nil || deferred != nil || reply.Err != nil {
				t.Fatalf("%T was deferred or failed: %v, %v", r, err, reply.Err)
			}
		})
		if allocations > 1 {
			t.Errorf("%T makes %v allocations", r, allocations)
		}
	}
}

// A cache refuses no write, so only its evictions tell the collector that garbage takes the room of live values.
func TestAnEvictionIsAShortageOfRoom(t *testing.T) {
	n := startNodeIn(t, clustermap.ModeCache)
	h := newTestHandler(t, n)
	for i := range 400 {
		put := &request.Put{Write: request.Write{Key: fmt.Sprint(i)}, Value: make([]byte, 16<<10)}
		handleWhole(t, h, request.Append(nil, put, compat.Max), nil)
	}
	if (HiddenKeys{n}).Shortages() == 0 {
		t.Errorf("the node has evicted %d values, and has had no shortage", n.replicator.Evictor.Evicted())
	}
}

func TestAListingLeavesItsLinkFreeForOtherFrames(t *testing.T) {
	h := newTestHandler(t, startNode(t))
	handleWhole(t, h, request.Append(nil, &request.Put{Write: request.Write{Key: "listed"}}, compat.Max), nil)
	_, deferred, err := h.Handle(request.Append(nil, new(request.List), compat.Max), make([]byte, 0, 64<<10), nil)
	if err != nil || deferred == nil {
		t.Fatalf("the listing was not deferred: %v", err)
	}
	// A session has only one listing beside its link.
	if _, second, err := h.Handle(request.Append(nil, new(request.List), compat.Max), make([]byte, 0, 64<<10), nil); err != nil || second != nil {
		t.Errorf("a second listing was deferred too, or has failed: %v", err)
	}
	answers := make(answerChannel, 1)
	deferred(answers)
	var reply request.Reply
	var entry kvstore.Entry
	_, err = reply.Decode(<-answers, compat.Max)
	if err == nil {
		_, err = request.DecodeEntry(reply.Data, &entry)
	}
	if err != nil || entry.Key != "listed" {
		t.Errorf("the page begins with %q: %v", entry.Key, err)
	}
}

// A commit that must be forwarded is left pending with its reservation, which the session no longer has a handle to.
func TestABadRequestFreesTheReservationOfAPendingCommit(t *testing.T) {
	n := startNode(t)
	h := newTestHandler(t, n)
	// An attempt from a map older than the partition's epoch fails with ErrMoved.
	stale := request.Attempt{WriteID: request.WriteID{Lane: 1}}
	frame := request.Append(nil, &request.Reserve{Key: "k", Handle: 1, Size: 5000}, compat.Max)
	frame = request.Append(frame, &request.Commit{Handle: 1, Size: 5000, Attempt: stale, AllowNonPrimary: true}, compat.Max)
	const noSuchOperation = 0
	if _, _, err := h.Handle(append(frame, noSuchOperation), make([]byte, 0, 6*request.Overhead), nil); err == nil {
		t.Fatal("the frame was accepted")
	}
	h.detachHandles().releaseAll()
	if pool := n.store.Stats().Memory.Pool; pool.Used+pool.Pinned != 0 {
		t.Errorf("after the session the pool has %+v", pool)
	}
}

// fakeTransfer is the payload of a bulk call. It fails if the client is gone.
type fakeTransfer struct {
	remaining int
	gone      bool
}

func (b *fakeTransfer) Remaining() int { return b.remaining }

func (b *fakeTransfer) Receive(p []byte) error {
	if len(p) > b.remaining {
		panic("the handler reads past the payload")
	}
	b.remaining -= len(p)
	return b.Answer(nil, p, 0)
}

func (b *fakeTransfer) Answer(_, _ []byte, _ uint64) error {
	if b.gone {
		return transport.ErrPeerGone
	}
	return nil
}

// handleWhole runs a frame until it is answered, and checks that its replies decode. It reports whether the session goes on.
func handleWhole(t *testing.T, h *handler, frame []byte, bulk transport.BulkTransfer) bool {
	// A frame has little space for its replies, so that it runs out. A bulk call's reply must fit, as it does on a link.
	space := 6 * request.Overhead
	if bulk != nil {
		space += maxDataInBulkReply
	}
	replies, deferred, err := h.Handle(frame, make([]byte, 0, space), bulk)
	if deferred != nil {
		answers := make(answerChannel, 1)
		deferred(answers)
		h.Flush()
		replies = <-answers
	}
	for err == nil && len(replies) > 0 {
		replies, err = new(request.Reply).Decode(replies, compat.Max)
		if err != nil {
			t.Fatal(err)
		}
	}
	return err == nil
}

// FuzzHandler runs any frame against a node, and then any bulk call. The replies must decode, and the node must be whole
// afterwards.
func FuzzHandler(f *testing.F) {
	bulkCalls := []request.Request{
		&request.Get{Key: "large", Want: request.WantBytes, MaxBytes: 1 << 20, Inline: 1 << 20},
		&request.Get{Key: "a/b", Want: request.WantBytes, MaxBytes: 100, Inline: 100},
		&request.Put{Write: request.Write{Key: "e"}},
		&request.WriteAt{Handle: 1, Offset: 10},
		&request.ReadAt{Handle: 2, Offset: 1, Size: 3},
	}
	var frame []byte
	for _, r := range []request.Request{
		&request.Put{Write: request.Write{Key: "a/b"}, Value: []byte("value")},
		&request.Reserve{Key: "c", Handle: 1, Size: 5000},
		&request.Get{Key: "a/b", Want: request.WantPin, Handle: 2, MaxBytes: 100},
		&request.Grow{Handle: 1, Size: 9000},
		&request.WriteAt{Handle: 1, Offset: 10, Data: []byte("data")},
		&request.Filled{Handle: 1, Offset: 10, Size: 4},
		&request.Commit{Handle: 1, Size: 20},
		&request.Reserve{Key: "large", Handle: 4, Size: 50_000, Relay: true},
		&request.Commit{Handle: 4, Size: 50_000},
		&request.ReadAt{Handle: 2, Offset: 1, Size: 3},
		&request.GetMany{Keys: request.AppendKey(request.AppendKey(nil, "a/b"), "large")},
		&request.PutMany{
			Attempt: request.Attempt{WriteID: request.WriteID{Lane: 1}, MapVersion: 1 << 20},
			Keys:    request.AppendKey(nil, "f"), Values: request.AppendValue(nil, 0, []byte("value")),
		},
		&request.List{Query: kvstore.Query{Delimiter: "/"}},
		&request.Replicate{Mutation: request.Mutation{Key: "a/b"}, Epoch: 1, Sequence: 1},
		&request.Delete{Key: "c"},
		&request.Release{Handle: 2},
		&request.Touch{Hashes: make([]byte, 20)},
		&request.Flush{},
		&request.Attach{Name: "w", Handle: 3, Size: 100},
		&request.Evict{Bytes: 100},
		&request.Put{Write: request.Write{Key: "d"}},
	} {
		frame = request.Append(frame, r, compat.Max)
		for _, call := range bulkCalls {
			f.Add(bytes.Clone(frame), request.Append(nil, call, compat.Max), uint32(1000), false)
			f.Add(bytes.Clone(frame), request.Append(nil, call, compat.Max), uint32(1000), true)
		}
	}
	n := startNode(f)
	f.Fuzz(func(t *testing.T, frame, bulkCall []byte, payload uint32, gone bool) {
		h := newTestHandler(t, n)
		if goesOn := handleWhole(t, h, frame, nil); goesOn {
			handleWhole(t, h, bulkCall, &fakeTransfer{remaining: int(payload % (transport.MaxBulkSize + 1)), gone: gone})
		}
		h.handles.releaseAll()
		if held := h.session.heldBytes.Load(); held != 0 {
			t.Fatalf("a session with no handles holds %d bytes", held)
		}
		_ = n.store.Walk(t.Context(), func(string) bool { return true }, func(page []kvstore.Entry) bool {
			for _, entry := range page {
				n.replicator.Primary.Write(t.Context(), []*replication.Write{{Change: store.Change{Mutation: request.Mutation{Key: entry.Key}}}})
			}
			return true
		})
		if stats := n.store.Stats().Memory; stats.Keys+stats.PayloadBytes+stats.Pool.Used+stats.Pool.Pinned != 0 {
			t.Fatalf("an emptied node has %+v", stats)
		}
	})
}
