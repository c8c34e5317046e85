// Package auth decides who may do what. A caller has an [Identity]: the token and the TLS settings with which it dials
// nodes. A node has a [Keyring], which accepts TLS and turns the token that a caller presents into a [Grant]. The node
// then checks each request against that grant. A node without secrets relies on [Users] instead, and serves only some
// users of its own host. folder.go creates and updates a cluster's folder of secrets.
//
// Nodes prove themselves to each other with values that they derive from the cluster's key. See [Keyring.Derive].
//
// The package keeps these invariants:
//
//   - No error contains a secret, or any part of a line that may hold one.
//   - A client's token leaves its host only over TLS, unless the user has allowed otherwise.
//   - A grant never changes. When a token's line changes, the old grant is revoked and a new one is made.
//   - A reload that fails changes nothing.
//
// The only mutex is Keyring.reloadMu, a leaf that serializes reloads. Authentication takes no lock. Commands that
// change a folder of secrets lock it with flock(2).
package auth

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/remotedram/remotedram/kvstore"
)

// Role is a level of access. Each role includes the ones before it.
type Role uint8

// The roles. No token can have the role Node, which a caller proves with the cluster's key.
const (
	ReadOnly Role = iota + 1
	ReadWrite
	Admin
	Node
)

// Roles lists the names of the roles that a token can have, starting with [ReadOnly].
var Roles = []string{"read-only", "read-write", "admin"}

// ParseRole parses one of [Roles]. It ignores case, and accepts "_" for "-".
func ParseRole(text string) (Role, error) {
	i := slices.Index(Roles, strings.ReplaceAll(strings.ToLower(strings.TrimSpace(text)), "_", "-"))
	if i < 0 {
		return 0, errors.New("the role is not admin, read-write or read-only")
	}
	return Role(i + 1), nil
}

func (r Role) String() string {
	if r == Node {
		return "node"
	}
	return Roles[r-1]
}

// Grant says what one caller may do. It is immutable and safe for concurrent use. Its checks return nil or an error
// that wraps [kvstore.ErrDenied]. They do not look at revocation, so whoever keeps a grant must watch [Grant.OnRevoke].
type Grant struct {
	// Name is the token's name, which is not secret.
	Name string
	Role Role
	// Prefixes limits the grant to keys that start with one of them. If it is empty, the grant covers all keys.
	Prefixes []string

	// valid ends when the grant is revoked. It is nil for a grant that cannot be revoked.
	valid  context.Context
	revoke context.CancelFunc
}

// Anyone is the grant of every client of a node that has no tokens.
var Anyone = &Grant{Role: Admin}

// Limited reports whether the grant is read-only or for a prefix. Such a caller must get neither an rkey nor a mapping,
// since either gives access to all of the node's memory.
func (g *Grant) Limited() bool { return g.Role == ReadOnly || len(g.Prefixes) > 0 }

// OnRevoke calls end in a new goroutine once the grant is revoked, unless stop is called first. stop behaves as in
// [context.AfterFunc].
func (g *Grant) OnRevoke(end func(error)) (stop func() bool) {
	if g.valid == nil {
		return func() bool { return true }
	}
	return context.AfterFunc(g.valid, func() { end(g.Revoked()) })
}

// Revoked returns a denial once the grant is revoked, and nil until then.
func (g *Grant) Revoked() error {
	if g.valid == nil || g.valid.Err() == nil {
		return nil
	}
	return g.deny("was revoked or changed")
}

// deny returns a [kvstore.ErrDenied] whose message names the caller.
func (g *Grant) deny(format string, args ...any) error {
	who := "a caller with no token"
	if g.Name != "" {
		who = fmt.Sprintf("token %q", g.Name)
	}
	return fmt.Errorf("%w: %s %s", kvstore.ErrDenied, who, fmt.Sprintf(format, args...))
}

func (g *Grant) denyOutsidePrefixes() error {
	return g.deny("may use only keys that start with %.100q", g.Prefixes)
}

// Has checks that the grant has at least this role, whatever its prefixes.
func (g *Grant) Has(role Role) error {
	if g.Role < role {
		return g.deny("is %v, and this needs %v", g.Role, role)
	}
	return nil
}

// HasEverywhere checks that the grant has this role for all keys.
func (g *Grant) HasEverywhere(role Role) error { return g.May(role, "") }

// May checks that the grant has this role for a key. It then also has it for all keys that start with that key.
func (g *Grant) May(role Role, key string) error {
	if len(g.Prefixes) > 0 && !slices.ContainsFunc(g.Prefixes, func(prefix string) bool { return strings.HasPrefix(key, prefix) }) {
		return g.denyOutsidePrefixes()
	}
	return g.Has(role)
}

// MayAll checks that the grant has this role for every key that a query could select. The query's prefix, or its range,
// must lie within a single one of the grant's prefixes.
func (g *Grant) MayAll(role Role, q kvstore.Query) error {
	within := func(prefix string) bool {
		end := kvstore.PrefixEnd(prefix)
		return strings.HasPrefix(q.Prefix, prefix) || q.Start >= prefix && (end == "" || q.End != "" && q.End <= end)
	}
	if len(g.Prefixes) > 0 && !slices.ContainsFunc(g.Prefixes, within) {
		return g.denyOutsidePrefixes()
	}
	return g.Has(role)
}
