package auth

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"

	"github.com/remotedram/remotedram/internal/base/parse"
)

// NodeName is a host name that makes a certificate valid for a node at any address. It is in the reserved domain
// .invalid, so no public CA will sign it.
const NodeName = "node.remotedram.invalid"

// tlsMaterial is the certificates that one side needs for TLS. It is immutable.
type tlsMaterial struct {
	// roots has the CAs that this side trusts. If it is nil, the system's are used.
	roots *x509.CertPool
	// cert is this side's own certificate and key. It is zero if this side has none.
	cert tls.Certificate
}

// loadTLSMaterial reads PEM files, each of which is optional. If keyFile is empty, the key is read from certFile.
func loadTLSMaterial(caFile, certFile, keyFile string) (*tlsMaterial, error) {
	t := new(tlsMaterial)
	if caFile != "" {
		t.roots = x509.NewCertPool()
		text, err := parse.File(caFile)
		if err != nil {
			return nil, fmt.Errorf("read the CA's certificate: %w", err)
		} else if !t.roots.AppendCertsFromPEM([]byte(text)) {
			return nil, fmt.Errorf("%s has no certificate in PEM", parse.Quote(caFile))
		}
	}
	if certFile == "" && keyFile == "" {
		return t, nil
	} else if certFile == "" {
		return nil, errors.New("a TLS key was given without its certificate")
	}
	cert, err := parse.File(certFile)
	if err != nil {
		return nil, fmt.Errorf("read the certificate: %w", err)
	}
	key, err := parse.File(cmp.Or(keyFile, certFile))
	if err != nil {
		return nil, secretFileError("TLS key", err)
	}
	t.cert, err = tls.X509KeyPair([]byte(cert), []byte(key))
	if err != nil {
		return nil, fmt.Errorf("use the certificate %s: %w", parse.Quote(certFile), err)
	}
	return t, nil
}

// verify checks that a peer's chain, which is not empty, leads to a trusted CA and allows this use. It does not check
// the host name.
func (t *tlsMaterial) verify(chain []*x509.Certificate, use x509.ExtKeyUsage) error {
	options := x509.VerifyOptions{Roots: t.roots, Intermediates: x509.NewCertPool(), KeyUsages: []x509.ExtKeyUsage{use}}
	for _, cert := range chain[1:] {
		options.Intermediates.AddCert(cert)
	}
	_, err := chain[0].Verify(options)
	return err
}

// untrustedCertError marks a handshake that failed because the node's certificate is not trusted.
type untrustedCertError struct{ error }

// newClient wraps socket in TLS. It accepts a node whose certificate names either host or [NodeName].
func (t *tlsMaterial) newClient(socket net.Conn, host string) *tls.Conn {
	return tls.Client(socket, &tls.Config{
		MinVersion: tls.VersionTLS13, ServerName: host, NextProtos: []string{"h2"},
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &t.cert, nil },
		// The built-in verification accepts only one name, so VerifyConnection replaces it.
		InsecureSkipVerify: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			err := t.verify(state.PeerCertificates, x509.ExtKeyUsageServerAuth)
			if leaf := state.PeerCertificates[0]; err == nil && leaf.VerifyHostname(NodeName) != nil {
				err = leaf.VerifyHostname(host)
			}
			if err != nil {
				return untrustedCertError{err}
			}
			return nil
		},
	})
}

// abruptCloseConn is a TLS connection whose Close sends no close_notify alert, since sending could block on a frozen
// peer.
type abruptCloseConn struct{ *tls.Conn }

func (a abruptCloseConn) Close() error { return a.NetConn().Close() }
