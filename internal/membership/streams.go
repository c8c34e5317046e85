package membership

import (
	"context"
	"crypto/hmac"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/remotedram/remotedram/kvstore"
)

// A stream on the node's port that starts with one of these is not gRPC. Its proof of the cluster's key follows.
const gossipStream, raftStream = 1, 2

// IsMemberStream reports whether a stream's first byte makes it the member's.
func IsMemberStream(first byte) bool { return first == gossipStream || first == raftStream }

func (m *Member) proof(kind byte) []byte { return m.config.Keyring.Derive(fmt.Sprint("stream ", kind)) }

func (m *Member) dialer(kind byte) func(context.Context, string) (net.Conn, error) {
	id := m.config.Keyring.Identity()
	// Gossip encrypts itself, and knows nodes by IP addresses, which their certificates may lack.
	if kind == gossipStream {
		id = m.config.Keyring.PlainIdentity()
	}
	return func(ctx context.Context, address string) (net.Conn, error) {
		conn, err := id.Dial(ctx, address)
		if err != nil {
			return nil, err
		}
		if _, err := conn.Write(append([]byte{kind}, m.proof(kind)...)); err != nil {
			return nil, errors.Join(err, conn.Close())
		}
		return conn, nil
	}
}

var errProof = fmt.Errorf("%w: a stream of gossip or Raft has the wrong cluster key", kvstore.ErrDenied)

// AcceptStream is for a stream that the member [IsMemberStream], with a deadline set. refusal is why its TLS does
// not hold, if so. After an error the stream is still the caller's.
func (m *Member) AcceptStream(conn net.Conn, refusal error) error {
	opening := make([]byte, 1+len(m.proof(0)))
	if _, err := io.ReadFull(conn, opening); err != nil {
		return err
	}
	_ = conn.SetDeadline(time.Time{})
	switch kind, g := opening[0], m.group.Load(); {
	case !hmac.Equal(opening[1:], m.proof(kind)):
		return errProof
	case kind == gossipStream:
		m.gossip.Accept(conn)
	case refusal != nil:
		return refusal
	case g == nil:
		return net.ErrClosed
	default:
		g.Accept(conn)
	}
	return nil
}
