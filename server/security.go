package server

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/base/parse"
)

// Security says who may use a node. With the zero value it listens only on loopback, and serves only its own user and root.
type Security struct {
	// Secrets is a folder made by `rdram secrets`. It has the default of each file below.
	Secrets string
	// Tokens and TokensFile have lines of NAME ROLE SECRET [PREFIX]. With either, every caller needs a token.
	Tokens, TokensFile string
	// ClusterKey, or else the one in ClusterKeyFile, proves that a node belongs to the cluster, and encrypts gossip.
	ClusterKey, ClusterKeyFile string
	// CertFile and KeyFile turn TLS on. CAFile has the certificates that sign other nodes' and clients'.
	CertFile, KeyFile, CAFile string
	// MutualTLS has every caller show a certificate.
	MutualTLS bool
	// RequireEncryption allows only the paths tcp and grpc, with TLS, to clients or to other nodes.
	RequireEncryption bool
	// Insecure allows an address beyond loopback without both TLS and either tokens or MutualTLS.
	// A node that has neither of those then serves whoever can reach it, on any address.
	Insecure bool
	// TensorStorePrefixes are open to stock TensorStore, which has neither a token nor TLS, and so to anyone.
	TensorStorePrefixes []string
	// AllowUsers may use a node that has neither tokens nor MutualTLS, besides its own user and root. They may do
	// all that an admin or another node may. Each is a name, a number or "any".
	AllowUsers []string
	// ShmUsers may map the node's memory, besides its own user and root. They are named like AllowUsers, and count as such.
	ShmUsers []string
}

// Format keeps the secrets out of logs.
func (s Security) Format(f fmt.State, verb rune) {
	type plain Security
	for _, secret := range []*string{&s.Tokens, &s.ClusterKey} {
		if *secret != "" {
			*secret = "(hidden)"
		}
	}
	fmt.Fprintf(f, fmt.FormatString(f, verb), plain(s))
}

// keyring reads the secrets, and refuses settings that contradict each other. alone is whether the node needs no others to start.
func (s Security) keyring(alone bool) (*auth.Keyring, error) {
	if s.CAFile == auth.NoTLS {
		s.CAFile = "" // That value is meant for clients.
	}
	if s.ClusterKey != "" {
		s.ClusterKeyFile = ""
	}
	if dir := s.Secrets; dir != "" {
		if _, err := os.Stat(parse.ExpandHome(dir)); err != nil {
			return nil, fmt.Errorf("%w; make the secrets with `rdram secrets`", err)
		}
		s.TokensFile = cmp.Or(s.TokensFile, filepath.Join(dir, auth.TokensFile))
		s.CAFile = cmp.Or(s.CAFile, filepath.Join(dir, auth.CAFile))
		s.CertFile = cmp.Or(s.CertFile, filepath.Join(dir, auth.NodeCertFile))
		s.KeyFile = cmp.Or(s.KeyFile, filepath.Join(dir, auth.NodeKeyFile))
		if s.ClusterKey == "" {
			s.ClusterKeyFile = cmp.Or(s.ClusterKeyFile, filepath.Join(dir, auth.ClusterKeyFile))
		}
	}
	users, err := s.servedUsers()
	if err != nil {
		return nil, err
	}
	keyring, err := auth.NewKeyring(auth.Secrets{
		Tokens: s.Tokens, TokensFile: s.TokensFile, ClusterKey: s.ClusterKey, ClusterKeyFile: s.ClusterKeyFile,
		CAFile: s.CAFile, CertFile: s.CertFile, KeyFile: s.KeyFile, MutualTLS: s.MutualTLS, RequireEncryption: s.RequireEncryption,
		Users: users,
	})
	switch {
	case err != nil:
		return nil, err
	case keyring.Secured() && !alone && s.ClusterKey+s.ClusterKeyFile == "":
		return nil, errors.New("the nodes of a secured cluster need its key; see --secrets or --cluster-key-file")
	case s.RequireEncryption && len(s.TensorStorePrefixes) > 0:
		return nil, errors.New("stock TensorStore has no TLS, so a node that requires encryption cannot open a prefix to it; see `rdram proxy`")
	case !keyring.Secured() && len(s.TensorStorePrefixes) > 0:
		return nil, errors.New("a node with no secrets gives all keys to those whom it serves, not only the prefixes for TensorStore; " +
			"see --secrets or --allow-users")
	}
	return keyring, nil
}

// checkExposure refuses to serve other hosts without knowing who calls.
func (c *Config) checkExposure(listening *net.TCPAddr, keyring *auth.Keyring) error {
	s := &c.Security
	switch {
	case c.EmulateRDMA && !listening.IP.IsLoopback():
		return fmt.Errorf("%w: --emulate-rdma works only on loopback", ErrConfig)
	case listening.IP.IsLoopback() || keyring.HasTLS() && (keyring.HasTokens() || s.MutualTLS):
	case !s.Insecure:
		return fmt.Errorf("%w: to listen on %s, beyond loopback, a node needs TLS and tokens. Make them with `rdram secrets DIR` and give "+
			"--secrets DIR, or give --insecure if whoever can reach it may read and write every key", ErrConfig, c.Listen)
	default:
		c.Logger.Warn("listening beyond loopback without both TLS and credentials, as --insecure allows")
	}
	return nil
}

// servedUsers returns the users of this host whom the node serves. That is everyone if callers need credentials.
func (s Security) servedUsers() (auth.Users, error) {
	named, err := auth.FindUsers(s.AllowUsers)
	if err != nil {
		return nil, fmt.Errorf("%w; see --allow-users", err)
	}
	needsCredentials := s.Tokens+s.TokensFile != "" || s.MutualTLS
	switch limited := named != nil && len(s.AllowUsers) > 0; {
	case limited && needsCredentials:
		return nil, errors.New("--allow-users is for a node without tokens or mutual TLS; this one serves whoever has credentials")
	case limited && s.Insecure:
		return nil, errors.New("--allow-users names some users, but --insecure lets in whoever can reach the node; give only one of them")
	case needsCredentials || s.Insecure:
		return nil, nil
	default:
		return auth.FindUsers(slices.Concat(s.AllowUsers, s.ShmUsers))
	}
}
