package server_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/server"
)

const otherUser = 12345

// dialAsOtherUser connects from a socket that it gives to otherUser, which only root may do.
func dialAsOtherUser(t *testing.T) func(address string) (net.Conn, error) {
	if os.Geteuid() != 0 {
		t.Skip("only root can act as another user")
	}
	dialer := net.Dialer{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		failure := raw.Control(func(fd uintptr) { err = syscall.Fchown(int(fd), otherUser, -1) })
		return errors.Join(failure, err)
	}}
	return func(address string) (net.Conn, error) { return dialer.Dial("tcp", address) }
}

func TestAPrivateNodeAnswersOtherUsersOnlyItsHealth(t *testing.T) {
	dial := dialAsOtherUser(t)
	node := testutil.GRPC.Start(t, server.Config{Memory: 2 << 20, Partitions: 8, Pprof: true})
	conn, err := grpc.NewClient("passthrough:///"+node.Addr(), grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(_ context.Context, address string) (net.Conn, error) { return dial(address) }))
	must(t, err)
	defer conn.Close()
	for _, method := range server.Methods() {
		err := conn.Invoke(t.Context(), method, new(emptypb.Empty), new(emptypb.Empty))
		isProbe := method == grpc_health_v1.Health_Check_FullMethodName || method == grpc_health_v1.Health_List_FullMethodName
		isRefused := strings.Contains(status.Convert(err).Message(), "does not serve user 12345; see its --allow-users")
		if isProbe && err != nil || !isProbe && !isRefused {
			t.Errorf("%s gave %v", method, err)
		}
	}
	for _, page := range []string{"/metrics", "/debug/pprof/heap"} {
		code, text := testutil.Page(t, dial, client.Credentials{}, node.Addr(), page)
		if code == http.StatusOK || !strings.Contains(text, "--allow-users") {
			t.Errorf("%s gave %d: %.200s", page, code, text)
		}
	}
}

func TestAPrivateNodeTakesNoGossipOrRaftFromOtherUsers(t *testing.T) {
	dial := dialAsOtherUser(t)
	node := testutil.GRPC.Start(t, server.Config{Memory: 2 << 20, Partitions: 8})
	// With no cluster key, anyone can work out a stream's proof.
	keyring, err := auth.NewKeyring(auth.Secrets{})
	must(t, err)
	for i, kind := range []byte{1, 2} {
		conn, err := dial(node.Addr())
		must(t, err)
		_, err = conn.Write(append([]byte{kind}, keyring.Derive(fmt.Sprint("stream ", kind))...))
		must(t, err)
		must(t, conn.SetDeadline(time.Now().Add(testutil.Patience)))
		_, _ = io.ReadAll(conn) // The node hangs up, or resets the connection.
		must(t, conn.Close())
		testutil.Await(t, "the refusal", func() bool {
			_, page := testutil.Page(t, nil, client.Credentials{}, node.Addr(), "/metrics")
			return testutil.Metric(t, page, `remotedram_refusals_total{reason="access"}`) == float64(i+1)
		})
	}
}

func TestWhatLetsOtherUsersIn(t *testing.T) {
	dial := dialAsOtherUser(t)
	const token = "a-secret-of-enough-length"
	for _, c := range []struct {
		security server.Security
		served   bool
	}{
		{server.Security{AllowUsers: []string{"12345"}}, true},
		{server.Security{AllowUsers: []string{"12346"}}, false},
		{server.Security{AllowUsers: []string{"any"}}, true},
		{server.Security{ShmUsers: []string{"12345"}}, true},
		{server.Security{Insecure: true}, true},
		{server.Security{Tokens: "a admin " + token}, true},
		{server.Security{ClusterKey: "the-key-of-this-cluster"}, false},
	} {
		node := testutil.GRPC.Start(t, server.Config{Memory: 2 << 20, Partitions: 8, Security: c.security})
		code, _ := testutil.Page(t, dial, client.Credentials{Token: token}, node.Addr(), "/metrics")
		if (code == http.StatusOK) != c.served {
			t.Errorf("%+v gave %d", c.security, code)
		}
	}
	// TLS alone says nothing of the caller.
	s := testutil.NewSecrets(t)
	node := testutil.GRPC.Start(t, server.Config{Memory: 2 << 20, Partitions: 8, Security: server.Security{CertFile: s.Path(auth.NodeCertFile), KeyFile: s.Path(auth.NodeKeyFile)}})
	code, text := testutil.Page(t, dial, s.With(""), node.Addr(), "/metrics")
	if !strings.Contains(text, "--allow-users") {
		t.Errorf("a node with only TLS gave %d", code)
	}
}

func TestAListOfUsersThatCannotHoldIsAnError(t *testing.T) {
	for words, security := range map[string]server.Security{
		"no user":     {AllowUsers: []string{"no-such-user"}},
		"--insecure":  {AllowUsers: []string{"12345"}, Insecure: true},
		"credentials": {AllowUsers: []string{"12345"}, Tokens: "a admin a-secret-of-enough-length"},
	} {
		_, err := server.Start(t.Context(), server.Config{Listen: "127.0.0.1:0", Memory: 2 << 20, Security: security})
		if !errors.Is(err, server.ErrConfig) || !strings.Contains(err.Error(), words) {
			t.Errorf("%+v gave %v", security, err)
		}
	}
}

// gossipPing returns memberlist's ping, which asks for its answer at a port of 127.0.0.1.
func gossipPing(port int) []byte {
	const pingType, mapOfThree, uint16Follows = "\x00", "\x83", "\xcd" // The body is in MessagePack.
	ping := pingType + mapOfThree + "\xa5SeqNo\x01" + "\xaaSourceAddr\xa4\x7f\x00\x00\x01" + "\xaaSourcePort" + uint16Follows
	return binary.BigEndian.AppendUint16([]byte(ping), uint16(port))
}

func TestWithNoKeyGossipOnLoopbackIgnoresUDP(t *testing.T) {
	node := testutil.GRPC.Start(t, server.Config{Memory: 2 << 20, Partitions: 8})
	listen := func() (*net.TCPListener, int) {
		listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
		must(t, err)
		t.Cleanup(func() { _ = listener.Close() })
		return listener, listener.Addr().(*net.TCPAddr).Port
	}
	afterUDP, udpPort := listen()
	afterStream, streamPort := listen()

	packets, err := net.Dial("udp", node.Addr())
	must(t, err)
	defer packets.Close()
	_, err = packets.Write(gossipPing(udpPort))
	must(t, err)

	keyring, err := auth.NewKeyring(auth.Secrets{})
	must(t, err)
	stream, err := net.Dial("tcp", node.Addr())
	must(t, err)
	defer stream.Close()
	ping := gossipPing(streamPort)
	_, err = fmt.Fprintf(stream, "\x01%s\xff\x00%s%s", keyring.Derive("stream 1"), []byte{byte(len(ping))}, ping)
	must(t, err)

	must(t, afterStream.SetDeadline(time.Now().Add(testutil.Patience)))
	answer, err := afterStream.Accept()
	must(t, err)
	must(t, answer.Close())
	// The ping by UDP went first, so its answer would have come by now.
	must(t, afterUDP.SetDeadline(time.Now().Add(100*time.Millisecond)))
	_, err = afterUDP.Accept()
	testutil.WantError(t, err, os.ErrDeadlineExceeded)
}
