package host

import (
	"fmt"
	"net"
	"net/netip"
)

// InterfaceOf returns the name of the network interface that has this address.
func InterfaceOf(ip netip.Addr) (string, error) {
	ip = ip.Unmap().WithZone("")
	interfaces, err := net.Interfaces()
	if err != nil {
		return "", fmt.Errorf("list network interfaces: %w", err)
	}
	for _, candidate := range interfaces {
		if ip.IsLoopback() && candidate.Flags&net.FlagLoopback != 0 {
			return candidate.Name, nil
		}
		addresses, _ := candidate.Addrs() // An interface that cannot be read is skipped.
		for _, address := range addresses {
			if prefix, err := netip.ParsePrefix(address.String()); err == nil && prefix.Addr() == ip {
				return candidate.Name, nil
			}
		}
	}
	return "", fmt.Errorf("no network interface has the address %s", ip)
}
