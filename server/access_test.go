package server_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
	"github.com/remotedram/remotedram/proto/tsgrpc"
	"github.com/remotedram/remotedram/server"
)

// secured is a node with a caller of each kind. The keys that tests use start with ours/.
type secured struct {
	*server.Node
	secrets testutil.Secrets
	callers map[string]client.Credentials
}

// Sets of callers.
const (
	writers   = "admin writer own own-admin"
	readers   = writers + " reader"
	withToken = readers + " other"
	anyone    = withToken + " none wrong plain"
)

func among(set, caller string) bool { return slices.Contains(strings.Fields(set), caller) }

func startSecured(t *testing.T, path testutil.Path, config server.Config) secured {
	s := testutil.NewSecrets(t)
	callers := map[string]client.Credentials{
		"admin": s.Admin(), "writer": s.Add("writer", auth.ReadWrite, ""), "reader": s.Add("reader", auth.ReadOnly, ""),
		"own": s.Add("own", auth.ReadWrite, "ours/"), "own-admin": s.Add("own-admin", auth.Admin, "ours/"), "other": s.Add("other", auth.Admin, "our/"),
		"none": s.With(""), "wrong": s.With("a-token-that-nobody-has"), "plain": {Token: s.Admin().Token},
	}
	config.Memory, config.Security.Secrets = 8<<20, s.Dir
	return secured{path.Start(t, config), s, callers}
}

func (s secured) dial(t *testing.T, caller string, opts ...client.Option) (*client.Client, error) {
	c, err := client.Dial(t.Context(), s.Addr(), append(opts, client.WithCredentials(s.callers[caller]))...)
	if err == nil {
		t.Cleanup(func() { _ = c.Close() })
	}
	return c, err
}

func (s secured) mustDial(t *testing.T, caller string, opts ...client.Option) *client.Client {
	t.Helper()
	c, err := s.dial(t, caller, opts...)
	must(t, err)
	return c
}

func (s secured) open(t *testing.T, caller string) *control.Session {
	t.Helper()
	session, err := control.Open(testutil.As(t, s.callers[caller]), s.Addr())
	must(t, err)
	t.Cleanup(session.Close)
	return session
}

// isDenied makes any RPC, with one message.
func isDenied(ctx context.Context, t *testing.T, address, method string, req any) bool {
	t.Helper()
	channel, err := control.Dial(ctx, address)
	must(t, err)
	defer channel.Close()
	stream, err := channel.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, method)
	must(t, err)
	_, _ = stream.SendMsg(req), stream.CloseSend() // the answer has the reason for a failure
	return strings.Contains(status.Convert(stream.RecvMsg(new(emptypb.Empty))).Message(), kvstore.ErrDenied.Error())
}

