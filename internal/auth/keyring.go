package auth

import (
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/hex"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/kvstore"
)

// Secrets says where a node's are. Each may be left out.
type Secrets struct {
	Tokens, TokensFile         string
	ClusterKey, ClusterKeyFile string
	CAFile, CertFile, KeyFile  string
	MutualTLS                  bool
	RequireEncryption          bool
	// Users are the only ones whom the node serves, and whose nodes it calls. They stand in for credentials.
	Users Users
}

// Keyring is a node's secrets. It is safe for concurrent use.
type Keyring struct {
	secrets    Secrets
	clusterKey string
	nodeToken  string

	reloading sync.Mutex
	tokens    atomic.Pointer[map[digest]*Grant]
	trust     atomic.Pointer[trust]
}

var nodeGrant = &Grant{Name: "(node)", Role: Node}

// NewKeyring reads the secrets.
func NewKeyring(secrets Secrets) (k *Keyring, err error) {
	k = &Keyring{secrets: secrets}
	switch {
	case !k.HasTLS() && (secrets.MutualTLS || secrets.RequireEncryption || secrets.KeyFile != ""):
		return nil, errors.New("mutual TLS, required encryption and a TLS key all need a certificate; see --secrets or --tls-cert")
	case secrets.MutualTLS && secrets.CAFile == "":
		return nil, errors.New("mutual TLS needs the CA that signs the clients' certificates; see --tls-ca")
	}
	if k.clusterKey, err = secretOf("cluster key", secrets.ClusterKey, secrets.ClusterKeyFile); err != nil {
		return nil, err
	} else if k.clusterKey == "" && k.Secured() {
		k.clusterKey = rand.Text() // or anyone could pass for a node
	}
	k.nodeToken = hex.EncodeToString(k.Derive("node"))
	k.tokens.Store(new(map[digest]*Grant))
	return k, k.Reload()
}

// HasTokens reports whether callers need one.
func (k *Keyring) HasTokens() bool { return k.secrets.Tokens+k.secrets.TokensFile != "" }

// HasTLS reports whether callers need it.
func (k *Keyring) HasTLS() bool { return k.secrets.CertFile != "" }

// Secured reports whether callers need either.
func (k *Keyring) Secured() bool { return k.HasTokens() || k.HasTLS() }

// Derive returns the 32 bytes that all nodes of the cluster have for a purpose.
func (k *Keyring) Derive(purpose string) []byte {
	mac := hmac.New(sha256.New, []byte(k.clusterKey))
	mac.Write([]byte(purpose))
	return mac.Sum(nil)
}

// GossipKey is nil in a cluster with no key.
func (k *Keyring) GossipKey() []byte {
	if k.clusterKey == "" {
		return nil
	}
	return k.Derive("gossip")
}

// Reload reads the tokens and certificates again, and revokes the grants that are gone. After an error nothing has changed.
func (k *Keyring) Reload() (err error) {
	k.reloading.Lock()
	defer k.reloading.Unlock()
	tokens, err := k.readTokens()
	if err != nil {
		return err
	}
	if k.HasTLS() {
		t, err := loadTrust(k.secrets.CAFile, k.secrets.CertFile, k.secrets.KeyFile)
		if err != nil {
			return err
		} else if end := t.own.Leaf.NotAfter; time.Now().After(end) {
			return fmt.Errorf("the certificate %s expired on %s; see `rdram secrets --renew`", parse.Quote(k.secrets.CertFile), end.Format(time.DateOnly))
		}
		k.trust.Store(t)
	}
	old := *k.tokens.Load()
	for d, g := range tokens {
		if same := old[d]; same != nil && same.Name == g.Name && same.Role == g.Role && slices.Equal(same.Prefixes, g.Prefixes) {
			tokens[d] = same
		} else {
			g.valid, g.revoke = context.WithCancel(context.Background())
		}
	}
	k.tokens.Store(&tokens)
	for d, g := range old {
		if tokens[d] != g {
			g.revoke()
		}
	}
	return nil
}

