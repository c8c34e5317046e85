// Package sockowner asks the kernel which user is at the other end of a TCP connection within one network namespace.
// TCP has no SO_PEERCRED, so the other end's socket is looked up by its two addresses.
package sockowner

import (
	"errors"
	"net"
	"net/netip"
	"sync"
)

// ErrUnknown means that the other end has closed its socket, or is not in this network namespace.
var ErrUnknown = errors.New("the other end is closed, or not on this host")

// socket is the kernel's record of one. The remote port of a listener is 0.
type socket struct {
	local, remote netip.AddrPort
	user          uint32
	// open is false if no process has the socket, because it is closed or not yet accepted. The kernel may then
	// show root as its user.
	open bool
}

// query names a socket. Without a remote address it names the listener that takes connections to local.
type query struct{ local, remote netip.AddrPort }

// answeredBy reports whether s is the socket that is asked for, and has a user that can be believed.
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
	return owner(query{plain(conn.RemoteAddr()), plain(conn.LocalAddr())})
}

// Listener returns the user who listens at the other end of a connection that this process has made.
func Listener(conn net.Conn) (uint32, error) { return owner(query{local: plain(conn.RemoteAddr())}) }

// A crowd of callers takes turns, so that it needs only one descriptor for each way of asking.
var diagTurn, tableTurn sync.Mutex

func owner(q query) (uint32, error) {
	diagTurn.Lock()
	user, err := fromDiag(q)
	diagTurn.Unlock()
	if err == nil || errors.Is(err, ErrUnknown) {
		return user, err
	}
	// A kernel or a sandbox may lack sock_diag. The tables are much slower, but always there.
	tableTurn.Lock()
	defer tableTurn.Unlock()
	return fromTables(q)
}

func plain(address net.Addr) netip.AddrPort {
	tcp, _ := address.(*net.TCPAddr)
	return addrPort(tcp.AddrPort().Addr(), tcp.AddrPort().Port())
}

// addrPort gives an IPv4 address one form, whether its socket is of IPv4 or of IPv6.
func addrPort(ip netip.Addr, port uint16) netip.AddrPort {
	return netip.AddrPortFrom(ip.Unmap().WithZone(""), port)
}
