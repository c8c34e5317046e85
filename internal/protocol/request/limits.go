package request

import (
	"cmp"
	"fmt"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/kvstore"
)

// A client applies these checks before it sends a request, so that its user gets a clear error. A node applies them
// again as it decodes, and takes a request that fails one for malformed.

// MaxWritesPerCall bounds the index of a [WriteID], and so the results that a node keeps for one lane.
const MaxWritesPerCall = 1024

// MaxLeaseTime bounds the TTL of a lease on a compound value.
const MaxLeaseTime = 10 * time.Minute

// maxExpiry is thousands of years away, in milliseconds since 1970.
const maxExpiry = 1 << 47

// MaxBound lets a range start just after the longest key, which is a hidden one.
const MaxBound = kvstore.MaxKeySize + hidden.SuffixSize + 1

// isLongHiddenKey reports whether a key may be longer than a user's, because it is a hidden key of one.
func isLongHiddenKey(key string) bool { return hidden.Is(key) && len(key) < MaxBound }

// metaFits reports whether a meta, as it is stored, is within the limit. A trailer does not count.
func metaFits(meta []byte) bool {
	return len(meta) <= kvstore.MaxMetaSize || hidden.HasTrailer(meta) && len(meta) <= kvstore.MaxMetaSize+hidden.TrailerSize
}

// CheckRead refuses a read whose key or options are past their limits.
func CheckRead(key string, o *ReadOptions) error {
	err := checkSize("a key", len(key), kvstore.MaxKeySize)
	if err == nil && (o.Hold < 0 || o.Hold > kvstore.MaxHold) {
		return fmt.Errorf("%w: a hold of %v is not between 0 and %v", kvstore.ErrOutOfRange, o.Hold, kvstore.MaxHold)
	}
	return err
}

var errReserved = fmt.Errorf("%w: the key or the meta ends in bytes that mark the parts of striped values and versions", kvstore.ErrDenied)

// CheckWrite refuses a user's write whose key or options are past their limits, or would pass for those of a compound value.
func CheckWrite(key string, o *WriteOptions) error {
	err := cmp.Or(checkSize("a key", len(key), kvstore.MaxKeySize), checkSize("meta", len(o.Meta), kvstore.MaxMetaSize))
	if err == nil && o.TTL < 0 {
		return fmt.Errorf("%w: a TTL must be above 0", kvstore.ErrOutOfRange)
	}
	if err == nil && (hidden.Is(key) || hidden.HasTrailer(o.Meta)) {
		return errReserved
	}
	return err
}

// Check refuses a listing with a part that is past its limit.
func (r *List) Check() error {
	return checkSize("a prefix, bound or delimiter", max(len(r.Prefix), len(r.Start), len(r.End), len(r.Delimiter)), MaxBound)
}

func checkSize(what string, size, limit int) error {
	if size <= limit {
		return nil
	}
	return fmt.Errorf("%w: %s of %d bytes; the limit is %d", kvstore.ErrTooLarge, what, size, limit)
}
