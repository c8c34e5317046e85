package gossip

import (
	"bytes"
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/hashicorp/memberlist"
)

// port is a [memberlist.Transport] over the node's own sockets.
type port struct {
	config     Config
	advertised netip.AddrPort
	packets    chan *memberlist.Packet
	streams    chan net.Conn
	alive      context.Context
	stop       context.CancelFunc
	reading    sync.WaitGroup
}

func newPort(config Config, advertised netip.AddrPort) *port {
	p := &port{config: config, advertised: advertised, packets: make(chan *memberlist.Packet), streams: make(chan net.Conn)}
	p.alive, p.stop = context.WithCancel(context.Background())
	p.reading.Go(p.read)
	return p
}

func (p *port) read() {
	for buffer := make([]byte, 64<<10); ; {
		n, from, err := p.config.Packets.ReadFrom(buffer)
		if errors.Is(err, net.ErrClosed) {
			return
		} else if n == 0 {
			continue
		}
		select {
		case p.packets <- &memberlist.Packet{Buf: bytes.Clone(buffer[:n]), From: from, Timestamp: time.Now()}:
		case <-p.alive.Done():
			return
		}
	}
}

func (p *port) FinalAdvertiseAddr(string, int) (net.IP, int, error) {
	return p.advertised.Addr().AsSlice(), int(p.advertised.Port()), nil
}

func (p *port) WriteTo(packet []byte, address string) (time.Time, error) {
	to, err := netip.ParseAddrPort(address)
	if err == nil {
		_, err = p.config.Packets.WriteTo(packet, net.UDPAddrFromAddrPort(to))
	}
	return time.Now(), err
}

func (p *port) DialTimeout(address string, timeout time.Duration) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(p.alive, timeout)
	defer cancel()
	return p.config.Dial(ctx, address)
}

func (p *port) PacketCh() <-chan *memberlist.Packet { return p.packets }
func (p *port) StreamCh() <-chan net.Conn           { return p.streams }

func (p *port) Shutdown() error {
	p.stop()
	err := p.config.Packets.Close()
	p.reading.Wait()
	return err
}
