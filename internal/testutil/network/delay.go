package network

import (
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/internal/testutil"
)

const (
	// roleVariable tells a test binary that it has been restarted, and in which role.
	roleVariable                = "RDRAM_TEST_NETWORK_ROLE"
	roleIsolated, roleForwarder = "isolated", "forwarder"

	// nearDevice and farDevice are the TUN devices at the ends of a delay line.
	nearDevice, farDevice = "near", "far"
	nearIP                = "10.78.0.1"
	// FarIP is the address of the host at the far end of a [DelayLine].
	FarIP = "10.78.0.2"
)

// Isolate restarts the test binary in a network namespace of its own, which has only loopback. That lets the test's own
// sockets use a [DelayLine], and leaves the machine's network alone. TestMain must call it before any test runs.
//
// Isolate returns in the restarted binary. Without root or iproute2, it returns with nothing changed. In
// the process of a delay line, it runs that line instead of the tests.
func Isolate() error {
	switch os.Getenv(roleVariable) {
	case roleForwarder:
		return forward()
	case roleIsolated:
		if output, err := ip("link", "set", "lo", "up").CombinedOutput(); err != nil {
			return fmt.Errorf("bring up loopback: %w: %s", err, output)
		}
		return nil
	}
	program, err := os.Executable()
	if err != nil {
		return err
	}
	// Only this thread enters the namespace, and the restarted binary inherits it from this thread.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if ip("-Version").Run() != nil || unix.Unshare(unix.CLONE_NEWNET) != nil {
		return nil
	}
	return unix.Exec(program, os.Args, append(os.Environ(), roleVariable+"="+roleIsolated))
}

// DelayLine joins the test's own namespace to a far host, and delays each packet between them. It loses and reorders
// none, and its bandwidth is limited only by the CPU. It is a process between two TUN devices, so it needs no netem.
type DelayLine struct {
	forwarder *testutil.Process
	far       string
}

// NewDelayLine creates a line with no delay, until the test ends. There can be one at a time. It needs [Isolate], root
// and iproute2, and without them it skips the test, or fails it in CI.
func NewDelayLine(t testing.TB) *DelayLine {
	t.Helper()
	if os.Getenv(roleVariable) != roleIsolated {
		unavailable(t, "a delay line needs root and iproute2")
	}
	n := newNamespace(t)
	program, err := os.Executable()
	testutil.Must(t, err)
	command := exec.Command(program)
	command.Env = append(os.Environ(), roleVariable+"="+roleForwarder)
	line := &DelayLine{testutil.Spawn(t, command), n.name}
	line.forwarder.Expect("ready")
	// A device drops what its queue cannot hold while the forwarder is behind.
	const queue = "10000"
	n.run("link", "set", farDevice, "netns", line.far)
	n.run("address", "add", nearIP+"/24", "dev", nearDevice)
	n.run("link", "set", nearDevice, "txqueuelen", queue, "up")
	n.run("-n", line.far, "address", "add", FarIP+"/24", "dev", farDevice)
	n.run("-n", line.far, "link", "set", farDevice, "txqueuelen", queue, "up")
	n.run("-n", line.far, "link", "set", "lo", "up")
	return line
}

// SetDelay sets the time that the line adds to a round trip. Half of it falls in each direction.
func (l *DelayLine) SetDelay(roundTrip time.Duration) {
	l.forwarder.Send(int64(roundTrip / 2))
	l.forwarder.Expect("set")
}

// PID returns the id of the process that forwards the packets.
func (l *DelayLine) PID() int { return l.forwarder.PID() }

// AtFarEnd returns a command like the given one that runs on the far host, in the manner of [Network.Command].
func (l *DelayLine) AtFarEnd(command *exec.Cmd) *exec.Cmd {
	far := ip(append([]string{"netns", "exec", l.far, command.Path}, command.Args[1:]...)...)
	far.Env = command.Env
	return far
}
