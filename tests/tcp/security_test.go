package tcp

import (
	"bytes"
	"context"
	"slices"
	"testing"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/kvstore/kvstoretest"
	"github.com/remotedram/remotedram/server"
)

// tokensOnly returns the settings of a node that has tokens and no TLS.
func tokensOnly(s testutil.Secrets) server.Security {
	return server.Security{TokensFile: s.Path(auth.TokensFile), ClusterKeyFile: s.Path(auth.ClusterKeyFile)}
}

func TestConformanceUnderMutualTLS(t *testing.T) {
	s := testutil.NewSecrets(t)
	node := start(t, server.Config{Memory: 32 << 20, Security: server.Security{Secrets: s.Dir, MutualTLS: true, RequireEncryption: true}})
	credentials := s.Admin()
	credentials.CertFile, credentials.KeyFile = s.Path(auth.ClientCertFile), s.Path(auth.ClientKeyFile)
	c := dial(t, node, credentials)
	if path := c.Path().String(); path != "tcp (two-sided, encrypted)" {
		t.Errorf("the path is %s", path)
	}
	kvstoretest.Run(t, c)
}

// reads is the part of the conformance suite's store that a read-only token may call.
type reads interface {
	Get(ctx context.Context, key string, opts ...kvstore.ReadOption) ([]byte, kvstore.Info, error)
	GetInto(ctx context.Context, key string, dst []byte, opts ...kvstore.ReadOption) (int, kvstore.Info, error)
	GetParts(ctx context.Context, key string, parts []kvstore.Part, opts ...kvstore.ReadOption) (kvstore.Info, error)
	Stat(ctx context.Context, key string, opts ...kvstore.ReadOption) (kvstore.Info, error)
	List(ctx context.Context, q kvstore.Query) (kvstore.Page, error)
	GetBatch(ctx context.Context, batch []kvstore.Read) error
	StatBatch(ctx context.Context, batch []kvstore.Read) error
}

// The suite writes keys of every prefix, which no limited token may. So only its reads have one.
func TestConformanceWithALimitedToken(t *testing.T) {
	s := testutil.NewSecrets(t)
	token := s.Add("reader", auth.ReadOnly, "").Token
	node := start(t, server.Config{Memory: 32 << 20, Security: tokensOnly(s)})
	reader := dial(t, node, client.Credentials{Token: token})
	if path := reader.Path().String(); path != "tcp (two-sided, checked)" {
		t.Errorf("the path is %s", path)
	}
	// The writer's methods are embedded more deeply, so the reader's hide them.
	type writer struct{ *client.Client }
	kvstoretest.Run(t, struct {
		reads
		writer
	}{reader, writer{dial(t, node, client.Credentials{Token: s.Admin().Token})}})
}

func TestNoKeyOrValueIsInTheClearUnderTLS(t *testing.T) {
	const key = "a-key-that-is-nobody-elses-business"
	s := testutil.NewSecrets(t)
	// The node without TLS shows that the proxy would find them.
	for _, withTLS := range []bool{false, true} {
		security, credentials := server.Security{Secrets: s.Dir}, s.Admin()
		if !withTLS {
			security, credentials.CAFile = tokensOnly(s), ""
		}
		c, p := dialProxied(t, start(t, server.Config{Memory: 16 << 20, Security: security}), credentials)
		secrets := [][]byte{[]byte(key)}
		for _, size := range []int{100, 100_000, 5 << 20} {
			put(t, c, key, 1, size)
			wantValue(t, c, key, 1)
			secrets = append(secrets, pattern.New(1, size)[:64])
		}
		for _, toNode := range []bool{true, false} {
			wire := slices.Concat(p.bytesOf(flow{other, toNode}), p.bytesOf(flow{frames, toNode}), p.bytesOf(flow{bulk, toNode}))
			if len(wire) < 5<<20 {
				t.Fatalf("only %d bytes have passed the proxy", len(wire))
			}
			for i, secret := range secrets {
				isSent := toNode || i > 0
				if found := bytes.Contains(wire, secret); found != (isSent && !withTLS) {
					t.Errorf("with TLS %v, to the node %v: found is %v for %.40q", withTLS, toNode, found, secret)
				}
			}
		}
	}
}

// A client that stalls such a payload until its session has ended would read whatever the memory holds next.
func TestALimitedTokenGetsNoZeroCopyPayload(t *testing.T) {
	s := testutil.NewSecrets(t)
	admin := client.Credentials{Token: s.Admin().Token}
	tokens := []string{s.Add("reader", auth.ReadOnly, "").Token, s.Add("own", auth.ReadWrite, "k").Token}
	node := start(t, server.Config{Memory: 8 << 20, Security: tokensOnly(s)})
	put(t, dial(t, node, admin), "k", 1, 4<<20)
	_, stalled, result := stallZeroCopyGet(t, node, admin, make([]byte, 4<<20))
	stalled.end()
	must(t, <-result)
	for _, token := range tokens {
		c, p := dialProxied(t, node, client.Credentials{Token: token})
		wantValue(t, c, "k", 1)
		if sent := len(p.bytesOf(flow{bulk, false})); sent < 8<<20 || p.sawZeroCopy() {
			t.Errorf("bulk connections have carried %d bytes, and zero-copy is %v", sent, p.sawZeroCopy())
		}
	}
}
