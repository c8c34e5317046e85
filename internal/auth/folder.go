package auth

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/internal/base/parse"
)

// The files in a folder of secrets.
const (
	CAFile         = "ca.pem"
	CAKeyFile      = "ca.key"
	NodeCertFile   = "node.pem"
	NodeKeyFile    = "node.key"
	ClientCertFile = "client.pem"
	ClientKeyFile  = "client.key"
	ClusterKeyFile = "cluster.key"
	TokensFile     = "tokens"
	AdminTokenFile = "admin.token"
)

const year = 365 * 24 * time.Hour

// files has contents by name.
type files map[string][]byte

// Create makes a cluster's secrets in a folder that has none. The node's certificate is for hosts besides [NodeName].
func Create(dir string, hosts []string) error {
	secret, line := newToken("admin", Admin, "")
	all := files{
		ClusterKeyFile: []byte(rand.Text() + rand.Text() + "\n"), AdminTokenFile: []byte(secret + "\n"),
		TokensFile: []byte("# NAME ROLE SECRET [PREFIX]\n" + line),
	}
	ca := &x509.Certificate{
		Subject: pkix.Name{CommonName: "remotedram CA " + rand.Text()[:8]}, NotAfter: time.Now().Add(10 * year),
		IsCA: true, BasicConstraintsValid: true, MaxPathLenZero: true, KeyUsage: x509.KeyUsageCertSign,
	}
	ca, key, err := all.issue(CAFile, CAKeyFile, ca, nil, nil)
	if err != nil {
		return err
	}
	if err := errors.Join(all.issueLeaves(ca, key, hosts), os.MkdirAll(dir, 0o700)); err != nil {
		return err
	}
	unlock, err := lock(dir)
	if err != nil {
		return err
	}
	defer unlock()
	for _, name := range slices.Sorted(maps.Keys(all)) {
		if _, err := os.Lstat(filepath.Join(dir, name)); !errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("%s has a %s already, and nothing was changed; name a new folder, or see --renew", parse.Quote(dir), name)
		}
	}
	return all.write(dir)
}

// Renew replaces the node's and the client's certificates. With no hosts, the node's keeps those that it has.
func Renew(dir string, hosts []string) error {
	unlock, err := lock(dir)
	if err != nil {
		return err
	}
	defer unlock()
	ca, err := loadTrust("", filepath.Join(dir, CAFile), filepath.Join(dir, CAKeyFile))
	if err != nil {
		return err
	}
	if old, err := loadTrust("", filepath.Join(dir, NodeCertFile), filepath.Join(dir, NodeKeyFile)); err == nil && len(hosts) == 0 {
		hosts = slices.DeleteFunc(old.own.Leaf.DNSNames, func(name string) bool { return name == NodeName })
		for _, ip := range old.own.Leaf.IPAddresses {
			hosts = append(hosts, ip.String())
		}
	}
	all := files{}
	if err := all.issueLeaves(ca.own.Leaf, ca.own.PrivateKey, hosts); err != nil {
		return err
	}
	return all.write(dir)
}

func (f files) issueLeaves(ca *x509.Certificate, caKey any, hosts []string) error {
	leaf := func(name string, uses ...x509.ExtKeyUsage) *x509.Certificate {
		return &x509.Certificate{Subject: pkix.Name{CommonName: name}, NotAfter: time.Now().Add(2 * year), KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: uses}
	}
	node := leaf("remotedram node", x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth)
	for _, host := range append([]string{NodeName}, hosts...) {
		if ip := net.ParseIP(host); ip != nil {
			node.IPAddresses = append(node.IPAddresses, ip)
		} else {
			node.DNSNames = append(node.DNSNames, host)
		}
	}
	_, _, nodeErr := f.issue(NodeCertFile, NodeKeyFile, node, ca, caKey)
	_, _, clientErr := f.issue(ClientCertFile, ClientKeyFile, leaf("remotedram client", x509.ExtKeyUsageClientAuth), ca, caKey)
	return errors.Join(nodeErr, clientErr)
}

// issue adds a certificate and its key. With no ca it signs itself.
func (f files) issue(certName, keyName string, cert, ca *x509.Certificate, caKey any) (*x509.Certificate, any, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, nil, err
	} else if ca == nil {
		ca, caKey = cert, key
	}
	cert.NotBefore = time.Now().Add(-24 * time.Hour) // for clocks that lag
	certBytes, certErr := x509.CreateCertificate(rand.Reader, cert, ca, key.Public(), caKey)
	keyBytes, keyErr := x509.MarshalPKCS8PrivateKey(key)
	if err := errors.Join(certErr, keyErr); err != nil {
		return nil, nil, err
	}
	f[certName] = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certBytes})
	f[keyName] = pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyBytes})
	cert, err = x509.ParseCertificate(certBytes)
	return cert, key, err
}

// write replaces each file whole. One that is there keeps its owner and mode, so that its node can still read it.
func (f files) write(dir string) error {
	for name, content := range f {
		path, mode := filepath.Join(dir, name), fs.FileMode(0o600)
		if filepath.Ext(name) == ".pem" {
			mode = 0o644
		}
		file, err := os.CreateTemp(dir, "."+name)
		if err != nil {
			return err
		}
		if old := new(unix.Stat_t); unix.Stat(path, old) == nil {
			mode, _ = fs.FileMode(old.Mode).Perm(), file.Chown(int(old.Uid), int(old.Gid)) // only root may, or needs to
		}
		_, err = file.Write(content)
		if err = errors.Join(err, file.Chmod(mode), file.Sync(), file.Close()); err == nil {
			err = os.Rename(file.Name(), path)
		}
		if err != nil {
			return errors.Join(err, os.Remove(file.Name()))
		}
	}
	return nil
}

// lock keeps two commands from undoing each other's change, where the file system has locks.
func lock(dir string) (unlock func(), err error) {
	folder, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	_ = unix.Flock(int(folder.Fd()), unix.LOCK_EX)
	return func() { _ = folder.Close() }, nil
}

func newToken(name string, role Role, prefix string) (secret, line string) {
	secret = "rdram_" + rand.Text()
	line = fmt.Sprintf("%s %v %s%x", name, role, digestMark, digestOf(secret))
	if prefix != "" {
		line += fmt.Sprintf(" %q", prefix)
	}
	return secret, line + "\n"
}

// AddToken adds a token's digest to a folder's tokens, and returns its secret. An empty prefix is all keys.
func AddToken(dir, name string, role Role, prefix string) (string, error) {
	if !namePattern.MatchString(name) {
		return "", errName
	}
	unlock, err := lock(dir)
	if err != nil {
		return "", err
	}
	defer unlock()
	text, err := parse.File(filepath.Join(dir, TokensFile))
	if err != nil {
		return "", err
	}
	secret, line := newToken(name, role, prefix)
	tokens := map[digest]*Grant{}
	if err := parseTokens(text+line, tokens); err != nil {
		return "", fmt.Errorf("%s: %w", TokensFile, err)
	}
	for d, other := range tokens {
		if other.Name == name && d != digestOf(secret) {
			return "", fmt.Errorf("there is a token named %q already; to replace it, delete its line first", name)
		}
	}
	return secret, files{TokensFile: []byte(text + line)}.write(dir)
}
