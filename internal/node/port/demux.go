package port

import (
	"bytes"
	"cmp"
	"context"
	"io"
	"net"
	"time"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/membership"
	"github.com/remotedram/remotedram/internal/transport/tcp"
)

// These are the first bytes of TLS and of HTTP's GET. That of gRPC is 'P'.
const tlsHandshake, httpGet = 0x16, 'G'

// Demux lets several protocols share a port. It tells them apart by a connection's first byte, or by the first byte inside
// its TLS. So TLS lies below gRPC and HTTP. That lets health probes and stock TensorStore do without it, and lets the node
// tell any other caller without TLS why it is refused.
type Demux struct {
	Keyring *auth.Keyring
	// Timeout bounds the TLS handshake and the wait for the first byte.
	Timeout time.Duration
	// Member takes the streams of Raft and gossip.
	Member     *membership.Member
	GRPC, HTTP *Queue
	// TCP serves a connection of the tcp path, and closes it.
	TCP func(*Conn, *tcp.Hello)
}

// Route gives a new connection to the server for its protocol. After an error the caller closes the connection.
func (d *Demux) Route(socket *Conn) error {
	_ = socket.SetDeadline(time.Now().Add(d.Timeout))
	from := &Origin{Addr: socket.RemoteAddr(), Conn: socket, UserErr: d.Keyring.CheckUser(socket), tlsErr: d.Keyring.CheckPlaintext()}
	// Only the first byte inside any TLS shows whether the tcp path needs its layer below that.
	below := tcp.NewSocket(socket, socket.tcp())
	conn, err := peek(below, from)
	encrypted := err == nil && conn.first == tlsHandshake
	if encrypted {
		conn, err = d.acceptTLS(conn)
	}
	switch {
	case err != nil:
		return err
	case conn.first == httpGet:
		return d.HTTP.push(conn)
	case conn.first == tcp.FirstByte:
		return d.routeTCP(tcp.Stream{Socket: below, Inner: conn, Encrypted: encrypted}, from)
	case !membership.IsMemberStream(conn.first):
		return d.GRPC.push(&grpcConn{peeked: conn})
	case from.UserErr != nil:
		return from.UserErr
	}
	err = d.Member.AcceptStream(conn, from.tlsErr)
	if err == nil {
		socket.Exempt() // It has proved to be another node's.
	}
	return err
}

// routeTCP reads the hello of the tcp path. The secret in it stands for a token, and the connection must meet the same
// conditions as one that presents a token.
func (d *Demux) routeTCP(stream tcp.Stream, from *Origin) error {
	hello, err := tcp.ReadHello(stream)
	if err != nil {
		return err
	}
	if err := cmp.Or(from.UserErr, from.tlsErr); err != nil {
		hello.Refuse()
		return err
	}
	d.TCP(from.Conn, hello)
	return nil
}

// acceptTLS runs the handshake, and returns the stream inside.
func (d *Demux) acceptTLS(conn *peeked) (*peeked, error) {
	if !d.Keyring.HasTLS() {
		// The caller sees from this text that there is no TLS. Closing with its bytes unread would reset the connection,
		// and the reset could overtake the text.
		_, _ = io.WriteString(conn, "this node has no TLS\n")
		_, _ = io.CopyN(io.Discard, conn.Conn, 1<<16)
		return nil, io.EOF
	}
	inner, tlsErr, err := d.Keyring.Accept(conn)
	if err != nil {
		return nil, err
	}
	conn.from.tlsErr = tlsErr
	return peek(inner, conn.from)
}

// Origin is the remote address of every connection that a [Queue] yields. It carries what the socket and its TLS have shown
// about the caller up to the handlers of gRPC and HTTP.
type Origin struct {
	net.Addr
	Conn *Conn
	// UserErr is set if the node serves only some users of its host, and the caller is not one of them.
	UserErr error
	// tlsErr is set if the connection lacks the TLS or the certificate that the node requires.
	tlsErr error
}

// Authenticate returns the grant of a call on this connection that has the given Authorization header.
func (o *Origin) Authenticate(keyring *auth.Keyring, header string) (*auth.Grant, error) {
	if err := cmp.Or(o.UserErr, o.tlsErr); err != nil {
		return nil, err
	}
	return keyring.Authenticate(header)
}

// peeked is a connection whose first byte has been read and put back.
type peeked struct {
	net.Conn
	first byte
	whole io.Reader
	from  *Origin
}

// peek waits for the first byte of conn.
func peek(conn net.Conn, from *Origin) (*peeked, error) {
	first := make([]byte, 1)
	_, err := io.ReadFull(conn, first)
	return &peeked{conn, first[0], io.MultiReader(bytes.NewReader(first), conn), from}, err
}

func (p *peeked) Read(b []byte) (int, error) { return p.whole.Read(b) }
func (p *peeked) RemoteAddr() net.Addr       { return p.from }

// Queue is the listener of one protocol's server. It yields the connections that a [Demux] has routed to it.
type Queue struct {
	net.Listener
	alive context.Context
	conns chan net.Conn
}

// NewQueue returns a queue that works until alive ends. Its Addr and Close are those of the port's listener.
func NewQueue(alive context.Context, port net.Listener) *Queue {
	return &Queue{port, alive, make(chan net.Conn)}
}

// push waits until the server accepts conn. From then on, the server sets the connection's deadlines.
func (q *Queue) push(conn net.Conn) error {
	_ = conn.SetDeadline(time.Time{})
	select {
	case q.conns <- conn:
		return nil
	case <-q.alive.Done():
		return net.ErrClosed
	}
}

// Accept implements [net.Listener].
func (q *Queue) Accept() (net.Conn, error) {
	select {
	case conn := <-q.conns:
		return conn, nil
	case <-q.alive.Done():
		return nil, net.ErrClosed
	}
}
