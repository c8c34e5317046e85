package auth

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"sync/atomic"

	"github.com/remotedram/remotedram/internal/base/fork"
	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/kvstore"
)

// Credentials is the internal form of client.Credentials, which documents the fields.
type Credentials struct {
	Token, TokenFile              string
	CAFile, CertFile, KeyFile     string
	RequireEncryption, PlainToken bool
}

// NoTLS is the value of [Credentials.CAFile] that turns TLS off, whatever the environment says.
const NoTLS = "none"

// Identity is how one caller connects to nodes, and what it presents to them. It is safe for concurrent use.
type Identity struct {
	// RequireEncryption allows only the paths that have TLS.
	RequireEncryption bool
	// plainToken lets the token leave the host without TLS.
	plainToken bool
	// current returns the credentials to use for a new connection.
	current func() *loadedCredentials
	// trustedListeners limits connections on loopback to ports that these users listen on. Only nodes set it.
	trustedListeners Users
}

// loadedCredentials is the contents of a caller's credential files. tls is nil if the caller does not use TLS.
type loadedCredentials struct {
	token string
	tls   *tlsMaterial
}

// Anonymous is the identity that has no token and does not use TLS.
var Anonymous = &Identity{current: func() *loadedCredentials { return new(loadedCredentials) }}

// Identity returns the identity for these credentials, with the environment filling in what they lack. It fails if
// their files are unusable now. The identity reads the files again for each connection, so that they can be replaced
// while the program runs. If they have become unusable, it keeps their last good contents.
func (c Credentials) Identity(getenv func(string) string) (*Identity, error) {
	if c.Token == "" && c.TokenFile == "" {
		c.Token, c.TokenFile = getenv("RDRAM_TOKEN"), getenv("RDRAM_TOKEN_FILE")
	}
	if c.Token != "" {
		c.TokenFile = ""
	}
	c.CAFile = cmp.Or(c.CAFile, getenv("RDRAM_TLS_CA"))
	if c.CertFile == "" {
		c.CertFile, c.KeyFile = getenv("RDRAM_CLIENT_CERT"), cmp.Or(c.KeyFile, getenv("RDRAM_CLIENT_KEY"))
	}
	for name, value := range map[string]*bool{"RDRAM_REQUIRE_ENCRYPTION": &c.RequireEncryption, "RDRAM_PLAIN_TOKEN": &c.PlainToken} {
		on, err := parse.Switch(cmp.Or(getenv(name), "false"))
		if err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
		*value = *value || on
	}
	if c.RequireEncryption && c.CAFile == NoTLS {
		return nil, errors.New("encryption is required, but TLS is turned off")
	}
	first, err := c.read()
	if err != nil {
		return nil, err
	}
	var last atomic.Pointer[loadedCredentials]
	last.Store(first)
	return &Identity{RequireEncryption: c.RequireEncryption, plainToken: c.PlainToken, current: func() *loadedCredentials {
		if again, err := c.read(); err == nil {
			last.Store(again)
		}
		return last.Load()
	}}, nil
}

// read loads the credentials' files. Naming any TLS file turns TLS on, and so does requiring encryption.
func (c *Credentials) read() (loaded *loadedCredentials, err error) {
	loaded = new(loadedCredentials)
	loaded.token, err = readSecret("token", c.Token, c.TokenFile)
	if err == nil && c.CAFile != NoTLS && (c.CAFile+c.CertFile+c.KeyFile != "" || c.RequireEncryption) {
		loaded.tls, err = loadTLSMaterial(c.CAFile, c.CertFile, c.KeyFile)
	}
	return loaded, err
}

// Conn is a connection to a node.
type Conn struct {
	net.Conn
	// Token is the token to send on this connection. It is empty if there is none, or if sending it would be unsafe.
	Token     string
	Encrypted bool
}

// Dial connects to a node at HOST:PORT, and completes the TLS handshake if the identity uses TLS. It never falls back
// to a connection without TLS. A node that has no TLS, or an untrusted certificate, gives [kvstore.ErrDenied].
func (id *Identity) Dial(ctx context.Context, address string) (*Conn, error) {
	return id.DialOver(ctx, address, func(socket *net.TCPConn) net.Conn { return socket })
}

// DialOver is Dial, with a layer of the caller's own between the socket and any TLS.
func (id *Identity) DialOver(ctx context.Context, address string, layer func(*net.TCPConn) net.Conn) (*Conn, error) {
	socket, err := fork.Dial(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	if err := id.trustedListeners.checkListener(socket); err != nil {
		_ = socket.Close()
		return nil, err
	}
	socket = layer(socket.(*net.TCPConn))
	creds := id.current()
	if creds.tls == nil && (id.plainToken || isLoopback(socket)) {
		return &Conn{Conn: socket, Token: creds.token}, nil
	} else if creds.tls == nil {
		return &Conn{Conn: socket}, nil
	}
	host, _, _ := net.SplitHostPort(address)
	conn := creds.tls.newClient(socket, host)
	err = conn.HandshakeContext(ctx)
	if err == nil {
		return &Conn{abruptCloseConn{conn}, creds.token, true}, nil
	}
	_ = socket.Close()
	switch {
	case errors.As(err, new(tls.RecordHeaderError)):
		return nil, fmt.Errorf("%w: the node at %s has no TLS, and this side is set up for it; see --tls-ca", kvstore.ErrDenied, address)
	case errors.As(err, new(untrustedCertError)):
		return nil, fmt.Errorf("%w: the certificate of the node at %s is not trusted: %.300q; see --tls-ca", kvstore.ErrDenied, address, err.Error())
	default:
		return nil, fmt.Errorf("start TLS with %s: %w", address, err)
	}
}

type identityKey struct{}

// With returns a context that carries id. Code that dials a node takes its identity from the context.
func With(ctx context.Context, id *Identity) context.Context {
	return context.WithValue(ctx, identityKey{}, id)
}

// From returns the identity that [With] put in ctx. If there is none, it returns [Anonymous] and false.
func From(ctx context.Context) (*Identity, bool) {
	id, found := ctx.Value(identityKey{}).(*Identity)
	return cmp.Or(id, Anonymous), found
}
