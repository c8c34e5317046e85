package server_test

import (
	"context"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/internal/transport"
	grpcpath "github.com/remotedram/remotedram/internal/transport/grpc"
	"github.com/remotedram/remotedram/internal/transport/shm"
	"github.com/remotedram/remotedram/internal/transport/tcp"
	"github.com/remotedram/remotedram/internal/transport/ucx"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
	"github.com/remotedram/remotedram/server"
)

// A probe of a node that has gone ends by its own timeout.
func TestMain(m *testing.M) {
	goleak.VerifyTestMain(m, goleak.IgnoreAnyFunction("github.com/hashicorp/memberlist.(*Memberlist).probeNode"))
}

var must = testutil.Must

func noise(seed, size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(seed)}).Read(b)
	return b
}

// withBystander starts a node for a test to abuse. Another client's session must
// last through that, and nothing else may remain.
func withBystander(t *testing.T, path testutil.Path, abuse func(address string)) {
	t.Helper()
	node := path.Start(t, server.Config{Memory: 8 << 20, SessionTimeout: time.Hour})
	c := path.Dial(t, node.Addr())
	// A reservation would not survive a reconnect.
	r, err := c.Reserve(t.Context(), "k", 100_000)
	must(t, err)
	abuse(node.Addr())
	must(t, r.Fill(t.Context(), pattern.New(1, 100_000), 0))
	_, err = r.Commit(t.Context())
	must(t, err)
	if value, _, err := c.Get(t.Context(), "k"); pattern.Identify(value) != 1 {
		t.Errorf("the other client's value is wrong, or %v", err)
	}
	testutil.AwaitStatus(t, node.Addr(), func(s *proto.NodeStatus) bool { return s.GetSessions() == 1 && testutil.NothingHeld(s) })
}

func open(t *testing.T, address string) *control.Session {
	t.Helper()
	s, err := control.Open(t.Context(), address)
	must(t, err)
	t.Cleanup(s.Close)
	return s
}

func bestChoice(s *control.Session) ucx.Choice {
	choice := ucx.Choice{Mode: s.Info.GetUcxModes()[0], Transports: "tcp"}
	if choice.Mode == proto.UCXMode_UCX_MODE_RDMA {
		choice.Transports = "ib"
	}
	return choice
}

// attach connects a session's path, with no client on top. It is closed by the function returned.
func attach(t *testing.T, path testutil.Path, s *control.Session) (transport.Conn, func()) {
	t.Helper()
	devices, err := ucx.SelectDevices([]string{path.Devices})
	must(t, err)
	fabric := ucx.NewFabric(devices, ucx.Preference{HostMemory: true})
	var conn transport.Conn
	switch path.Transport {
	case "shm":
		conn, err = shm.Dial(t.Context(), s.Info.GetShmSocket(), s.Info.GetShmUser(), s.Secret, s.Info.GetLayout().GetSize())
	case "ucx":
		conn, _, err = fabric.Dial(t.Context(), bestChoice(s), ucx.Target{Local: s.LocalAddr, Secret: s.Secret, Attach: s.AttachUCX})
	case "tcp":
		conn, err = tcp.Dial(t.Context(), nodeconn.TCPDialer(auth.Anonymous, s.Address, false), s.Secret, s.Timeout)
	default:
		conn, err = grpcpath.Dial(t.Context(), s.Node, s.Secret)
	}
	must(t, err)
	return conn, func() {
		conn.ShutDown()
		conn.Close()
		fabric.Close()
	}
}

func send(t *testing.T, conn transport.Conn, frame []byte) {
	t.Helper()
	must(t, conn.Send(0, append(conn.Buffer(0), frame...)))
}

func reserve(t *testing.T, conn transport.Conn, size uint64) (reply request.Reply) {
	t.Helper()
	send(t, conn, request.Append(nil, &request.Reserve{Key: "held", Handle: 1, Size: size}, compat.Max))
	frame, err := conn.Receive(t.Context(), 0)
	must(t, err)
	_, err = reply.Decode(frame, compat.Max)
	must(t, err)
	must(t, reply.Err)
	conn.Discard(0)
	return reply
}

func wantEnd(t *testing.T, s *control.Session, reason string) {
	t.Helper()
	testutil.Await(t, "the session's end", func() bool { return s.Alive.Err() != nil })
	if cause := context.Cause(s.Alive); !strings.Contains(cause.Error(), reason) {
		t.Errorf("the session ended with %q, want %q", cause, reason)
	}
}

