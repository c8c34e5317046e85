// Package fork tells a program that calls fork(2) what its child must not inherit.
//
// Go itself never forks without exec, so this matters only in the C library, which sets a
// [Guard]. Without one, the package does nothing.
//
// A child that kept a client's socket would keep its session alive, and the node could not
// reuse what the parent held. A child that kept a view would see it change once the parent
// released it.
package fork

import (
	"context"
	"errors"
	"net"
	"syscall"
)

// Guard acts at each fork. It is safe for concurrent use.
type Guard interface {
	// Forks returns how many forks have happened. It waits for one that is under way.
	Forks() uint64
	// Delay holds forks back until done, for work that waits for no peer. Calls must not nest.
	Delay() (done func())
	// CloseInChild has each later child close fd, for as long as that is the same file.
	CloseInChild(fd int)
	// CopyForChild gives each later child a copy of view, which is a part of mapping, until release.
	CopyForChild(mapping, view []byte) (release func())
}

type noGuard struct{}

func (noGuard) Forks() uint64                   { return 0 }
func (noGuard) Delay() func()                   { return func() {} }
func (noGuard) CloseInChild(int)                {}
func (noGuard) CopyForChild(_, _ []byte) func() { return func() {} }

var guard Guard = noGuard{}

// SetGuard must be called before any client exists.
func SetGuard(g Guard) { guard = g }

// Delay is that of the [Guard].
func Delay() (done func()) { return guard.Delay() }

// CloseInChild is that of the [Guard].
func CloseInChild(fd int) { guard.CloseInChild(fd) }

// CopyForChild is that of the [Guard].
func CopyForChild(mapping, view []byte) (release func()) { return guard.CopyForChild(mapping, view) }

// maxDials keeps a program that forks without a pause from never connecting.
const maxDials = 16

var errInherited = errors.New("a child may have inherited the socket")

// Dial connects with a socket that no child keeps.
//
// A fork can fall between the making of a socket and [Guard.CloseInChild]. Such a socket
// is dropped before it connects, and another is made.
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