func (k *Keyring) readTokens() (map[digest]*Grant, error) {
	tokens := map[digest]*Grant{}
	if err := parseTokens(k.secrets.Tokens, tokens); err != nil {
		return nil, fmt.Errorf("the tokens: %w", err)
	} else if k.secrets.TokensFile == "" {
		return tokens, nil
	}
	text, err := parse.File(k.secrets.TokensFile)
	if err != nil {
		return nil, unreadable("tokens", err)
	} else if err := parseTokens(text, tokens); err != nil {
		return nil, fmt.Errorf("%s: %w", parse.Quote(k.secrets.TokensFile), err)
	}
	return tokens, nil
}

// Expires returns when the node's certificate does, or zero.
func (k *Keyring) Expires() time.Time {
	if t := k.trust.Load(); t != nil {
		return t.own.Leaf.NotAfter
	}
	return time.Time{}
}

// Identity returns the node's own, toward other nodes.
func (k *Keyring) Identity() *Identity {
	return &Identity{
		RequireEncryption: k.secrets.RequireEncryption, plainToken: true, listeners: k.secrets.Users,
		current: func() *presented { return &presented{k.nodeToken, k.trust.Load()} },
	}
}

// PlainIdentity returns the node's own without its token and TLS.
func (k *Keyring) PlainIdentity() *Identity {
	return &Identity{current: Anonymous.current, listeners: k.secrets.Users}
}

// CheckUser returns a denial if the node is private, and does not serve the user who made a connection.
func (k *Keyring) CheckUser(socket net.Conn) error {
	return k.secrets.Users.CheckCaller(socket, "node")
}

var (
	errNoToken = fmt.Errorf("%w: this node needs a token; set RDRAM_TOKEN or --token-file. Without TLS, one is sent only to loopback, or with --plain-token", kvstore.ErrDenied)
	errToken   = fmt.Errorf("%w: the token, or a node's cluster key, is wrong or revoked", kvstore.ErrDenied)
	errNoTLS   = fmt.Errorf("%w: this node needs TLS; set RDRAM_TLS_CA or --tls-ca", kvstore.ErrDenied)
	errNoCert  = fmt.Errorf("%w: this node needs a client's certificate; see --client-cert", kvstore.ErrDenied)
)

// Authenticate returns the grant of an Authorization header, which may be empty.
func (k *Keyring) Authenticate(header string) (*Grant, error) {
	scheme, token, _ := strings.Cut(header, " ")
	switch token = strings.TrimSpace(token); {
	case hmac.Equal([]byte(token), []byte(k.nodeToken)):
		return nodeGrant, nil
	case !k.HasTokens():
		return Anyone, nil
	case header == "":
		return nil, errNoToken
	}
	if g := (*k.tokens.Load())[digestOf(token)]; g != nil && strings.EqualFold(scheme, "bearer") {
		return g, nil
	}
	return nil, errToken
}

// Plain returns why a connection without TLS counts for nothing, if it does.
func (k *Keyring) Plain() error {
	if k.HasTLS() {
		return errNoTLS
	}
	return nil
}

// Accept starts TLS as the node. A connection with a refusal is kept, so that its calls can be told why they fail.
func (k *Keyring) Accept(socket net.Conn) (_ net.Conn, refusal, err error) {
	t := k.trust.Load()
	// gRPC offers only h2, so all others get HTTP/1.1.
	config := &tls.Config{MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{t.own}, NextProtos: []string{"http/1.1", "h2"}, SessionTicketsDisabled: true}
	if k.secrets.MutualTLS {
		config.ClientAuth = tls.RequestClientCert
	}
	conn := tls.Server(socket, config)
	if err := conn.Handshake(); err != nil || !k.secrets.MutualTLS {
		return abrupt{conn}, nil, err
	}
	if chain := conn.ConnectionState().PeerCertificates; len(chain) == 0 {
		refusal = errNoCert
	} else if err := t.verify(chain, x509.ExtKeyUsageClientAuth); err != nil {
		refusal = fmt.Errorf("%w: the client's certificate is not trusted: %.300q", kvstore.ErrDenied, err.Error())
	}
	return abrupt{conn}, refusal, nil
}
