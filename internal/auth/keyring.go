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

// Secrets says where a node's secrets are. Every field is optional.
type Secrets struct {
	Tokens, TokensFile         string
	ClusterKey, ClusterKeyFile string
	CAFile, CertFile, KeyFile  string
	MutualTLS                  bool
	RequireEncryption          bool
	// Users takes the place of credentials on a node that has none. The node then serves only these users, and calls
	// only nodes that they run.
	Users Users
}

// Keyring holds a node's secrets, and authenticates its callers. It is safe for concurrent use.
type Keyring struct {
	secrets    Secrets
	clusterKey string
	// nodeToken is the token that nodes present to each other. It is derived from clusterKey.
	nodeToken string

	// reloadMu is held to replace tokens and tls. Readers only load them, and never change what they point to.
	reloadMu sync.Mutex
	tokens   atomic.Pointer[map[digest]*Grant]
	tls      atomic.Pointer[tlsMaterial]
}

// nodeGrant is the grant of a caller that has the cluster's key.
var nodeGrant = &Grant{Name: "(node)", Role: Node}

// NewKeyring checks that the settings are consistent, and reads the secrets.
func NewKeyring(secrets Secrets) (k *Keyring, err error) {
	k = &Keyring{secrets: secrets}
	switch {
	case !k.HasTLS() && (secrets.MutualTLS || secrets.RequireEncryption || secrets.KeyFile != ""):
		return nil, errors.New("mutual TLS, required encryption and a TLS key all need a certificate; see --secrets or --tls-cert")
	case secrets.MutualTLS && secrets.CAFile == "":
		return nil, errors.New("mutual TLS needs the CA that signs the clients' certificates; see --tls-ca")
	}
	k.clusterKey, err = readSecret("cluster key", secrets.ClusterKey, secrets.ClusterKeyFile)
	if err != nil {
		return nil, err
	} else if k.clusterKey == "" && k.Secured() {
		k.clusterKey = rand.Text() // With an empty key, anyone could derive the nodes' token.
	}
	k.nodeToken = hex.EncodeToString(k.Derive("node"))
	k.tokens.Store(new(map[digest]*Grant))
	return k, k.Reload()
}

// HasTokens reports whether callers need a token.
func (k *Keyring) HasTokens() bool { return k.secrets.Tokens+k.secrets.TokensFile != "" }

// HasTLS reports whether callers must use TLS.
func (k *Keyring) HasTLS() bool { return k.secrets.CertFile != "" }

// Secured reports whether callers need a token or TLS.
func (k *Keyring) Secured() bool { return k.HasTokens() || k.HasTLS() }

// Derive returns a 32-byte secret for one purpose, which is the same on all nodes that have the cluster's key. It
// reveals nothing about that key, or about the secret for another purpose.
func (k *Keyring) Derive(purpose string) []byte {
	mac := hmac.New(sha256.New, []byte(k.clusterKey))
	mac.Write([]byte(purpose))
	return mac.Sum(nil)
}

// GossipKey returns the key that encrypts gossip, or nil if the cluster has no key.
func (k *Keyring) GossipKey() []byte {
	if k.clusterKey == "" {
		return nil
	}
	return k.Derive("gossip")
}

// Reload reads the tokens and certificates again. A token whose line is unchanged keeps its grant, so its sessions go
// on. The grants of all other old tokens are revoked. New certificates apply to new connections. After an error nothing
// has changed.
func (k *Keyring) Reload() (err error) {
	k.reloadMu.Lock()
	defer k.reloadMu.Unlock()
	tokens, err := k.readTokens()
	if err != nil {
		return err
	}
	if k.HasTLS() {
		t, err := loadTLSMaterial(k.secrets.CAFile, k.secrets.CertFile, k.secrets.KeyFile)
		if err != nil {
			return err
		} else if end := t.cert.Leaf.NotAfter; time.Now().After(end) {
			return fmt.Errorf("the certificate %s expired on %s; see `rdram secrets --renew`", parse.Quote(k.secrets.CertFile), end.Format(time.DateOnly))
		}
		k.tls.Store(t)
	}
	old := *k.tokens.Load()
	for d, g := range tokens {
		if same := old[d]; same != nil && same.Name == g.Name && same.Role == g.Role && slices.Equal(same.Prefixes, g.Prefixes) {
			tokens[d] = same
		} else {
			g.valid, g.revoke = context.WithCancel(context.Background())
		}
	}
	// Publish the new tokens before revoking, so that a caller who reconnects cannot get a revoked grant.
	k.tokens.Store(&tokens)
	for d, g := range old {
		if tokens[d] != g {
			g.revoke()
		}
	}
	return nil
}

