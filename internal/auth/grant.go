// Package auth decides who may do what. A client has an [Identity], and a node has a [Keyring]
// that turns what the client presents into a [Grant].
//
// No error of this package has a secret in it, nor any part of a line that may hold one.
package auth

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/remotedram/remotedram/kvstore"
)

// Role is what a caller may do. Each includes those before it.
type Role uint8

// The roles. No token has the last, which is proved by the cluster's key.
const (
	ReadOnly Role = iota + 1
	ReadWrite
	Admin
	Node
)

// Roles has the names of those that a token can have, in order.
var Roles = []string{"read-only", "read-write", "admin"}

// ParseRole reads one of [Roles].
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

// Grant is what one caller may do. It never changes: a token whose line does gets a new one.
type Grant struct {
	// Name is the token's, which is no secret.
	Name string
	Role Role
	// Prefixes has the beginnings of the keys that it is for. With none, it is for all.
	Prefixes []string

	// valid is nil unless the grant can be revoked.
	valid  context.Context
	revoke context.CancelFunc
}

// Anyone is the grant of every caller where there are no tokens.
var Anyone = &Grant{Role: Admin}

// Limited reports whether an rkey or a writable mapping would allow more than the grant does.
func (g *Grant) Limited() bool { return g.Role == ReadOnly || len(g.Prefixes) > 0 }

// OnRevoke calls end in a goroutine once the grant is revoked, unless stop is called first.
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

func (g *Grant) deny(format string, args ...any) error {
	who := "a caller with no token"
	if g.Name != "" {
		who = fmt.Sprintf("token %q", g.Name)
	}
	return fmt.Errorf("%w: %s %s", kvstore.ErrDenied, who, fmt.Sprintf(format, args...))
}

func (g *Grant) outside() error {
	return g.deny("may use only keys that start with %.100q", g.Prefixes)
}

// Has checks the role alone.
func (g *Grant) Has(role Role) error {
	if g.Role < role {
		return g.deny("is %v, and this needs %v", g.Role, role)
	}
	return nil
}

// HasEverywhere checks for a role over all keys.
func (g *Grant) HasEverywhere(role Role) error { return g.May(role, "") }

// May checks for a role over a key, or over all keys with that prefix.
func (g *Grant) May(role Role, key string) error {
	if len(g.Prefixes) > 0 && !slices.ContainsFunc(g.Prefixes, func(prefix string) bool { return strings.HasPrefix(key, prefix) }) {
		return g.outside()
	}
	return g.Has(role)
}

// MayAll checks for a role over every key that a query could select.
func (g *Grant) MayAll(role Role, q kvstore.Query) error {
	within := func(prefix string) bool {
		end := kvstore.PrefixEnd(prefix)
		return strings.HasPrefix(q.Prefix, prefix) || q.Start >= prefix && (end == "" || q.End != "" && q.End <= end)
	}
	if len(g.Prefixes) > 0 && !slices.ContainsFunc(g.Prefixes, within) {
		return g.outside()
	}
	return g.Has(role)
}
