package auth

import (
	"fmt"
	"net"
	"os"
	"os/user"
	"slices"
	"strconv"

	"github.com/remotedram/remotedram/internal/auth/sockowner"
	"github.com/remotedram/remotedram/kvstore"
)

// AnyUser stands for all users in a list of names.
const AnyUser = "any"

// Users is a set of this host's users, by user ID. The nil set contains everyone.
type Users []uint32

// FindUsers returns the set of the process's own user, root, and the named users. Each name is a login name, a user ID
// or [AnyUser].
func FindUsers(names []string) (Users, error) {
	users := Users{0, uint32(os.Geteuid())}
	for _, name := range names {
		if name == AnyUser {
			return nil, nil
		}
		found, err := user.Lookup(name)
		if err == nil {
			name = found.Uid
		}
		id, err := strconv.ParseUint(name, 10, 32)
		if err != nil {
			return nil, fmt.Errorf("this host has no user %q", name)
		}
		users = append(users, uint32(id))
	}
	return users, nil
}

// Has reports whether a user is in the set.
func (u Users) Has(id uint32) bool { return u == nil || slices.Contains(u, id) }

// CheckCaller returns a denial unless one of the users made this connection, which was accepted on loopback. It also
// denies a caller whose user cannot be found. server names the refusing program in the message, such as "node".
func (u Users) CheckCaller(conn net.Conn, server string) error {
	if u == nil {
		return nil
	}
	id, err := sockowner.Dialer(conn)
	if err != nil {
		return fmt.Errorf("%w: this %s serves only some users of its host, and cannot tell who calls: %w; see its --allow-users", kvstore.ErrDenied, server, err)
	}
	if !u.Has(id) {
		return fmt.Errorf("%w: this %s is private, and does not serve user %d; see its --allow-users", kvstore.ErrDenied, server, id)
	}
	return nil
}

// checkListener fails unless one of the users listens at the other end of a connection that was made on loopback.
// Without secrets, nothing else tells a node from another user's program that has taken its port.
func (u Users) checkListener(conn net.Conn) error {
	if u == nil || !isLoopback(conn) {
		return nil
	}
	id, err := sockowner.Listener(conn)
	if err != nil {
		// This also happens when a node has just stopped, so it is not reported as a denial.
		return fmt.Errorf("find who listens on %v: %w", conn.RemoteAddr(), err)
	}
	if !u.Has(id) {
		return fmt.Errorf("%w: user %d listens on %v, and this node is private; see --allow-users", kvstore.ErrDenied, id, conn.RemoteAddr())
	}
	return nil
}

func isLoopback(conn net.Conn) bool { return conn.RemoteAddr().(*net.TCPAddr).IP.IsLoopback() }
