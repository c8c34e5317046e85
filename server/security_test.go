package server_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/server"
)

func wantDenied(t *testing.T, err error, words string) {
	t.Helper()
	if !errors.Is(err, kvstore.ErrDenied) || !strings.Contains(err.Error(), words) {
		t.Errorf("got %v, want a denial that says %q", err, words)
	}
}

func TestRevokingATokenEndsOnlyItsSessions(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		s := startSecured(t, path, server.Config{})
		options := []client.Option{client.WithTransport(path.Transport), client.WithDevices(path.Devices)}
		revoked, kept := s.mustDial(t, "writer", options...), s.mustDial(t, "admin", options...)
		// A reservation would not survive a reconnect.
		lost, err := revoked.Reserve(t.Context(), "lost", 100)
		must(t, err)
		lasting, err := kept.Reserve(t.Context(), "lasting", 100)
		must(t, err)
		tokens := s.secrets.Read(auth.TokensFile)

		must(t, os.WriteFile(s.secrets.Path(auth.TokensFile), []byte("half a li"), 0o600))
		if s.Reload() == nil {
			t.Error("a broken file was loaded")
		}
		s.mustDial(t, "writer", options...)

		must(t, os.WriteFile(s.secrets.Path(auth.TokensFile), []byte(regexp.MustCompile(`(?m)^writer .*`).ReplaceAllString(tokens, "")), 0o600))
		s.callers["new"] = s.secrets.Add("new", auth.ReadWrite, "")
		must(t, s.Reload())
		testutil.Await(t, "the denial", func() bool {
			_, _, err := revoked.Get(t.Context(), "k")
			return errors.Is(err, kvstore.ErrDenied)
		})
		if _, err := lost.Commit(t.Context()); err == nil {
			t.Error("a revoked token has committed")
		}
		_, err = lasting.Commit(t.Context())
		must(t, err)
		s.mustDial(t, "new", options...)
	}, testutil.AbruptWithUCX...)
}

func TestMutualTLSAndItsReload(t *testing.T) {
	s, stranger := startSecured(t, testutil.GRPC, server.Config{Security: server.Security{MutualTLS: true}}), testutil.NewSecrets(t)
	dial := func(ca, cert testutil.Secrets) error {
		c := client.Credentials{Token: s.secrets.Admin().Token, CAFile: ca.Path(auth.CAFile), CertFile: cert.Path(auth.ClientCertFile), KeyFile: cert.Path(auth.ClientKeyFile)}
		_, err := control.Status(testutil.As(t, c), s.Addr())
		return err
	}
	_, err := s.dial(t, "admin")
	wantDenied(t, err, "needs a client's certificate")
	wantDenied(t, dial(s.secrets, stranger), "client's certificate is not trusted")
	wantDenied(t, dial(stranger, s.secrets), "certificate of the node")
	must(t, dial(s.secrets, s.secrets))

	for _, name := range []string{auth.CAFile, auth.NodeCertFile, auth.NodeKeyFile} {
		must(t, os.WriteFile(s.secrets.Path(name), []byte(stranger.Read(name)), 0o600))
	}
	must(t, s.Reload())
	must(t, dial(stranger, stranger))
	wantDenied(t, dial(stranger, s.secrets), "client's certificate is not trusted")
}

func TestAClientsCertificateDoesNotMakeANode(t *testing.T) {
	s := testutil.NewSecrets(t)
	node := testutil.GRPC.Start(t, server.Config{Memory: 2 << 20, Security: server.Security{CertFile: s.Path(auth.ClientCertFile), KeyFile: s.Path(auth.ClientKeyFile), CAFile: s.Path(auth.CAFile), ClusterKey: "the-key-of-this-cluster"}, Join: []string{"127.0.0.1:1"}})
	_, err := control.Status(testutil.As(t, s.Admin()), node.Addr())
	wantDenied(t, err, "is not trusted")
}

func TestRequiredEncryptionTakesNoOpenPath(t *testing.T) {
	s := startSecured(t, testutil.Shm, server.Config{})
	strict := s.callers["admin"]
	strict.RequireEncryption = true
	s.callers["strict"] = strict
	if p := s.mustDial(t, "strict").Path(); p.Name != "tcp" || !p.Encrypted {
		t.Errorf("the path is %v", p)
	}
	if p := s.mustDial(t, "strict", client.WithTransport("grpc")).Path(); p.Name != "grpc" || !p.Encrypted {
		t.Errorf("the path is %v", p)
	}
	if p := s.mustDial(t, "admin").Path(); p.Name != "shm" || p.Encrypted {
		t.Errorf("the path is %v", p)
	}
	open := testutil.Shm.Start(t, server.Config{Memory: 2 << 20})
	_, err := client.Dial(t.Context(), open.Addr(), client.WithCredentials(client.Credentials{RequireEncryption: true}))
	wantDenied(t, err, "has no TLS")

	demanding := startSecured(t, testutil.Shm, server.Config{Security: server.Security{RequireEncryption: true}})
	if p := demanding.mustDial(t, "admin").Path(); p.Name != "tcp" || !p.Encrypted {
		t.Errorf("the path is %v", p)
	}
	for _, transport := range []string{"shm", "ucx"} {
		if _, err := s.dial(t, "strict", client.WithTransport(transport)); err == nil {
			t.Errorf("%s passed for encrypted", transport)
		}
		if _, err := demanding.dial(t, "admin", client.WithTransport(transport)); err == nil {
			t.Errorf("a node that requires encryption offered %s", transport)
		}
	}
}