func TestEveryRPCWithEveryCaller(t *testing.T) {
	type trial struct {
		request any
		allowed string
	}
	key, empty := []byte("ours/k"), new(emptypb.Empty)
	keys, tooMany := &tsgrpc.KeyRange{InclusiveMin: []byte("ours/"), ExclusiveMax: []byte("ours0")}, &tsgrpc.KeyRange{InclusiveMin: []byte("ours/")}
	command := func(action proto.AdminCommand_Action, prefix string, quota *int64) *proto.AdminCommand {
		return &proto.AdminCommand{Action: action, Policy: &proto.PolicyChange{Prefix: []byte(prefix), QuotaBytes: quota}}
	}
	trials := map[string][]trial{
		"/remotedram.Node/Status": {{empty, withToken}}, "/remotedram.Node/Map": {{empty, withToken}},
		"/remotedram.Node/Session": {{empty, withToken}}, "/remotedram.Node/Exchange": {{empty, withToken}}, "/remotedram.Node/Watch": {{empty, withToken}},
		"/remotedram.Node/Admin": {
			{&proto.AdminCommand{Action: proto.AdminCommand_ACTION_CANCEL_DRAIN, Node: "127.0.0.1:1"}, "admin"},
			{command(proto.AdminCommand_ACTION_ACCEPT_LOSS, "ours/a", nil), "admin"},
			{command(proto.AdminCommand_ACTION_GIVE_UP_KEYS, "ours/a", nil), "admin"},
			{command(proto.AdminCommand_ACTION_SET_POLICY, "ours/", nil), "admin own-admin"},
			{command(proto.AdminCommand_ACTION_SET_POLICY, "ours/", new(int64)), "admin"},
			{command(proto.AdminCommand_ACTION_SET_POLICY, "ours/a", new(int64)), "admin own-admin"},
			{&proto.AdminCommand{Action: proto.AdminCommand_ACTION_SET_POLICY, Policy: &proto.PolicyChange{Prefix: []byte("ours/a/"), Backing: new("no URL")}}, "admin"},
			{&proto.AdminCommand{Action: proto.AdminCommand_ACTION_SET_POLICY, Policy: &proto.PolicyChange{Prefix: []byte("ours/a/"), Detach: true}}, "admin"},
			{command(proto.AdminCommand_ACTION_REMOVE_POLICY, "ours/", nil), "admin"},
		},
		"/remotedram.peer.Peer/Hello": {{empty, ""}}, "/remotedram.peer.Peer/Renew": {{empty, ""}}, "/remotedram.peer.Replication/Claim": {{empty, ""}},
		"/remotedram.peer.Replication/Compare": {{empty, ""}}, "/remotedram.peer.Replication/FinishBackfill": {{empty, ""}}, "/remotedram.peer.Replication/Fetch": {{empty, ""}},
		"/remotedram.peer.Peer/Confirm":            {{empty, ""}},
		tsgrpc.KvStoreService_Read_FullMethodName:  {{&tsgrpc.ReadRequest{Key: key}, readers}},
		tsgrpc.KvStoreService_Write_FullMethodName: {{&tsgrpc.WriteRequest{Key: key}, writers}},
		tsgrpc.KvStoreService_List_FullMethodName:  {{&tsgrpc.ListRequest{Range: keys}, readers}, {&tsgrpc.ListRequest{Range: tooMany}, "admin writer reader"}},
		tsgrpc.KvStoreService_Delete_FullMethodName: {
			{&tsgrpc.DeleteRequest{Key: key}, writers}, {&tsgrpc.DeleteRequest{Range: keys}, writers}, {&tsgrpc.DeleteRequest{Key: key, Range: tooMany}, "admin writer"},
		},
		proto.Store_Nodes_FullMethodName:  {{empty, withToken}},
		proto.Store_Get_FullMethodName:    {{&proto.GetRequest{Key: key}, readers}},
		proto.Store_Open_FullMethodName:   {{&proto.OpenRequest{Get: &proto.GetRequest{Key: key}}, readers}},
		proto.Store_Wait_FullMethodName:   {{&proto.WaitRequest{Key: key, Seen: bytes.Repeat([]byte{1}, 16)}, readers}},
		proto.Store_List_FullMethodName:   {{&proto.ListRequest{Prefix: key}, readers}, {&proto.ListRequest{Start: key}, "admin writer reader"}},
		proto.Store_Put_FullMethodName:    {{&proto.PutRequest{Key: key, Last: true}, writers}},
		proto.Store_Delete_FullMethodName: {{&proto.DeleteRequest{Key: key}, writers}},
		proto.Store_Flush_FullMethodName:  {{empty, writers + " other"}},
		"/grpc.health.v1.Health/Check":    {{empty, anyone}}, "/grpc.health.v1.Health/List": {{empty, anyone}}, "/grpc.health.v1.Health/Watch": {{empty, withToken}},
		"/grpc.reflection.v1.ServerReflection/ServerReflectionInfo":      {{empty, withToken}},
		"/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": {{empty, withToken}},
	}
	s := startSecured(t, testutil.GRPC, server.Config{Pprof: true})
	for _, method := range server.Methods() {
		if trials[method] == nil {
			t.Errorf("%s needs a trial here", method)
		}
		for _, trial := range trials[method] {
			for caller, credentials := range s.callers {
				if denied := isDenied(testutil.As(t, credentials), t, s.Addr(), method, trial.request); denied == among(trial.allowed, caller) {
					t.Errorf("%s %v as %s: denied is %v", method, trial.request, caller, denied)
				}
			}
		}
	}
	for page, allowed := range map[string]string{"/metrics": withToken, "/debug/pprof/heap": "admin"} {
		for caller, credentials := range s.callers {
			if code, _ := testutil.Page(t, nil, credentials, s.Addr(), page); (code == http.StatusOK) != among(allowed, caller) {
				t.Errorf("%s as %s: %d", page, caller, code)
			}
		}
	}
}

