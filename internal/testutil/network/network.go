// Package network gives a test hosts of its own: network namespaces behind one
// router, which can drop what any sends to any other. Nothing leaves them.
package network

import (
	"crypto/rand"
	"fmt"
	"net"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// Network lasts until its test ends.
type Network struct {
	t    testing.TB
	name string
}

// New makes so many hosts. That takes root, and iproute2.
func New(t testing.TB, hosts int) *Network {
	t.Helper()
	n := &Network{t, "rdram-" + strings.ToLower(rand.Text()[:8])}
	if output, err := ip("netns", "add", n.name).CombinedOutput(); err != nil && os.Getenv("CI") == "" {
		t.Skipf("cannot make a network namespace: %v: %s", err, output)
	} else if err != nil {
		t.Fatalf("cannot make a network namespace: %v: %s", err, output)
	}
	t.Cleanup(func() { n.run("netns", "delete", n.name) })
	n.run("netns", "exec", n.name, "sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward")
	for host := range hosts {
		space, port, gateway := n.Space(host), fmt.Sprint("port", host), fmt.Sprintf("10.77.%d.1", host)
		n.run("netns", "add", space)
		t.Cleanup(func() { n.run("netns", "delete", space) })
		n.run("-n", n.name, "link", "add", port, "up", "type", "veth", "peer", "name", "eth0", "netns", space)
		n.run("-n", n.name, "address", "add", gateway+"/24", "dev", port)
		n.run("-n", space, "address", "add", n.IP(host)+"/24", "dev", "eth0")
		n.run("-n", space, "link", "set", "lo", "up")
		n.run("-n", space, "link", "set", "eth0", "up")
		n.run("-n", space, "route", "add", "default", "via", gateway)
	}
	return n
}

func ip(args ...string) *exec.Cmd {
	program, err := exec.LookPath("ip")
	if err != nil {
		program = "/usr/sbin/ip" // which is often not on the path
	}
	return exec.Command(program, args...)
}

func (n *Network) run(args ...string) {
	n.t.Helper()
	if output, err := ip(args...).CombinedOutput(); err != nil {
		n.t.Errorf("ip %s: %v: %s", strings.Join(args, " "), err, output)
	}
}

// Space returns the name of a host's namespace.
func (n *Network) Space(host int) string { return fmt.Sprint(n.name, "-", host) }

// IP returns a host's address.
func (n *Network) IP(host int) string { return fmt.Sprintf("10.77.%d.2", host) }

// Command returns one that runs on a host. Its process is the program's own.
func (n *Network) Command(host int, program string, args ...string) *exec.Cmd {
	return ip(append([]string{"netns", "exec", n.Space(host), program}, args...)...)
}

// Dial connects from a host.
func (n *Network) Dial(host int, address string) (conn net.Conn, err error) {
	var done sync.WaitGroup
	done.Go(func() {
		runtime.LockOSThread() // for good, so the thread ends with the goroutine
		var space *os.File
		if space, err = os.Open("/run/netns/" + n.Space(host)); err != nil {
			return
		}
		defer space.Close()
		if err = unix.Setns(int(space.Fd()), unix.CLONE_NEWNET); err == nil {
			conn, err = net.DialTimeout("tcp", address, time.Minute)
		}
	})
	done.Wait()
	return conn, err
}

// Cut drops, in silence, what one host sends to another.
func (n *Network) Cut(from, to int) { n.rule("add", from, to) }

// Heal undoes Cut.
func (n *Network) Heal(from, to int) { n.rule("delete", from, to) }

func (n *Network) rule(verb string, from, to int) {
	n.t.Helper()
	n.run("-n", n.name, "rule", verb, "from", n.IP(from), "to", n.IP(to), "blackhole")
}
