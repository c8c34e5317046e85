package node

import (
	"context"
	"errors"
	"net"
	"strconv"
	"strings"
)

// listen opens one port for TCP and for gossip's UDP.
func listen(ctx context.Context, address string) (net.Listener, net.PacketConn, error) {
	const tries = 20
	for try := 1; ; try++ {
		streams, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
		if err != nil {
			return nil, nil, err
		}
		packets, err := new(net.ListenConfig).ListenPacket(ctx, "udp", streams.Addr().String())
		if err == nil {
			return streams, packets, nil
		}
		if err = errors.Join(err, streams.Close()); try == tries || !strings.HasSuffix(address, ":0") {
			return nil, nil, err
		}
	}
}

// advertised returns the address that others reach the node at. A port of 0 in given is the one it listens on.
func advertised(given string, listening *net.TCPAddr) string {
	host, port, _ := net.SplitHostPort(given)
	if port == "" || port == "0" {
		port = strconv.Itoa(listening.Port)
	}
	if host == "" {
		host = listening.IP.String()
		if listening.IP.IsUnspecified() {
			host = firstOutwardIP()
		}
	}
	return net.JoinHostPort(host, port)
}

func firstOutwardIP() string {
	addresses, _ := net.InterfaceAddrs() // with none, loopback is all there is
	for _, address := range addresses {
		if network, ok := address.(*net.IPNet); ok && network.IP.IsGlobalUnicast() {
			return network.IP.String()
		}
	}
	return "127.0.0.1"
}