// calls returns each of a client's, with the callers who may make it.
func calls(ctx context.Context, c *client.Client) map[string]func() (allowed string, err error) {
	large := pattern.New(1, 300_000)
	last := func(_ any, err error) error { return err }
	return map[string]func() (string, error){
		"get": func() (string, error) { _, _, err := c.Get(ctx, "ours/large"); return readers, err },
		"get into": func() (string, error) {
			_, _, err := c.GetInto(ctx, "ours/large", make([]byte, len(large)))
			return readers, err
		},
		"stat":      func() (string, error) { return readers, last(c.Stat(ctx, "ours/large")) },
		"wait":      func() (string, error) { return readers, last(c.Wait(ctx, "ours/large", kvstore.Generation{})) },
		"list":      func() (string, error) { return readers, last(c.List(ctx, kvstore.Query{Prefix: "ours/"})) },
		"list all":  func() (string, error) { return "admin writer reader", last(c.List(ctx, kvstore.Query{Prefix: "ou"})) },
		"put":       func() (string, error) { return writers, last(c.Put(ctx, "ours/k", nil)) },
		"put large": func() (string, error) { return writers, last(c.Put(ctx, "ours/k", large)) },
		"batch": func() (string, error) {
			return "admin writer", c.PutBatch(ctx, []kvstore.Write{{Key: "ours/k"}, {Key: "k"}})
		},
		"delete": func() (string, error) { return writers, c.Delete(ctx, "ours/k") },
		"flush":  func() (string, error) { return writers + " other", c.Flush(ctx) },
		"view": func() (string, error) {
			view, _, err := c.View(ctx, "ours/large")
			if err == nil {
				view.Release()
			}
			return readers, err
		},
		"stream": func() (string, error) {
			r, _, err := c.NewReader(ctx, "ours/large")
			if err == nil {
				err = r.Close()
			}
			return readers, err
		},
	}
}

func TestEveryPathWithEveryCaller(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		s := startSecured(t, path, server.Config{})
		options := []client.Option{client.WithTransport(path.Transport), client.WithDevices(path.Devices)}
		_, err := s.mustDial(t, "admin", options...).Put(t.Context(), "ours/large", pattern.New(1, 300_000))
		must(t, err)
		for caller := range s.callers {
			limited := !among("admin writer", caller)
			c, err := s.dial(t, caller, options...)
			if !among(withToken, caller) || limited && (path.Transport == "shm" || path.Transport == "ucx") {
				if !errors.Is(err, kvstore.ErrDenied) || errors.Is(err, kvstore.ErrUnavailable) {
					t.Errorf("%s got %v", caller, err)
				}
				continue
			}
			must(t, err)
			if p := c.Path(); p.Checked != limited || (p.OneSided || p.Emulated) != path.OneSided || strings.Contains(fmt.Sprint(p, p.Skipped), "check") != limited {
				t.Errorf("%s took %v, and skipped %q", caller, p, p.Skipped)
			}
			for name, call := range calls(t.Context(), c) {
				if allowed, err := call(); among(allowed, caller) && err != nil || !among(allowed, caller) && !errors.Is(err, kvstore.ErrDenied) {
					t.Errorf("%s as %s: %v", name, caller, err)
				}
			}
		}
	}, testutil.All...)
}

func TestALimitedSessionThatAsksAnywayGetsNoMemory(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		s := startSecured(t, path, server.Config{})
		full := s.open(t, "admin")
		for _, caller := range []string{"reader", "own-admin"} {
			limited := s.open(t, caller)
			socket := shmSocket(t, full, limited.Secret[:])
			if fds := receiveFiles(socket); fds != nil {
				t.Errorf("%s was given shared memory", caller)
			}
			must(t, socket.Close())
			limited = s.open(t, caller)
			if attached, _ := limited.AttachUCX(t.Context(), &proto.AttachUCX{Mode: full.Info.GetUcxModes()[0]}); attached != nil {
				t.Errorf("%s was given a UCX address", caller)
			}
			wantEnd(t, limited, "is not offered")
		}
	}, testutil.UCXOverTCP, testutil.Emulated, testutil.RDMA)
}

func TestOnlyNodesMaySendTheirRequests(t *testing.T) {
	s := startSecured(t, testutil.GRPC, server.Config{})
	conn, closeConn := attach(t, testutil.GRPC, s.open(t, "admin"))
	defer closeConn()
	fetched := request.WriteOptions{Condition: request.ConditionFetched}
	for _, r := range []request.Request{
		&request.Replicate{Mutation: request.Mutation{Key: "ours/k"}, Epoch: 1, Sequence: 9}, &request.Evict{Bytes: 1},
		&request.Reserve{Key: "ours/k", Handle: 1, AllowNonPrimary: true}, &request.Reserve{Key: "ours/k", Handle: 1, Options: fetched},
		&request.Put{Write: request.Write{Key: "ours/k", Options: fetched}},
	} {
		send(t, conn, request.Append(nil, r, compat.Max))
		frame, err := conn.Receive(t.Context(), 0)
		must(t, err)
		var reply request.Reply
		_, err = reply.Decode(frame, compat.Max)
		must(t, err)
		testutil.WantError(t, reply.Err, kvstore.ErrDenied)
	}
}

