package server

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"os/user"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/remotedram/remotedram/internal/access"
	"github.com/remotedram/remotedram/internal/parse"
)

// Security says who may use a node. The zero value lets anyone, and so allows only loopback.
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
	// RequireEncryption allows no path but gRPC over TLS, to clients or to other nodes.
	RequireEncryption bool
	// Insecure allows an address beyond loopback without both TLS and either tokens or MutualTLS.
	Insecure bool
	// TensorStorePrefixes are open to stock TensorStore, which has neither a token nor TLS, and so to anyone.
	TensorStorePrefixes []string
	// ShmUsers may map the node's memory, besides its own user and root. Each is a name, a number or "any".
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

// keyring reads the secrets. alone is whether the node needs no others to start.
func (s Security) keyring(alone bool) (*access.Keyring, error) {
	if s.CAFile == access.NoTLS {
		s.CAFile = "" // it is meant for clients
	}
	if s.ClusterKey != "" {
		s.ClusterKeyFile = ""
	}
	if dir := s.Secrets; dir != "" {
		if _, err := os.Stat(parse.ExpandHome(dir)); err != nil {
			return nil, fmt.Errorf("%w; make the secrets with `rdram secrets`", err)
		}
		for name, path := range map[string]*string{access.TokensFile: &s.TokensFile, access.CAFile: &s.CAFile, access.NodeCertFile: &s.CertFile, access.NodeKeyFile: &s.KeyFile} {
			*path = cmp.Or(*path, filepath.Join(dir, name))
		}
		if s.ClusterKey == "" {
			s.ClusterKeyFile = cmp.Or(s.ClusterKeyFile, filepath.Join(dir, access.ClusterKeyFile))
		}
	}
	keyring, err := access.NewKeyring(access.Secrets{
		Tokens: s.Tokens, TokensFile: s.TokensFile, ClusterKey: s.ClusterKey, ClusterKeyFile: s.ClusterKeyFile,
		CAFile: s.CAFile, CertFile: s.CertFile, KeyFile: s.KeyFile, MutualTLS: s.MutualTLS, RequireEncryption: s.RequireEncryption,
	})
	switch {
	case err != nil:
		return nil, err
	case keyring.Secured() && !alone && s.ClusterKey+s.ClusterKeyFile == "":
		return nil, errors.New("the nodes of a secured cluster need its key; see --secrets or --cluster-key-file")
	case s.RequireEncryption && len(s.TensorStorePrefixes) > 0:
		return nil, errors.New("stock TensorStore has no TLS, so a node that requires encryption cannot open a prefix to it; see `rdram proxy`")
	case !keyring.Secured() && len(s.TensorStorePrefixes) > 0:
		return nil, errors.New("a node with no secrets is open to anyone, not only the prefixes for TensorStore; see --secrets")
	}
	return keyring, nil
}

// checkExposure refuses to serve other hosts without knowing who calls.
func (n *Node) checkExposure(listening *net.TCPAddr) error {
	s := &n.config.Security
	switch {
	case listening.IP.IsLoopback() || n.keyring.HasTLS() && (n.keyring.HasTokens() || s.MutualTLS):
	case !s.Insecure:
		return fmt.Errorf("%w: to listen on %s, beyond loopback, a node needs TLS and tokens. Make them with `rdram secrets DIR` and give "+
			"--secrets DIR, or give --insecure if whoever can reach it may read and write every key", ErrConfig, n.config.Listen)
	default:
		n.config.Logger.Warn("listening beyond loopback without both TLS and credentials, as --insecure allows")
	}
	return nil
}

// shmUsers is nil for any.
type shmUsers []uint32

func findShmUsers(names []string) (shmUsers, error) {
	users := shmUsers{0, uint32(os.Geteuid())}
	for _, name := range names {
		if name == "any" {
			return nil, nil
		} else if found, err := user.Lookup(name); err == nil {
			name = found.Uid
		}
		id, err := strconv.ParseUint(name, 10, 32)
		if err != nil {
			return nil, fmt.Errorf("this host has no user %q to share memory with", name)
		}
		users = append(users, uint32(id))
	}
	return users, nil
}

func (u shmUsers) has(id uint32) bool { return u == nil || slices.Contains(u, id) }

// Reload reads the files of tokens and certificates again, and ends the sessions and calls of tokens that
// are gone or changed. After an error the node goes on with what it had.
func (n *Node) Reload() error {
	err := n.keyring.Reload()
	n.reloadFailed.Store(err != nil)
	return err
}