func TestANodeWithOtherSecretsIsRefused(t *testing.T) {
	s := startSecured(t, testutil.GRPC, server.Config{})
	for _, security := range []server.Security{{}, {Secrets: testutil.NewSecrets(t).Dir}, {Secrets: s.secrets.Dir, ClusterKey: "the-key-of-another-cluster"}} {
		_, err := server.Start(t.Context(), server.Config{Listen: "127.0.0.1:0", Memory: 2 << 20, Devices: []string{"none"}, Join: []string{s.Addr()}, Security: security})
		wantDenied(t, err, "different secrets")
	}
	// Raft's and gossip's streams, with TLS and a token but not the key.
	for i, kind := range []byte{1, 2} {
		id, _ := auth.From(testutil.As(t, s.callers["admin"]))
		conn, err := id.Dial(t.Context(), s.Addr())
		must(t, err)
		_, err = conn.Write(append([]byte{kind}, make([]byte, 32)...))
		must(t, err)
		if answer, _ := io.ReadAll(conn); len(answer) > 0 {
			t.Errorf("stream %d was answered", i)
		}
		must(t, conn.Close())
	}
	testutil.Await(t, "the refusals", func() bool {
		_, page := testutil.Page(t, nil, s.callers["reader"], s.Addr(), "/metrics")
		return testutil.Metric(t, page, `remotedram_refusals_total{reason="access"}`) == 4
	})
}

func TestGossipIsEncrypted(t *testing.T) {
	config := server.Config{Memory: 2 << 20, Partitions: 8, BootstrapExpect: 2, Security: server.Security{ClusterKey: "the-key-of-this-cluster"}}
	first := testutil.GRPC.Start(t, config)
	config.Join = []string{first.Addr()}
	second := testutil.GRPC.Start(t, config)
	testutil.AwaitCluster(t, first.Addr(), testutil.Healthy(2))
	name := testutil.Status(t, second.Addr()).GetIncarnation()
	must(t, second.Close())
	// The first goes on probing the second's port, by name.
	socket, err := net.ListenPacket("udp", second.Addr())
	must(t, err)
	must(t, socket.SetDeadline(time.Now().Add(testutil.Patience)))
	var heard []byte
	for range 2 {
		packet := make([]byte, 2000)
		n, _, err := socket.ReadFrom(packet)
		must(t, err)
		heard = append(heard, packet[:n]...)
	}
	must(t, errors.Join(socket.Close(), first.Close()))
	// An encrypted packet starts with the version of its encryption, and any other with the mark of its checksum.
	if heard[0] > 1 || strings.Contains(string(heard), name) {
		t.Errorf("it said %q", heard)
	}
}

func TestStandardGRPCToolsWork(t *testing.T) {
	s := startSecured(t, testutil.GRPC, server.Config{})
	conn, err := grpc.NewClient("passthrough:///"+s.Addr(), grpc.WithNoProxy(), grpc.WithTransportCredentials(credentials.NewTLS(testutil.StandardTLS(t, s.callers["none"]))))
	must(t, err)
	defer conn.Close()
	if health, err := grpc_health_v1.NewHealthClient(conn).Check(t.Context(), nil); health.GetStatus() != grpc_health_v1.HealthCheckResponse_SERVING {
		t.Errorf("the health is %v, or %v", health, err)
	}
	waiting := testutil.GRPC.Start(t, server.Config{Memory: 2 << 20, BootstrapExpect: 2})
	channel, err := control.Dial(t.Context(), waiting.Addr())
	must(t, err)
	defer channel.Close()
	if health, err := grpc_health_v1.NewHealthClient(channel).Check(t.Context(), nil); health.GetStatus() != grpc_health_v1.HealthCheckResponse_NOT_SERVING {
		t.Errorf("with no cluster the health is %v, or %v", health, err)
	}
}

func TestPrintedSettingsHideTheirSecrets(t *testing.T) {
	const secret = "a-secret-of-enough-length"
	for _, verb := range []string{"%v", "%+v", "%#v", "%s"} {
		if text := fmt.Sprintf(verb+verb, server.Config{Security: server.Security{Tokens: secret, ClusterKey: secret}}, client.Credentials{Token: secret}); strings.Contains(text, secret) {
			t.Error(text)
		}
	}
}