// readTokens merges the tokens that were given as text with the tokens in the file.
func (k *Keyring) readTokens() (map[digest]*Grant, error) {
	tokens := map[digest]*Grant{}
	if err := parseTokens(k.secrets.Tokens, tokens); err != nil {
		return nil, fmt.Errorf("the tokens: %w", err)
	} else if k.secrets.TokensFile == "" {
		return tokens, nil
	}
	text, err := parse.File(k.secrets.TokensFile)
	if err != nil {
		return nil, secretFileError("tokens", err)
	} else if err := parseTokens(text, tokens); err != nil {
		return nil, fmt.Errorf("%s: %w", parse.Quote(k.secrets.TokensFile), err)
	}
	return tokens, nil
}

// Expires returns the time at which the node's certificate expires, or the zero time if it has none.
func (k *Keyring) Expires() time.Time {
	if t := k.tls.Load(); t != nil {
		return t.cert.Leaf.NotAfter
	}
	return time.Time{}
}

// Identity returns the identity with which this node calls other nodes. It follows reloads.
func (k *Keyring) Identity() *Identity {
	return &Identity{
		RequireEncryption: k.secrets.RequireEncryption, plainToken: true, trustedListeners: k.secrets.Users,
		current: func() *loadedCredentials { return &loadedCredentials{k.nodeToken, k.tls.Load()} },
	}
}

// PlainIdentity is like [Keyring.Identity], but has no token and does not use TLS. It still checks who listens.
func (k *Keyring) PlainIdentity() *Identity {
	return &Identity{current: Anonymous.current, trustedListeners: k.secrets.Users}
}

// CheckUser returns a denial if the node serves only some users, and none of them made this connection.
func (k *Keyring) CheckUser(socket net.Conn) error {
	return k.secrets.Users.CheckCaller(socket, "node")
}

var (
	errNoToken    = fmt.Errorf("%w: this node needs a token; set RDRAM_TOKEN or --token-file. Without TLS, one is sent only to loopback, or with --plain-token", kvstore.ErrDenied)
	errWrongToken = fmt.Errorf("%w: the token, or a node's cluster key, is wrong or revoked", kvstore.ErrDenied)
	errNoTLS      = fmt.Errorf("%w: this node needs TLS; set RDRAM_TLS_CA or --tls-ca", kvstore.ErrDenied)
	errNoCert     = fmt.Errorf("%w: this node needs a client's certificate; see --client-cert", kvstore.ErrDenied)
)

// Authenticate returns the grant for an Authorization header, "Bearer TOKEN". The header may be empty.
func (k *Keyring) Authenticate(header string) (*Grant, error) {
	scheme, token, _ := strings.Cut(header, " ")
	token = strings.TrimSpace(token)
	switch {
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
	return nil, errWrongToken
}

// CheckPlaintext returns the denial for a connection that does not use TLS, or nil if the node accepts such connections.
func (k *Keyring) CheckPlaintext() error {
	if k.HasTLS() {
		return errNoTLS
	}
	return nil
}

// Accept runs the node's side of the TLS handshake, and needs [Keyring.HasTLS]. err means that the handshake failed.
// refusal means that it succeeded, but that the node requires a client certificate and got no trusted one. The caller
// should keep such a connection and fail its calls with refusal, so that the client learns why.
func (k *Keyring) Accept(socket net.Conn) (_ net.Conn, refusal, err error) {
	t := k.tls.Load()
	// The server's order decides the protocol. gRPC offers only h2, and every other client gets HTTP/1.1.
	config := &tls.Config{MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{t.cert}, NextProtos: []string{"http/1.1", "h2"}, SessionTicketsDisabled: true}
	if k.secrets.MutualTLS {
		config.ClientAuth = tls.RequestClientCert
	}
	conn := tls.Server(socket, config)
	if err := conn.Handshake(); err != nil || !k.secrets.MutualTLS {
		return abruptCloseConn{conn}, nil, err
	}
	if chain := conn.ConnectionState().PeerCertificates; len(chain) == 0 {
		refusal = errNoCert
	} else if err := t.verify(chain, x509.ExtKeyUsageClientAuth); err != nil {
		refusal = fmt.Errorf("%w: the client's certificate is not trusted: %.300q", kvstore.ErrDenied, err.Error())
	}
	return abruptCloseConn{conn}, refusal, nil
}
