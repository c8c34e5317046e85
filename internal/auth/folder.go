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

// The names of the files in a folder of secrets.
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

// secretFiles maps file names to their contents. Files are built in memory first, so that an error while making them
// changes nothing on the disk.
type secretFiles map[string][]byte

// Create writes a new cluster's secrets to dir: a CA, certificates for nodes and for clients, the cluster's key, and an
// admin token. It changes nothing if any of those files exists. The nodes' certificate names [NodeName] and hosts.
func Create(dir string, hosts []string) error {
	secret, line := newToken("admin", Admin, "")
	all := secretFiles{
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
	unlock, err := lockFolder(dir)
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

// Renew replaces the nodes' and the clients' certificates and keys, using the CA in dir. If hosts is empty, the nodes'
// new certificate names the same hosts as the old one.
func Renew(dir string, hosts []string) error {
	unlock, err := lockFolder(dir)
	if err != nil {
		return err
	}
	defer unlock()
	ca, err := loadTLSMaterial("", filepath.Join(dir, CAFile), filepath.Join(dir, CAKeyFile))
	if err != nil {
		return err
	}
	if old, err := loadTLSMaterial("", filepath.Join(dir, NodeCertFile), filepath.Join(dir, NodeKeyFile)); err == nil && len(hosts) == 0 {
		hosts = slices.DeleteFunc(old.cert.Leaf.DNSNames, func(name string) bool { return name == NodeName })
		for _, ip := range old.cert.Leaf.IPAddresses {
			hosts = append(hosts, ip.String())
		}
	}
	all := secretFiles{}
	if err := all.issueLeaves(ca.cert.Leaf, ca.cert.PrivateKey, hosts); err != nil {
		return err
	}
	return all.write(dir)
}

// issueLeaves adds the nodes' and the clients' certificates. The nodes' is also valid for clients, since nodes call
// each other.
func (f secretFiles) issueLeaves(ca *x509.Certificate, caKey any, hosts []string) error {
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

// issue generates a key, signs cert for it, and adds both files. If ca is nil, the certificate is self-signed. It
// returns the signed certificate and its key.
func (f secretFiles) issue(certName, keyName string, cert, ca *x509.Certificate, caKey any) (*x509.Certificate, any, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, nil, err
	} else if ca == nil {
		ca, caKey = cert, key
	}
	cert.NotBefore = time.Now().Add(-24 * time.Hour) // This allows for clocks that lag.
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

// write replaces each file atomically, but not the set of files as a whole. A file that exists keeps its owner and
// mode, so that a node that runs as another user can still read it.
func (f secretFiles) write(dir string) error {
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
			mode = fs.FileMode(old.Mode).Perm()
			_ = file.Chown(int(old.Uid), int(old.Gid)) // Only root may change the owner, and only root needs to.
		}
		_, err = file.Write(content)
		err = errors.Join(err, file.Chmod(mode), file.Sync(), file.Close())
		if err == nil {
			err = os.Rename(file.Name(), path)
		}
		if err != nil {
			return errors.Join(err, os.Remove(file.Name()))
		}
	}
	return nil
}

// lockFolder keeps two commands from undoing each other's changes. On a file system without locks it does nothing.
func lockFolder(dir string) (unlock func(), err error) {
	folder, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	_ = unix.Flock(int(folder.Fd()), unix.LOCK_EX)
	return func() { _ = folder.Close() }, nil
}

// newToken returns a random secret, and its line for the tokens file. The line has only the secret's digest.
func newToken(name string, role Role, prefix string) (secret, line string) {
	secret = "rdram_" + rand.Text()
	line = fmt.Sprintf("%s %v %s%x", name, role, digestPrefix, digestOf(secret))
	if prefix != "" {
		line += fmt.Sprintf(" %q", prefix)
	}
	return secret, line + "\n"
}

// AddToken adds a new token to the tokens file in dir, and returns its secret, which is stored nowhere. An empty prefix
// stands for all keys. Nodes accept the token after their next reload.
func AddToken(dir, name string, role Role, prefix string) (string, error) {
	if !namePattern.MatchString(name) {
		return "", errBadName
	}
	unlock, err := lockFolder(dir)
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
	return secret, secretFiles{TokensFile: []byte(text + line)}.write(dir)
}