func TestALimitedSessionCannotCommitOthersOldBytes(t *testing.T) {
	s := startSecured(t, testutil.GRPC, server.Config{})
	admin := s.mustDial(t, "admin")
	_, err := admin.Put(t.Context(), "private", bytes.Repeat([]byte{0xff}, 7<<20))
	must(t, errors.Join(err, admin.Delete(t.Context(), "private")))
	conn, closeConn := attach(t, testutil.GRPC, s.open(t, "own"))
	defer closeConn()
	var frame []byte
	for _, r := range []request.Request{&request.Reserve{Key: "ours/k", Handle: 1, Size: 1 << 20}, &request.Grow{Handle: 1, Size: 3 << 20}, &request.Commit{Handle: 1, Size: 3 << 20}} {
		frame = request.Append(frame, r, compat.Max)
	}
	send(t, conn, frame)
	_, err = conn.Receive(t.Context(), 0)
	must(t, err)
	if value, _, err := admin.Get(t.Context(), "ours/k"); !bytes.Equal(value, make([]byte, 3<<20)) {
		t.Errorf("the value is not all zeros, or %v", err)
	}
}

func TestStockTensorStoreGetsOnlyWhatIsOpened(t *testing.T) {
	for _, open := range [][]string{nil, {"a/", "ours/"}} {
		s := startSecured(t, testutil.GRPC, server.Config{Security: server.Security{TensorStorePrefixes: open}})
		for key, allowed := range map[string]bool{"ours/k": open != nil, "ours": false} {
			if isDenied(t.Context(), t, s.Addr(), tsgrpc.KvStoreService_Write_FullMethodName, &tsgrpc.WriteRequest{Key: []byte(key)}) == allowed {
				t.Errorf("with %q open, a write of %s went the wrong way", open, key)
			}
		}
		if !isDenied(t.Context(), t, s.Addr(), tsgrpc.KvStoreService_List_FullMethodName, new(tsgrpc.ListRequest)) ||
			!isDenied(t.Context(), t, s.Addr(), proto.Node_Session_FullMethodName, new(emptypb.Empty)) {
			t.Errorf("with %q open, so is more", open)
		}
	}
}

func TestAStalledStreamGivesItsMemoryBack(t *testing.T) {
	node := testutil.Shm.Start(t, server.Config{Memory: 8 << 20, Lease: 500 * time.Millisecond, SessionTimeout: 500 * time.Millisecond})
	stream, err := connectStock(t, node.Addr()).Write(t.Context())
	must(t, err)
	must(t, stream.Send(&tsgrpc.WriteRequest{Key: []byte("k"), ValuePart: make([]byte, 1<<20)}))
	testutil.AwaitStatus(t, node.Addr(), func(s *proto.NodeStatus) bool {
		return !testutil.NothingHeld(s) && slices.ContainsFunc(s.GetHolders(), func(h *proto.Holder) bool { return h.GetToken() == "" && h.GetHeldBytes() == 1<<20 })
	})
	testutil.AwaitStatus(t, node.Addr(), testutil.NothingHeld)
	if _, err := stream.CloseAndRecv(); err == nil {
		t.Error("the stream went on")
	}
}

func TestCallsThatNeverSendAreFewAndEnd(t *testing.T) {
	s := startSecured(t, testutil.GRPC, server.Config{Lease: 500 * time.Millisecond, SessionTimeout: 500 * time.Millisecond})
	channel, err := control.Dial(t.Context(), s.Addr())
	must(t, err)
	defer channel.Close()
	streams := make([]grpc.ClientStream, 65)
	for i := range streams {
		streams[i], err = channel.NewStream(t.Context(), &grpc.StreamDesc{ClientStreams: true}, "/grpc.health.v1.Health/Check")
		must(t, err)
	}
	for i, stream := range slices.Backward(streams) {
		if err := stream.RecvMsg(new(emptypb.Empty)); err == nil || strings.Contains(err.Error(), "limit of 64") != (i == 64) {
			t.Errorf("call %d ended with %v", i, err)
		}
	}
}

func TestAValuePastItsWholeQuotaGetsNoReservation(t *testing.T) {
	s := startSecured(t, testutil.GRPC, server.Config{})
	_, err := control.Call(testutil.As(t, s.callers["admin"]), s.Addr(), proto.NodeClient.Admin,
		&proto.AdminCommand{Action: proto.AdminCommand_ACTION_SET_POLICY, Policy: &proto.PolicyChange{Prefix: []byte("ours/"), QuotaBytes: new(int64(1 << 20))}})
	must(t, err)
	c := s.mustDial(t, "own")
	testutil.Await(t, "the quota", func() bool {
		r, err := c.Reserve(t.Context(), "ours/k", 7<<20)
		if err == nil {
			r.Abort()
		}
		return errors.Is(err, kvstore.ErrFull) && strings.Contains(err.Error(), "quota")
	})
	// A stream asks for more than it needs, but not for more than it may have.
	w, err := c.NewWriter(t.Context(), "ours/k")
	must(t, err)
	_, _ = w.Write(make([]byte, 900<<10))
	_, err = w.Commit()
	must(t, err)
}
