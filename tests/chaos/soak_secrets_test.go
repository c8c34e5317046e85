package chaos

import (
	"bytes"
	"crypto/tls"
	"net/http"
	"os"
	"syscall"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/history"
)

// limitedToken names the token that is good only for the racers' keys.
const limitedToken = "racer"

// renewSecrets gives the nodes a new certificate and a new limited token. It returns the credentials with that token.
func (s *soak) renewSecrets() client.Credentials {
	must(s.T, auth.Renew(s.secrets.Dir, nil))
	limited := s.admin
	limited.Token = s.secrets.Add(limitedToken, auth.ReadWrite, history.Prefix).Token
	s.reloadUntil(limited, http.StatusOK)

	want, err := tls.LoadX509KeyPair(s.secrets.Path(auth.NodeCertFile), s.secrets.Path(auth.NodeKeyFile))
	must(s.T, err)
	socket, err := s.dial(s.address(0))
	must(s.T, err)
	conn := tls.Client(socket, testutil.StandardTLS(s.T, s.admin))
	defer conn.Close()
	must(s.T, conn.Handshake())
	if !bytes.Equal(conn.ConnectionState().PeerCertificates[0].Raw, want.Certificate[0]) {
		s.Fatal("node 0 has kept its old certificate")
	}
	return limited
}

// revoke deletes the limited token, which is the last line of the file of tokens.
func (s *soak) revoke(limited client.Credentials) {
	lines := []byte(s.secrets.Read(auth.TokensFile))
	must(s.T, os.WriteFile(s.secrets.Path(auth.TokensFile), lines[:bytes.LastIndexByte(lines, '\n')+1], 0o600))
	s.reloadUntil(limited, http.StatusUnauthorized)
}

// reloadUntil has each node reload its secrets, and waits until it answers these credentials with an HTTP status.
func (s *soak) reloadUntil(credentials client.Credentials, want int) {
	for _, host := range s.running() {
		s.nodes[host].Signal(syscall.SIGHUP)
		testutil.Await(s.T, "a node to reload its tokens", func() bool {
			code, _ := testutil.Page(s.T, s.dial, credentials, s.address(host), "/metrics")
			return code == want
		})
	}
}
