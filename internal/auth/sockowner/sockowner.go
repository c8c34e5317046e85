// Package sockowner asks the kernel which user is at the other end of a TCP connection within one network namespace.
// TCP has no SO_PEERCRED, so the other end's socket is looked up by its addresses: through sock_diag(7) if possible,
// and otherwise in the tables under /proc/net.
//
// Only a socket that some process has open counts, because the kernel may report root as the user of a closed one.
//
// The locks diagMu and tablesMu are leaves, and are never held together.
package sockowner

import (
	"errors"
	"net"
	"net/netip"
	"sync"
)

// ErrUnknown means that the other end has closed its socket, or is not in this network namespace.
var ErrUnknown = errors.New("the other end is closed, or not on this host")

// socket is the kernel's record of a TCP socket. The remote port of a listener is 0.
type socket struct {
	local, remote netip.AddrPort
	user          uint32
	// open is false if no process has the socket, because it is closed or not yet accepted. Its user then means
	// nothing.
	open bool
}

// query names a socket by its own addresses. Without a remote address, it names the listener that accepts connections
// to local.
type query struct{ local, remote netip.AddrPort }

// answeredBy reports whether s is the socket that q names, and is open.
func (q query) answeredBy(s socket) bool {
	switch {
	case !s.open:
		return false
	case q.remote.IsValid():
		return s.local == q.local && s.remote == q.remote
	case s.remote.Port() != 0 || s.local.Port() != q.local.Port():
		return false
	default:
		return s.local == q.local || s.local.Addr().IsUnspecified()
	}
}

// Dialer returns the user who made a connection that this process has accepted.
func Dialer(conn net.Conn) (uint32, error) {
	return owner(query{tcpAddr(conn.RemoteAddr()), tcpAddr(conn.LocalAddr())})
}

// Listener returns the user who listens at the other end of a connection that this process has made.
func Listener(conn net.Conn) (uint32, error) { return owner(query{local: tcpAddr(conn.RemoteAddr())}) }

// Lookups of each kind run one at a time, so that a burst of connections needs only one extra descriptor for each kind.
var diagMu, tablesMu sync.Mutex

// owner returns the user of the socket that q names.
func owner(q query) (uint32, error) {
	diagMu.Lock()
	user, err := fromDiag(q)
	diagMu.Unlock()
	if err == nil || errors.Is(err, ErrUnknown) {
		return user, err
	}
	// A kernel or a sandbox may lack sock_diag. The tables are much slower, but always there.
	tablesMu.Lock()
	defer tablesMu.Unlock()
	return fromTables(q)
}

// tcpAddr converts a TCP address to the form of addrPort.
func tcpAddr(address net.Addr) netip.AddrPort {
	tcp, _ := address.(*net.TCPAddr)
	return addrPort(tcp.AddrPort().Addr(), tcp.AddrPort().Port())
}

// addrPort normalizes an address, so that an IPv4 address compares equal to its v4-mapped IPv6 form.
func addrPort(ip netip.Addr, port uint16) netip.AddrPort {
	return netip.AddrPortFrom(ip.Unmap().WithZone(""), port)
}