func TestABadFrameEndsOnlyItsSession(t *testing.T) {
	frames := [][]byte{{0}, noise(1, 40_000), request.Append(nil, &request.Put{Write: request.Write{Key: "k"}, Value: noise(2, 100)}, compat.Max)[:50]}
	for _, r := range []request.Request{
		&request.WriteAt{Handle: 1, Offset: 999, Data: []byte("xx")},
		&request.WriteAt{Handle: 1, Offset: 1<<64 - 1, Data: []byte("xx")},
		&request.ReadAt{Handle: 1, Offset: 991, Size: 10},
		&request.Filled{Handle: 1, Offset: 1, Size: 1000},
		&request.Filled{Handle: 2},
		&request.Grow{Handle: 1, Size: 10},
		&request.Commit{Handle: 1, Size: 1001},
		&request.Commit{Handle: 2},
		&request.Reserve{Handle: 1},
		&request.Put{Write: request.Write{Key: strings.Repeat("k", kvstore.MaxKeySize+1)}},
	} {
		frames = append(frames, request.Append(nil, r, compat.Max))
	}
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		withBystander(t, path, func(address string) {
			for _, frame := range frames {
				s := open(t, address)
				conn, closeConn := attach(t, path, s)
				reserve(t, conn, 1000)
				send(t, conn, frame)
				if _, err := conn.Receive(s.Alive, 0); err == nil {
					t.Errorf("the node answered %.20x", frame)
				}
				wantEnd(t, s, "malformed frame")
				closeConn()
			}
		})
	}, testutil.All...)
}

func TestABadBulkCallEndsOnlyItsSession(t *testing.T) {
	withBystander(t, testutil.TCP, func(address string) {
		for _, call := range []struct {
			request request.Request
			payload int
		}{
			{&request.ReadAt{Handle: 1, Offset: 991, Size: 10}, 0},
			{&request.WriteAt{Handle: 1, Offset: 1}, 1000},
			{&request.WriteAt{Handle: 1, Offset: 1<<64 - 1}, 2},
			{&request.WriteAt{Handle: 1}, 0},
			{&request.WriteAt{Handle: 1, Data: []byte("twice")}, 10},
			{&request.Put{Write: request.Write{Key: "k"}, Value: []byte("twice")}, 10},
			{&request.Get{Key: "k", Want: request.WantPin, Handle: 2}, 0},
			{&request.Reserve{Key: "k", Handle: 2, Size: 10}, 0},
		} {
			s := open(t, address)
			conn, closeConn := attach(t, testutil.TCP, s)
			reserve(t, conn, 1000)
			payload := &transport.BulkPayload{Bytes: make([]byte, call.payload), Outgoing: true}
			encode := func(frame []byte) []byte { return request.Append(frame, call.request, compat.Max) }
			if _, err := conn.(transport.BulkConn).CallBulk(t.Context(), payload, encode, func([]byte) error { return nil }); err == nil {
				t.Errorf("the node answered %+v", call)
			}
			wantEnd(t, s, "malformed frame")
			closeConn()
		}
	})
}

// tcpHello opens a connection of the tcp path with these first bytes, and reports whether the node has accepted it.
func tcpHello(t *testing.T, address string, hello ...[]byte) (socket net.Conn, accepted bool) {
	t.Helper()
	socket, err := net.Dial("tcp", address)
	must(t, err)
	t.Cleanup(func() { _ = socket.Close() })
	must(t, socket.SetDeadline(time.Now().Add(testutil.Patience)))
	_, err = socket.Write(slices.Concat(hello...))
	must(t, err)
	answer := []byte{0}
	_, _ = socket.Read(answer) // The node may just hang up.
	return socket, answer[0] == 1
}

// These start the hellos of the tcp path's two kinds of connection.
var forFrames, forBulk = []byte{tcp.FirstByte, 1}, []byte{tcp.FirstByte, 2}

