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

// Credentials has the fields of the client's.
type Credentials struct {
	Token, TokenFile              string
	CAFile, CertFile, KeyFile     string
	RequireEncryption, PlainToken bool
}

// NoTLS is the CAFile that turns TLS off, whatever the environment says.
const NoTLS = "none"

// Identity is how one caller reaches nodes, and what it shows them.
type Identity struct {
	// RequireEncryption allows no path but gRPC over TLS.
	RequireEncryption bool
	// plainToken lets the token leave the host without TLS.
	plainToken bool
	current    func() *presented
	// listeners are the users whose ports on loopback it connects to.
	listeners Users
}

// presented has a nil trust without TLS.
type presented struct {
	token string
	trust *trust
}

// Anonymous has no token, and no TLS.
var Anonymous = &Identity{current: func() *presented { return new(presented) }}

// Identity fills in from the environment what the credentials lack. It reads their files again
// for each connection, so that they can be replaced. Files that have become unusable change nothing.
func (c Credentials) Identity(getenv func(string) string) (*Identity, error) {
	if c.Token == "" && c.TokenFile == "" {
		c.Token, c.TokenFile = getenv("RDRAM_TOKEN"), getenv("RDRAM_TOKEN_FILE")
	}
	if c.Token != "" {
		c.TokenFile = ""
	}
	if c.CAFile = cmp.Or(c.CAFile, getenv("RDRAM_TLS_CA")); c.CertFile == "" {
		c.CertFile, c.KeyFile = getenv("RDRAM_CLIENT_CERT"), cmp.Or(c.KeyFile, getenv("RDRAM_CLIENT_KEY"))
	}
	for name, value := range map[string]*bool{"RDRAM_REQUIRE_ENCRYPTION": &c.RequireEncryption, "RDRAM_PLAIN_TOKEN": &c.PlainToken} {
		on, err := parse.Switch(cmp.Or(getenv(name), "false"))
		if *value = *value || on; err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
	}
	if c.RequireEncryption && c.CAFile == NoTLS {
		return nil, errors.New("encryption is required, but TLS is turned off")
	}
	first, err := c.read()
	if err != nil {
		return nil, err
	}
	var last atomic.Pointer[presented]
	last.Store(first)
	return &Identity{RequireEncryption: c.RequireEncryption, plainToken: c.PlainToken, current: func() *presented {
		if again, err := c.read(); err == nil {
			last.Store(again)
		}
		return last.Load()
	}}, nil
}

func (c *Credentials) read() (p *presented, err error) {
	p = new(presented)
	if p.token, err = secretOf("token", c.Token, c.TokenFile); err == nil && c.CAFile != NoTLS && (c.CAFile+c.CertFile+c.KeyFile != "" || c.RequireEncryption) {
		p.trust, err = loadTrust(c.CAFile, c.CertFile, c.KeyFile)
	}
	return p, err
}

// Conn is a connection to a node.
type Conn struct {
	net.Conn
	// Token is the one to send on it, if any.
	Token     string
	Encrypted bool
}

// Dial connects to a HOST:PORT. An identity that has TLS never does without.
func (id *Identity) Dial(ctx context.Context, address string) (*Conn, error) {
	socket, err := fork.Dial(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	err = id.listeners.checkListener(socket)
	if err != nil {
		_ = socket.Close()
		return nil, err
	}
	p := id.current()
	if p.trust == nil && (id.plainToken || isLoopback(socket)) {
		return &Conn{Conn: socket, Token: p.token}, nil
	} else if p.trust == nil {
		return &Conn{Conn: socket}, nil
	}
	host, _, _ := net.SplitHostPort(address)
	conn := p.trust.client(socket, host)
	if err = conn.HandshakeContext(ctx); err == nil {
		return &Conn{abrupt{conn}, p.token, true}, nil
	}
	switch _ = socket.Close(); {
	case errors.As(err, new(tls.RecordHeaderError)):
		return nil, fmt.Errorf("%w: the node at %s has no TLS, and this side is set up for it; see --tls-ca", kvstore.ErrDenied, address)
	case errors.As(err, new(untrusted)):
		return nil, fmt.Errorf("%w: the certificate of the node at %s is not trusted: %.300q; see --tls-ca", kvstore.ErrDenied, address, err.Error())
	default:
		return nil, fmt.Errorf("start TLS with %s: %w", address, err)
	}
}

type identityKey struct{}

// With returns a context under which connections are made as id.
func With(ctx context.Context, id *Identity) context.Context {
	return context.WithValue(ctx, identityKey{}, id)
}

// From returns the identity of [With], or else [Anonymous] and false.
func From(ctx context.Context) (*Identity, bool) {
	id, found := ctx.Value(identityKey{}).(*Identity)
	return cmp.Or(id, Anonymous), found
}
