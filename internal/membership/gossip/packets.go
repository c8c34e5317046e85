package gossip

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"io"
	"net"
	"time"

	"github.com/hashicorp/memberlist"
)

// A node without secrets trusts only its own user. The kernel can tell which user has the other end of a TCP connection
// on loopback, but not who has sent a UDP packet. So a node on loopback that has no key ignores UDP, and sends each
// packet in a stream of its own: packetMark, the packet's length in two bytes, and the packet. Every node accepts such
// streams.
const (
	// packetMark is a byte that none of memberlist's own streams starts with.
	packetMark    = 0xff
	packetTimeout = 2 * time.Second
	// maxSending bounds the packets in flight. Further ones are dropped, as UDP might drop them.
	maxSending = 8
)

// trustsUDP reports whether packets are authenticated, or else come from a network that the operator has chosen to trust.
func trustsUDP(config Config) bool {
	return config.Key != nil || !config.Packets.LocalAddr().(*net.UDPAddr).IP.IsLoopback()
}

// sendInStream sends a packet in the background. Like UDP, it reports no failure.
func (p *port) sendInStream(packet []byte, address string) {
	message := binary.BigEndian.AppendUint16([]byte{packetMark}, uint16(len(packet)))
	message = append(message, packet...)
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.alive.Err() == nil {
		p.sending.TryGo(func() error { return p.send(message, address) })
	}
}

// send dials a stream and writes one message to it, within packetTimeout.
func (p *port) send(message []byte, address string) error {
	ctx, cancel := context.WithTimeout(p.alive, packetTimeout)
	defer cancel()
	conn, err := p.config.Dial(ctx, address)
	if err != nil {
		return err
	}
	defer conn.Close()
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	_, err = conn.Write(message)
	if err == nil {
		// The other node checks this socket's user, and a closed socket has none. So wait until that node hangs up.
		_, _ = conn.Read(make([]byte, 1))
	}
	return err
}

// accept takes ownership of an incoming stream. By its first byte, it passes memberlist either the stream or the one
// packet in it.
func (p *port) accept(conn net.Conn) {
	_ = conn.SetReadDeadline(time.Now().Add(packetTimeout))
	reader := bufio.NewReader(conn)
	first, err := reader.Peek(1)
	if err == nil && first[0] != packetMark {
		select {
		case p.streams <- bufferedConn{conn, reader}:
		case <-p.alive.Done():
			_ = conn.Close()
		}
		return
	}
	packet, err := readPacket(reader)
	_ = conn.Close()
	if err == nil {
		p.receive(packet, conn.RemoteAddr())
	}
}

// readPacket reads what sendInStream has written.
func readPacket(stream io.Reader) ([]byte, error) {
	var header [3]byte
	_, err := io.ReadFull(stream, header[:])
	if err != nil {
		return nil, err
	}
	packet := make([]byte, binary.BigEndian.Uint16(header[1:]))
	_, err = io.ReadFull(stream, packet)
	return packet, err
}

// receive passes a copy of a packet to memberlist, unless it is empty.
func (p *port) receive(packet []byte, from net.Addr) {
	if len(packet) == 0 {
		return
	}
	select {
	case p.packets <- &memberlist.Packet{Buf: bytes.Clone(packet), From: from, Timestamp: time.Now()}:
	case <-p.alive.Done():
	}
}

// bufferedConn is a connection whose first bytes have been read ahead.
type bufferedConn struct {
	net.Conn
	reader *bufio.Reader
}

func (c bufferedConn) Read(b []byte) (int, error) { return c.reader.Read(b) }
