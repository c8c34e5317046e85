package membership

import (
	"context"
	"crypto/hmac"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/kvstore"
)

// Gossip and Raft share the node's one port with gRPC. Their streams start with one of these bytes, followed by a proof
// that the dialer has the cluster's key.
const gossipStream, raftStream = 1, 2

// IsMemberStream reports whether a stream's first byte makes it one for [Member.AcceptStream].
func IsMemberStream(first byte) bool { return first == gossipStream || first == raftStream }

func proof(keyring *auth.Keyring, kind byte) []byte {
	return keyring.Derive(fmt.Sprint("stream ", kind))
}

// dialer returns the function that opens streams of one kind.
func dialer(keyring *auth.Keyring, kind byte) func(context.Context, string) (net.Conn, error) {
	id := keyring.Identity()
	// Gossip encrypts itself, and knows nodes by IP addresses, which their certificates may lack.
	if kind == gossipStream {
		id = keyring.PlainIdentity()
	}
	return func(ctx context.Context, address string) (net.Conn, error) {
		conn, err := id.Dial(ctx, address)
		if err != nil {
			return nil, err
		}
		if _, err := conn.Write(append([]byte{kind}, proof(keyring, kind)...)); err != nil {
			return nil, errors.Join(err, conn.Close())
		}
		return conn, nil
	}
}

var errProof = fmt.Errorf("%w: a stream of gossip or Raft has the wrong cluster key", kvstore.ErrDenied)

// AcceptStream checks a stream for which [IsMemberStream] is true, and hands it to gossip or Raft. The stream's first
// byte must still be unread, and it must have a deadline. tlsErr says why its TLS is missing or not trusted, if so,
// which only matters for Raft. After an error the caller still owns the stream.
func (m *Member) AcceptStream(conn net.Conn, tlsErr error) error {
	opening := make([]byte, 1+len(proof(m.self.Keyring, 0)))
	if _, err := io.ReadFull(conn, opening); err != nil {
		return err
	}
	_ = conn.SetDeadline(time.Time{})
	switch kind, g := opening[0], m.eras.group.Load(); {
	case !hmac.Equal(opening[1:], proof(m.self.Keyring, kind)):
		return errProof
	case kind == gossipStream:
		m.self.gossip.Accept(conn)
	case tlsErr != nil:
		return tlsErr
	case g == nil:
		return net.ErrClosed
	default:
		g.Accept(conn)
	}
	return nil
}
