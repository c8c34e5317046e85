package client

import (
	"context"
	"fmt"
	"os"

	"github.com/remotedram/remotedram/internal/auth"
)

// Credentials are what a secured cluster asks for. [Dial] takes each one that is not given from the
// variable named beside it. Files are read again for each new connection, so they can be replaced.
type Credentials struct {
	// Token (RDRAM_TOKEN) is the secret itself, and TokenFile (RDRAM_TOKEN_FILE) a file that has it.
	Token, TokenFile string
	// CAFile (RDRAM_TLS_CA) turns TLS on, and has the certificates that sign the nodes'. "none" turns it off.
	CAFile string
	// CertFile (RDRAM_CLIENT_CERT) and KeyFile (RDRAM_CLIENT_KEY) are for mutual TLS.
	CertFile, KeyFile string
	// RequireEncryption (RDRAM_REQUIRE_ENCRYPTION) allows no path but gRPC over TLS. Otherwise TLS
	// protects the token and the start of a session, and keys and values take the fastest path.
	RequireEncryption bool
	// PlainToken (RDRAM_PLAIN_TOKEN) lets the token leave the host without TLS.
	PlainToken bool
}

// Format keeps the token out of logs.
func (c Credentials) Format(f fmt.State, verb rune) {
	if c.Token != "" {
		c.Token = "(hidden)"
	}
	fmt.Fprintf(f, fmt.FormatString(f, verb), auth.Credentials(c))
}

// WithCredentials gives the client these, besides the environment's.
func WithCredentials(c Credentials) Option {
	return func(o *options) { o.credentials = c }
}

// identity prefers one that ctx has, which only this module's own programs can give it.
func (o *options) identity(ctx context.Context) (*auth.Identity, error) {
	if id, given := auth.From(ctx); given {
		return id, nil
	}
	return auth.Credentials(o.credentials).Identity(os.Getenv)
}
