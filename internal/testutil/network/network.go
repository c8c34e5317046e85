// Package network gives a test several hosts on one machine. Each host is a network namespace, and one more namespace
// routes between them and can drop the packets from any host to any other. No packet leaves these namespaces, but
// [Network.Expose] relays connections to a server of the test.
//
// A [DelayLine] instead joins the test's own process to one far host, with a delay between them.
package network

import (
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

// Network is a set of hosts, numbered from 0. It is removed when its test ends.
type Network struct {
	t    testing.TB
	name string
}

// New creates a network with the given number of hosts. It needs root and iproute2, and without them it skips the
// test, or fails it in CI.
func New(t testing.TB, hosts int) *Network {
	t.Helper()
	n := newNamespace(t)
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

// newNamespace creates a network that has no hosts yet, and the namespace of its name.
func newNamespace(t testing.TB) *Network {
	t.Helper()
	n := &Network{t, "rdram-" + strings.ToLower(rand.Text()[:8])}
	if output, err := ip("netns", "add", n.name).CombinedOutput(); err != nil {
		unavailable(t, fmt.Sprintf("cannot make a network namespace: %v: %s", err, output))
	}
	t.Cleanup(func() { n.run("netns", "delete", n.name) })
	return n
}

// unavailable skips the test, or fails it in CI.
func unavailable(t testing.TB, reason string) {
	t.Helper()
	if os.Getenv("CI") == "" {
		t.Skip(reason)
	}
	t.Fatal(reason)
}

// programOf returns the path of one of iproute2's programs.
func programOf(name string) string {
	program, err := exec.LookPath(name)
	if err != nil {
		return "/usr/sbin/" + name // which is often not on the path
	}
	return program
}

func ip(args ...string) *exec.Cmd { return exec.Command(programOf("ip"), args...) }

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

// Command returns a command that runs a program on a host. `ip netns exec` executes the program in its own process,
// so signals to the command reach the program.
func (n *Network) Command(host int, program string, args ...string) *exec.Cmd {
	return ip(append([]string{"netns", "exec", n.Space(host), program}, args...)...)
}

// Dial opens a TCP connection from a host.
func (n *Network) Dial(host int, address string) (conn net.Conn, _ error) {
	err := n.runOn(host, func() (err error) {
		conn, err = net.DialTimeout("tcp", address, time.Minute)
		return err
	})
	return conn, err
}

// runOn calls open on a thread that is in a host's namespace. The sockets that it opens stay in that namespace.
func (n *Network) runOn(host int, open func() error) error {
	var thread errgroup.Group
	thread.Go(func() error {
		runtime.LockOSThread() // never unlocked, so the thread ends with the goroutine
		space, err := os.Open("/run/netns/" + n.Space(host))
		if err != nil {
			return err
		}
		defer space.Close()
		if err := unix.Setns(int(space.Fd()), unix.CLONE_NEWNET); err != nil {
			return err
		}
		return open()
	})
	return thread.Wait()
}

// Expose lets a host reach a server that the test runs on its own loopback, at the same address. No cut affects that.
func (n *Network) Expose(host int, address string) {
	n.t.Helper()
	var listener net.Listener
	err := n.runOn(host, func() (err error) {
		listener, err = net.Listen("tcp", address)
		return err
	})
	if err != nil {
		n.t.Fatal(err)
	}
	n.t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for {
			caller, err := listener.Accept()
			if err != nil {
				return
			}
			go relay(caller, address)
		}
	}()
}

// relay passes bytes between a caller and the server at address, until either hangs up.
func relay(caller net.Conn, address string) {
	defer caller.Close()
	server, err := net.DialTimeout("tcp", address, time.Minute)
	if err != nil {
		return
	}
	go func() {
		defer server.Close()
		_, _ = io.Copy(server, caller)
	}()
	_, _ = io.Copy(caller, server)
}

// Limit bounds what a host sends to a rate as tc takes it, such as "1gbit".
func (n *Network) Limit(host int, rate string) {
	n.t.Helper()
	n.run("netns", "exec", n.Space(host), programOf("tc"), "qdisc", "add", "dev", "eth0", "root", "tbf", "rate", rate, "burst", "512kb", "latency", "20ms")
}

// Cut silently drops the packets that one host sends to another. The other direction still works.
func (n *Network) Cut(from, to int) { n.rule("add", from, to) }

// Heal undoes Cut.
func (n *Network) Heal(from, to int) { n.rule("delete", from, to) }

func (n *Network) rule(verb string, from, to int) {
	n.t.Helper()
	n.run("-n", n.name, "rule", verb, "from", n.IP(from), "to", n.IP(to), "blackhole")
}
