package compare

import (
	"net"
	"os/exec"
	"strconv"
	"testing"

	"github.com/remotedram/remotedram/internal/testutil"
)

// freePort returns a port that is free on loopback. At the far end of a delay line, only these benchmarks listen.
func freePort(b *testing.B) string {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	must(b, err)
	must(b, l.Close())
	return strconv.Itoa(l.Addr().(*net.TCPAddr).Port)
}

// startPeer runs a peer's server, and waits until it listens at address.
func startPeer(b *testing.B, at site, network, address string, command ...string) server {
	process := at.spawn(b, exec.Command(command[0], command[1:]...))
	awaitListener(b, network, address)
	return server{address: address, pids: []int{process.PID()}}
}

func awaitListener(b *testing.B, network, address string) {
	testutil.Await(b, "a listener at "+address, func() bool {
		conn, err := net.Dial(network, address)
		return err == nil && conn.Close() == nil
	})
}

// These say which rows a peer's configuration enters. Each enters only those in which it can be that peer's fastest.
func isLarge(r row) bool      { return r.Size >= largeFrom }
func isShared(r row) bool     { return r.Shared }
func isUnshared(r row) bool   { return !r.Shared }
func isSmallCrowd(r row) bool { return r.Clients > 1 && !isLarge(r) }

// comparesOnOneHost selects the rows whose targets compare shm with any socket, and so with a Unix socket too.
func (s site) comparesOnOneHost(r row) bool {
	return s == site{} && r.isSingle() && r.Size == smallSize
}
