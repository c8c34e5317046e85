package node

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"time"

	"github.com/remotedram/remotedram/internal/membership"
	"github.com/remotedram/remotedram/kvstore"
)

// The first bytes of TLS, and of HTTP's GET. That of gRPC is 'P'.
const tlsHandshake, httpGet = 0x16, 'G'

// demux shares the node's one port, by the first byte of each stream, or of what its TLS carries.
func (n *Node) demux(grpc, http *inlet) {
	for n.alive.Err() == nil {
		socket, err := n.listener.Accept()
		if err != nil {
			time.Sleep(10 * time.Millisecond) // out of descriptors, or closing
			continue
		}
		seat := n.lobby.enter(n.alive, socket)
		if seat == nil {
			return
		}
		n.background.Go(func() {
			err := n.sort(seat, grpc, http)
			if err != nil {
				_ = seat.Close()
			}
			if errors.Is(err, kvstore.ErrDenied) {
				_ = n.refuse(refusedAccess, seat.RemoteAddr().String(), err)
			}
		})
	}
}

func (n *Node) sort(socket *seat, grpc, http *inlet) error {
	_ = socket.SetDeadline(time.Now().Add(n.config.SessionTimeout))
	from := &origin{Addr: socket.RemoteAddr(), seat: socket, stranger: n.config.Keyring.CheckUser(socket), refusal: n.config.Keyring.CheckPlaintext()}
	conn, err := peek(socket, from)
	if err == nil && conn.first == tlsHandshake && !n.config.Keyring.HasTLS() {
		// The caller sees that this is no TLS, unless a reset overtakes it.
		_, _ = io.WriteString(socket, "this node has no TLS\n")
		_, _ = io.CopyN(io.Discard, socket, 1<<16)
		return io.EOF
	} else if err == nil && conn.first == tlsHandshake {
		var inner net.Conn
		if inner, from.refusal, err = n.config.Keyring.Accept(conn); err == nil {
			conn, err = peek(inner, from)
		}
	}
	switch {
	case err != nil:
		return err
	case membership.IsMemberStream(conn.first) && from.stranger != nil:
		return from.stranger
	case membership.IsMemberStream(conn.first):
		err = n.member.AcceptStream(conn, from.refusal)
		if err == nil {
			socket.release() // It has proved to be another node's.
		}
		return err
	case conn.first == httpGet:
		return http.give(conn)
	default:
		return grpc.give(conn)
	}
}

// origin is a caller's address. It takes to gRPC and HTTP what the socket and the TLS below them have shown.
type origin struct {
	net.Addr
	seat *seat
	// stranger is set if the node is private, and does not serve the caller's user.
	stranger error
	// refusal is set if the connection lacks TLS or a certificate that the node needs.
	refusal error
}

// peeked is a connection with its first byte put back.
type peeked struct {
	net.Conn
	first byte
	whole io.Reader
	from  *origin
}

func peek(conn net.Conn, from *origin) (*peeked, error) {
	first := make([]byte, 1)
	_, err := io.ReadFull(conn, first)
	return &peeked{conn, first[0], io.MultiReader(bytes.NewReader(first), conn), from}, err
}

func (p *peeked) Read(b []byte) (int, error) { return p.whole.Read(b) }
func (p *peeked) RemoteAddr() net.Addr       { return p.from }

// inlet is the listener of one kind of stream.
type inlet struct {
	net.Listener
	alive context.Context
	conns chan net.Conn
}

func (n *Node) newInlet() *inlet { return &inlet{n.listener, n.alive, make(chan net.Conn)} }

func (i *inlet) give(conn net.Conn) error {
	_ = conn.SetDeadline(time.Time{})
	select {
	case i.conns <- conn:
		return nil
	case <-i.alive.Done():
		return net.ErrClosed
	}
}

func (i *inlet) Accept() (net.Conn, error) {
	select {
	case conn := <-i.conns:
		return conn, nil
	case <-i.alive.Done():
		return nil, net.ErrClosed
	}
}
