package testutil

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/auth"
)

// Secrets is a cluster's folder of certificates, keys and tokens.
type Secrets struct {
	t   testing.TB
	Dir string
}

// NewSecrets creates a folder of secrets, which is removed when the test ends.
func NewSecrets(t testing.TB) Secrets {
	t.Helper()
	s := Secrets{t, t.TempDir()}
	Must(t, auth.Create(s.Dir, nil))
	return s
}

// Path returns the path of a file in the folder.
func (s Secrets) Path(name string) string { return filepath.Join(s.Dir, name) }

// Read returns the text of a file in the folder, without surrounding white space.
func (s Secrets) Read(name string) string {
	text, err := os.ReadFile(s.Path(name))
	Must(s.t, err)
	return strings.TrimSpace(string(text))
}

// With returns credentials that trust the nodes, and have this token, if any.
func (s Secrets) With(token string) client.Credentials {
	return client.Credentials{Token: token, CAFile: s.Path(auth.CAFile)}
}

// Admin returns the credentials of the first token.
func (s Secrets) Admin() client.Credentials { return s.With(s.Read(auth.AdminTokenFile)) }

// Add makes a token, which running nodes do not know yet.
func (s Secrets) Add(name string, role auth.Role, prefix string) client.Credentials {
	token, err := auth.AddToken(s.Dir, name, role, prefix)
	Must(s.t, err)
	return s.With(token)
}

// As returns a context under which connections are made with just these credentials.
func As(t testing.TB, credentials client.Credentials) context.Context {
	t.Helper()
	id, err := auth.Credentials(credentials).Identity(func(string) string { return "" })
	Must(t, err)
	return auth.With(t.Context(), id)
}

// Page fetches an HTTP page from a node's port. The credentials may be empty. If dial is not nil, it makes the connection.
func Page(t testing.TB, dial func(address string) (net.Conn, error), credentials client.Credentials, address, path string) (code int, body string) {
	t.Helper()
	transport, scheme := &http.Transport{DisableKeepAlives: true}, "http://"
	if dial != nil {
		transport.DialContext = func(_ context.Context, _, address string) (net.Conn, error) { return dial(address) }
	}
	if credentials.CAFile != "" {
		transport.TLSClientConfig, scheme = StandardTLS(t, credentials), "https://"
	}
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, scheme+address+path, nil)
	Must(t, err)
	if credentials.Token != "" {
		request.Header.Set("Authorization", "Bearer "+credentials.Token)
	}
	response, err := transport.RoundTrip(request)
	Must(t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	Must(t, err)
	return response.StatusCode, string(text)
}

// StandardTLS returns the TLS configuration that a third-party tool, such as Prometheus, would make of the credentials.
func StandardTLS(t testing.TB, credentials client.Credentials) *tls.Config {
	t.Helper()
	config := &tls.Config{RootCAs: x509.NewCertPool(), ServerName: auth.NodeName}
	ca, err := os.ReadFile(credentials.CAFile)
	Must(t, err)
	config.RootCAs.AppendCertsFromPEM(ca)
	if credentials.CertFile != "" {
		cert, err := tls.LoadX509KeyPair(credentials.CertFile, credentials.KeyFile)
		Must(t, err)
		config.Certificates = append(config.Certificates, cert)
	}
	return config
}

// Metric returns the value of a series in a page of metrics.
func Metric(t testing.TB, page, series string) float64 {
	t.Helper()
	_, rest, _ := strings.Cut(page, "\n"+series+" ")
	text, _, _ := strings.Cut(rest, "\n")
	value, err := strconv.ParseFloat(text, 64)
	if err != nil {
		t.Fatalf("there is no %s in:\n%s", series, page)
	}
	return value
}
