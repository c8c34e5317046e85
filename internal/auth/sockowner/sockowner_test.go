package sockowner

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/internal/testutil/check"
)

var must = check.Must

// testUser owns the sockets that tests dial with. It is not root, which is also what a closed socket shows.
func testUser() int {
	if os.Geteuid() == 0 {
		return 12345
	}
	return os.Geteuid()
}

// connect returns both ends of a connection that testUser makes from a socket of this family.
func connect(t *testing.T, host string, family int) (dialed *os.File, accepted net.Conn) {
	listener, err := net.Listen("tcp", net.JoinHostPort(host, "0"))
	if err != nil {
		t.Skipf("this host cannot listen on %s: %v", host, err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	fd, err := unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Skipf("this host has no sockets of family %d: %v", family, err)
	}
	dialed = os.NewFile(uintptr(fd), "socket")
	t.Cleanup(func() { _ = dialed.Close() })
	must(t, dialed.Chown(testUser(), -1))
	to := tcpAddr(listener.Addr())
	var address unix.Sockaddr = &unix.SockaddrInet6{Addr: to.Addr().As16(), Port: int(to.Port())}
	if family == unix.AF_INET {
		address = &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())}
	}
	must(t, unix.Connect(fd, address))
	accepted, err = listener.Accept()
	must(t, err)
	t.Cleanup(func() { _ = accepted.Close() })
	return dialed, accepted
}

func TestEachWayOfAskingKnowsOnlyOpenSockets(t *testing.T) {
	for name, c := range map[string]struct {
		host   string
		family int
	}{"IPv4": {"127.0.0.1", unix.AF_INET}, "IPv6": {"::1", unix.AF_INET6}, "v4-mapped": {"127.0.0.1", unix.AF_INET6}} {
		for way, ask := range map[string]func(query) (uint32, error){"sock_diag": fromDiag, "tables": fromTables} {
			t.Run(name+"/"+way, func(t *testing.T) {
				dialed, accepted := connect(t, c.host, c.family)
				ours, theirs := tcpAddr(accepted.LocalAddr()), tcpAddr(accepted.RemoteAddr())
				user, err := ask(query{theirs, ours})
				if err != nil || int(user) != testUser() {
					t.Errorf("the dialer is user %d, or %v", user, err)
				}
				user, err = ask(query{local: ours})
				if err != nil || int(user) != os.Geteuid() {
					t.Errorf("the listener is user %d, or %v", user, err)
				}
				user, err = ask(query{ours, netip.AddrPortFrom(ours.Addr(), 1)})
				if !errors.Is(err, ErrUnknown) {
					t.Errorf("a listener passed for a connection of user %d, or %v", user, err)
				}
				must(t, dialed.Close())
				user, err = ask(query{theirs, ours})
				if !errors.Is(err, ErrUnknown) {
					t.Errorf("a closed socket has user %d, or %v", user, err)
				}
			})
		}
	}
}

func TestAConnectionThatWasResetHasNoUser(t *testing.T) {
	dialed, accepted := connect(t, "127.0.0.1", unix.AF_INET)
	must(t, unix.SetsockoptLinger(int(dialed.Fd()), unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}))
	must(t, dialed.Close())
	user, err := Dialer(accepted)
	if !errors.Is(err, ErrUnknown) {
		t.Errorf("it has user %d, or %v", user, err)
	}
}
