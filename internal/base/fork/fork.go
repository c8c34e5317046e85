// Package fork tells a program that calls fork(2) what its child must not inherit.
//
// Go itself never forks without exec, so this matters only in the C library, which sets a
// [Guard]. Without one, the package does nothing.
//
// There are two things that a child must not share with its parent. One is a client's sockets: a child that kept
// one open would keep the session alive, and the node could never reuse the memory that the parent had pinned.
// The other is a view, which is a value read in place in the node's memory: its bytes may change as soon as the parent
// releases it, so the child needs its own copy.
//
// The package has no locks. The guard is set once, before any other use, and does its own locking.
package fork

import (
	"context"
	"errors"
	"net"
	"syscall"
)

// Guard is what the program's fork handlers offer to the Go code. It must be safe for concurrent use.
type Guard interface {
	// Forks returns how many forks have happened. If a fork is in progress, it waits for it.
	Forks() uint64
	// Delay blocks forks until done is called. The work in between must not wait for a peer, since it would stall
	// the forking thread too. Calls must not nest.
	Delay() (done func())
	// CloseInChild makes every later child close fd, as long as fd still refers to the same file.
	CloseInChild(fd int)
	// CopyForChild gives each later child a copy of view, which lies inside mapping, until release is called.
	CopyForChild(mapping, view []byte) (release func())
}

// noGuard is the guard of a program that never forks.
type noGuard struct{}

func (noGuard) Forks() uint64                   { return 0 }
func (noGuard) Delay() func()                   { return func() {} }
func (noGuard) CloseInChild(int)                {}
func (noGuard) CopyForChild(_, _ []byte) func() { return func() {} }

var guard Guard = noGuard{}

// SetGuard installs g. It is not synchronized, so it must be called before any client exists.
func SetGuard(g Guard) { guard = g }

// Delay calls [Guard.Delay] on the installed guard.
func Delay() (done func()) { return guard.Delay() }

// CloseInChild calls [Guard.CloseInChild] on the installed guard.
func CloseInChild(fd int) { guard.CloseInChild(fd) }

// CopyForChild calls [Guard.CopyForChild] on the installed guard.
func CopyForChild(mapping, view []byte) (release func()) { return guard.CopyForChild(mapping, view) }

// maxDials bounds the attempts of [Dial], so that a program which forks all the time can still connect. The last
// attempt uses its socket even if a child may have it.
const maxDials = 16

var errInherited = errors.New("a child may have inherited the socket")

// Dial connects with a socket that no child keeps.
//
// A fork can happen after a socket is created and before [Guard.CloseInChild] registers it. Dial detects that by the
// count of forks, drops the socket before it connects, and tries again at once with a new one.
func Dial(ctx context.Context, network, address string) (net.Conn, error) {
	for dial := 1; ; dial++ {
		forks := guard.Forks()
		dialer := net.Dialer{Control: func(_, _ string, socket syscall.RawConn) error {
			err := socket.Control(func(fd uintptr) { guard.CloseInChild(int(fd)) })
			if err == nil && guard.Forks() != forks && dial < maxDials {
				return errInherited
			}
			return err
		}}
		conn, err := dialer.DialContext(ctx, network, address)
		if !errors.Is(err, errInherited) {
			return conn, err
		}
	}
}
