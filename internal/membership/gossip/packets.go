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

// Nothing proves which user has sent a UDP packet, but a node knows the user of each TCP connection on loopback.
// So a node on loopback that has no key ignores UDP, and sends each packet in a stream of its own: packetMark, the
// packet's length in two bytes, and the packet. Every node takes such streams.
const (
	// packetMark starts none of memberlist's own streams.
	packetMark = 0xff
	packetTime = 2 * time.Second
	// maxSending bounds the packets on their way. Further ones are lost, as they may be over UDP.
	maxSending = 8
)

// trustsUDP reports whether packets are authenticated, or else come from a network that the operator has chosen to trust.
func trustsUDP(config Config) bool {
	return config.Key != nil || !config.Packets.LocalAddr().(*net.UDPAddr).IP.IsLoopback()
}

// sendInStream does not wait for the packet to arrive.
func (p *port) sendInStream(packet []byte, address string) {
	message := binary.BigEndian.AppendUint16([]byte{packetMark}, uint16(len(packet)))
	message = append(message, packet...)
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.alive.Err() != nil {
		return
	}
	p.sending.TryGo(func() error {
		p.deliver(message, address)
		return nil
	})
}

func (p *port) deliver(message []byte, address string) {
	ctx, cancel := context.WithTimeout(p.alive, packetTime)
	defer cancel()
	conn, err := p.config.Dial(ctx, address)
	if err != nil {
		return
	}
	defer conn.Close()
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	_, err = conn.Write(message)
	if err == nil {
		// A closed socket has no user, so this one stays open until the other node hangs up.
		_, _ = conn.Read(make([]byte, 1))
	}
}

// accept passes a stream, or the packet in it, to memberlist. The stream is no longer the caller's.
func (p *port) accept(conn net.Conn) {
	_ = conn.SetReadDeadline(time.Now().Add(packetTime))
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