func TestOnlyASessionsSecretOpensItsTCPConnections(t *testing.T) {
	withBystander(t, testutil.TCP, func(address string) {
		s := open(t, address)
		want := func(accepted bool, what string, hello ...[]byte) {
			t.Helper()
			if _, got := tcpHello(t, address, hello...); got != accepted {
				t.Errorf("%s: accepted is %v", what, got)
			}
		}
		want(false, "a wrong secret", forFrames, noise(1, 16))
		want(false, "a secret of zeros", forFrames, make([]byte, 16))
		want(false, "an unknown kind", []byte{tcp.FirstByte, 9}, s.Secret[:])
		want(false, "a bulk connection before the frame connection", forBulk, s.Secret[:])
		want(true, "the frame connection", forFrames, s.Secret[:])
		want(false, "a second frame connection", forFrames, s.Secret[:])
		want(false, "a bulk connection with a wrong secret", forBulk, noise(2, 16))
		for range tcp.MaxBulkConns {
			want(true, "a bulk connection", forBulk, s.Secret[:])
		}
		want(false, "one bulk connection too many", forBulk, s.Secret[:])

		s.Close()
		testutil.AwaitStatus(t, address, func(s *proto.NodeStatus) bool { return s.GetSessions() == 1 })
		want(false, "the secret of an ended session", forBulk, s.Secret[:])
	})
}

func TestGarbageOnATCPConnectionEndsOnlyItsSession(t *testing.T) {
	withBystander(t, testutil.TCP, func(address string) {
		for seed := range 20 {
			s := open(t, address)
			socket, _ := tcpHello(t, address, forFrames, s.Secret[:])
			if seed%2 == 1 {
				socket, _ = tcpHello(t, address, forBulk, s.Secret[:])
			}
			_, _ = socket.Write(noise(seed, 8<<(seed%16))) // The node may hang up before it has read it all.
			wantEnd(t, s, "garbage on a tcp connection")
		}
	})
}

func TestASecretDoesNotStandInForTLS(t *testing.T) {
	node := startSecured(t, testutil.TCP, server.Config{Security: server.Security{MutualTLS: true}})
	withoutCert, withCert := node.callers["admin"], node.callers["admin"]
	withCert.CertFile, withCert.KeyFile = node.secrets.Path(auth.ClientCertFile), node.secrets.Path(auth.ClientKeyFile)
	node.callers["certified"] = withCert
	s := node.open(t, "certified")
	dial := func(credentials client.Credentials) (*tcp.Conn, error) {
		id, _ := auth.From(testutil.As(t, credentials))
		return tcp.Dial(t.Context(), nodeconn.TCPDialer(id, node.Addr(), true), s.Secret, s.Timeout)
	}
	if _, accepted := tcpHello(t, node.Addr(), forFrames, s.Secret[:]); accepted {
		t.Error("a frame connection without TLS was accepted")
	}
	if _, err := dial(withoutCert); err == nil {
		t.Fatal("a frame connection without a certificate was accepted")
	}
	conn, err := dial(withCert)
	must(t, err)
	defer conn.Close()
	defer conn.ShutDown()
	if _, accepted := tcpHello(t, node.Addr(), forBulk, s.Secret[:]); accepted {
		t.Error("a bulk connection without TLS was accepted")
	}
}

// shmSocket connects to the node's Unix socket and says hello.
func shmSocket(t *testing.T, s *control.Session, hello []byte) *net.UnixConn {
	t.Helper()
	socket, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: s.Info.GetShmSocket()})
	must(t, err)
	_, err = socket.Write(hello)
	must(t, err)
	return socket
}

func receiveFiles(socket *net.UnixConn) []int {
	control := make([]byte, unix.CmsgSpace(64))
	_, n, _, _, _ := socket.ReadMsgUnix(make([]byte, 1), control)
	messages, _ := unix.ParseSocketControlMessage(control[:max(n, 0)])
	if len(messages) == 0 {
		return nil
	}
	fds, _ := unix.ParseUnixRights(&messages[0])
	return fds
}

func TestGarbageInARingEndsOnlyItsSession(t *testing.T) {
	withBystander(t, testutil.Shm, func(address string) {
		for seed := range 50 {
			s := open(t, address)
			socket := shmSocket(t, s, s.Secret[:])
			fds := receiveFiles(socket)
			ring, bell := fds[1], fds[2]
			if unix.Ftruncate(ring, 0) == nil {
				t.Fatal("the ring could be shrunk under the node")
			}
			garbage := noise(seed, 1<<20)
			// Every other ring starts with an entry that looks right, so that its cell is decoded.
			garbage[131] |= 2
			if seed%2 == 0 {
				garbage[130], garbage[131] = 0, 1
			}
			_, err := unix.Pwrite(ring, garbage, 0)
			must(t, err)
			_, err = unix.Write(bell, []byte{1, 0, 0, 0, 0, 0, 0, 0})
			must(t, err)
			wantEnd(t, s, "")
			for _, fd := range fds {
				must(t, unix.Close(fd))
			}
			must(t, socket.Close())
		}
	})
}

