// Package compat says which versions of the protocol this release speaks, and chooses the one that two ends use.
//
// One version covers all that is private between nodes and clients: the frames, the handshakes of the paths, the calls
// among nodes, and the format in which the cluster map is sent and logged. A release speaks its own version and that of
// the release before it, so a cluster can be upgraded one node at a time. The cluster's map names the active version, and
// no node uses a later one. "Change the protocol" in docs/design.md has the steps for a new version.
//
// The package has no locks and no I/O.
package compat

import (
	"errors"
	"fmt"
)

// Version is a version of the protocol.
type Version uint32

// Min and Max are the oldest and the newest version that this release speaks.
const (
	Min Version = 12
	Max Version = 12
)

// Range is the versions that a node or a client speaks. Both ends are included.
type Range struct{ Min, Max Version }

// Own returns the range of this release.
func Own() Range { return Range{Min, Max} }

// Message is a protobuf message in which its sender states its range.
type Message interface {
	GetProtocolMin() uint32
	GetProtocolMax() uint32
}

// RangeOf returns the range that a message states.
func RangeOf(m Message) Range { return Range{Version(m.GetProtocolMin()), Version(m.GetProtocolMax())} }

// Has reports whether a version is in the range.
func (r Range) Has(v Version) bool { return r.Min <= v && v <= r.Max }

// Overlaps reports whether two ranges have a version in common.
func (r Range) Overlaps(other Range) bool { return r.Min <= other.Max && other.Min <= r.Max }

// String returns a text such as "protocol 12" or "protocols 12 to 13".
func (r Range) String() string {
	switch r.Min {
	case 0:
		return "an earlier protocol"
	case r.Max:
		return fmt.Sprint("protocol ", r.Max)
	default:
		return fmt.Sprintf("protocols %d to %d", r.Min, r.Max)
	}
}

// ErrMismatch means that a client and a node have no version that both may use.
var ErrMismatch = errors.New("the protocols differ")

// Agree returns the version for a session: the newest that both ends speak, and that is no later than the cluster's
// active version. Its error is an [ErrMismatch] that says which end to upgrade.
func Agree(client, node Range, active Version) (Version, error) {
	chosen := min(client.Max, node.Max, active)
	if client.Has(chosen) && node.Has(chosen) {
		return chosen, nil
	}
	if client.Max < node.Min {
		return 0, fmt.Errorf("%w: the client speaks %v, and the node %v; upgrade the client", ErrMismatch, client, node)
	}
	return 0, fmt.Errorf("%w: the client speaks %v, and the cluster uses protocol %d; upgrade the nodes", ErrMismatch, client, active)
}
