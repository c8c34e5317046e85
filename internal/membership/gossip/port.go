package gossip

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/hashicorp/memberlist"
	"golang.org/x/sync/errgroup"
)

// port is a [memberlist.Transport] over the node's own sockets, so that gossip needs no port of its own.
type port struct {
	config     Config
	advertised netip.AddrPort
	packets    chan *memberlist.Packet
	streams    chan net.Conn
	alive      context.Context
	stop       context.CancelFunc
	reading    sync.WaitGroup

	// mu is held to start a goroutine in sending and to end alive, so that none starts once Shutdown waits for them.
	mu      sync.Mutex
	sending errgroup.Group
}

func newPort(config Config, advertised netip.AddrPort) *port {
	p := &port{config: config, advertised: advertised, packets: make(chan *memberlist.Packet), streams: make(chan net.Conn)}
	p.alive, p.stop = context.WithCancel(context.Background())
	p.sending.SetLimit(maxSending)
	p.reading.Go(p.read)
	return p
}

// read passes UDP packets to memberlist until the socket is closed. It discards them if UDP is not trusted.
func (p *port) read() {
	buffer := make([]byte, 64<<10)
	for {
		n, from, err := p.config.Packets.ReadFrom(buffer)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if trustsUDP(p.config) {
			p.receive(buffer[:n], from)
		}
	}
}

func (p *port) FinalAdvertiseAddr(string, int) (net.IP, int, error) {
	return p.advertised.Addr().AsSlice(), int(p.advertised.Port()), nil
}

func (p *port) WriteTo(packet []byte, address string) (time.Time, error) {
	if !trustsUDP(p.config) {
		p.sendInStream(packet, address)
		return time.Now(), nil
	}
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
	p.mu.Lock()
	p.stop()
	p.mu.Unlock()
	_ = p.sending.Wait() // A lost packet is no error.
	err := p.config.Packets.Close()
	p.reading.Wait()
	return err
}
