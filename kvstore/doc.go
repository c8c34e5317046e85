// Package kvstore is remotedram's contract: generations, options, listing,
// errors and limits. It has TensorStore's kvstore semantics and does no I/O.
//
// A key is a string of any bytes. Operations on one key are linearizable.
// Every write gives the key a [Generation] that is never used again, and reads,
// writes and deletes can be made conditional on it.
//
// The package has only values and pure functions, and so no locks. Package client implements the contract, and
// package kvstoretest checks an implementation.
package kvstore

import (
	"math"
	"time"
)

const (
	// MaxKeySize is the length of the longest key, in bytes.
	MaxKeySize = 4 << 10
	// MaxMetaSize is the length of the longest [Meta], in bytes.
	MaxMetaSize = 1 << 10
	// MaxHold is the longest [Hold].
	MaxHold = time.Hour
	// Forever is the [TTL] of a value that never expires, whatever its prefix's policy.
	Forever time.Duration = math.MaxInt64
)

// Info describes one stored value.
type Info struct {
	// Size is the length of the whole value, whatever range was read.
	Size int64
	// Generation names the write that stored the value.
	Generation Generation
	// Meta is what the write passed to [Meta], or nil. The caller owns it.
	Meta []byte
	// Expires is when the value's [TTL] ends, by its node's clock. It is zero if it never does.
	Expires time.Time
	// Pinned is whether the write had the option [Pinned].
	Pinned bool
	// Striped is whether the value is stored as pieces across the nodes. See [Whole].
	Striped bool
	// Versioned is whether the key is a name that has versions, which package versions opens. Size and Meta are then those
	// of the latest version.
	Versioned bool
}