func TestGarbageOnTheUnixSocketGetsNoMemory(t *testing.T) {
	withBystander(t, testutil.Shm, func(address string) {
		s := open(t, address)
		silent := shmSocket(t, s, []byte("half"))
		t.Cleanup(func() { _ = silent.Close() })
		attached := shmSocket(t, s, s.Secret[:])
		defer attached.Close()
		for _, fd := range receiveFiles(attached) {
			must(t, unix.Close(fd))
		}
		for _, hello := range [][]byte{noise(1, 16), noise(2, 5000), make([]byte, 16), s.Secret[:]} {
			socket := shmSocket(t, s, hello)
			if fds := receiveFiles(socket); fds != nil {
				t.Errorf("%.20x was given memory", hello)
			}
			must(t, socket.Close())
		}
		_, err := attached.Write(noise(3, 100))
		must(t, err)
		wantEnd(t, s, "garbage on the shared-memory socket")
	})
}

func TestGarbageOnTheGRPCPortEndsOnlyItsConnection(t *testing.T) {
	const preface = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\x00\x00\x00\x04\x00\x00\x00\x00\x00"
	withBystander(t, testutil.GRPC, func(address string) {
		for seed := range 30 {
			socket, err := net.Dial("tcp", address)
			must(t, err)
			// The node may hang up before it has read it all.
			_, _ = socket.Write(append([]byte([]string{"", "GET / HTTP/1.1\r\n\r\n", preface}[seed%3]), noise(seed, 1<<(seed%18))...))
			must(t, socket.Close())
		}
		for reason, req := range map[string]*proto.SessionRequest{
			"out of order":      {Request: &proto.SessionRequest_Renew{Renew: &proto.Renew{}}},
			"upgrade the nodes": {Request: &proto.SessionRequest_Open{Open: &proto.Open{ProtocolMin: 99, ProtocolMax: 99}}},
		} {
			s := open(t, address)
			stream, err := s.Node.Session(t.Context())
			must(t, err)
			must(t, stream.Send(req))
			if _, err := stream.Recv(); err == nil || !strings.Contains(err.Error(), reason) {
				t.Errorf("%v gave %v", req, err)
			}
			s.Close()
		}
		s := open(t, address)
		defer s.Close()
		stranger, err := grpcpath.Dial(t.Context(), s.Node, transport.Secret{1})
		must(t, err)
		defer stranger.Close()
		if _, err := stranger.Receive(t.Context(), 0); err == nil || !strings.Contains(err.Error(), "no session") {
			t.Errorf("a stream with a wrong secret gave %v", err)
		}
	})
}

func TestADamagedWorkerAddressEndsOnlyItsSession(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		withBystander(t, path, func(address string) {
			for _, size := range []int{1, 8, 200} {
				s := open(t, address)
				_, _ = s.AttachUCX(t.Context(), &proto.AttachUCX{Mode: s.Info.GetUcxModes()[0], Workers: []*proto.UCXWorker{{Address: noise(1, size)}}})
				wantEnd(t, s, "address is damaged")
			}
		})
	}, testutil.UCXOverTCP, testutil.RDMA)
}

func TestAClientDialsOnlyTheSocketOfANode(t *testing.T) {
	if _, err := shm.Dial(t.Context(), t.TempDir()+"/other", 0, transport.Secret{}, 2<<20); err == nil || !strings.Contains(err.Error(), "not the socket of a node") {
		t.Errorf("got %v", err)
	}
}

func TestAClientRefusesADamagedRkey(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		s := open(t, path.Start(t, server.Config{Memory: 2 << 20}).Addr())
		devices, err := ucx.SelectDevices([]string{path.Devices})
		must(t, err)
		fabric := ucx.NewFabric(devices, ucx.Preference{HostMemory: true})
		defer fabric.Close()
		_, _, err = fabric.Dial(t.Context(), bestChoice(s), ucx.Target{
			Local: s.LocalAddr, Secret: s.Secret,
			Attach: func(ctx context.Context, req *proto.AttachUCX) (*proto.AttachedUCX, error) {
				response, err := s.AttachUCX(ctx, req)
				must(t, err)
				response.GetNics()[0].GetRegions()[0].Rkey[0] ^= 0xff
				return response, nil
			},
		})
		if err == nil || !strings.Contains(err.Error(), "damaged") {
			t.Errorf("got %v", err)
		}
	}, testutil.Emulated, testutil.RDMA)
}
