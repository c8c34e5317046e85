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

// NodeName in a certificate makes it good for a node at any address. No public authority can sign it.
const NodeName = "node.remotedram.invalid"

// trust is what one side needs for TLS.
type trust struct {
	// roots is nil for the system's.
	roots *x509.CertPool
	// own has no chain if this side has no certificate.
	own tls.Certificate
}

func loadTrust(caFile, certFile, keyFile string) (*trust, error) {
	t := new(trust)
	if caFile != "" {
		text, err := parse.File(caFile)
		if t.roots = x509.NewCertPool(); err != nil {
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
		return nil, unreadable("TLS key", err)
	}
	if t.own, err = tls.X509KeyPair([]byte(cert), []byte(key)); err != nil {
		return nil, fmt.Errorf("use the certificate %s: %w", parse.Quote(certFile), err)
	}
	return t, nil
}

func (t *trust) verify(chain []*x509.Certificate, use x509.ExtKeyUsage) error {
	options := x509.VerifyOptions{Roots: t.roots, Intermediates: x509.NewCertPool(), KeyUsages: []x509.ExtKeyUsage{use}}
	for _, cert := range chain[1:] {
		options.Intermediates.AddCert(cert)
	}
	_, err := chain[0].Verify(options)
	return err
}

// untrusted is a node's certificate that does not hold.
type untrusted struct{ error }

func (t *trust) client(socket net.Conn, host string) *tls.Conn {
	return tls.Client(socket, &tls.Config{
		MinVersion: tls.VersionTLS13, ServerName: host, NextProtos: []string{"h2"},
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &t.own, nil },
		// The built-in check takes only one name. This one takes its place.
		InsecureSkipVerify: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			err := t.verify(state.PeerCertificates, x509.ExtKeyUsageServerAuth)
			if leaf := state.PeerCertificates[0]; err == nil && leaf.VerifyHostname(NodeName) != nil {
				err = leaf.VerifyHostname(host)
			}
			if err != nil {
				return untrusted{err}
			}
			return nil
		},
	})
}

// abrupt is a TLS connection that closes at once. A farewell would wait for a frozen peer.
type abrupt struct{ *tls.Conn }

func (a abrupt) Close() error { return a.NetConn().Close() }
