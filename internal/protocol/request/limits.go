package request

import (
	"cmp"
	"fmt"

	"github.com/remotedram/remotedram/kvstore"
)

// A client applies these checks before it sends a request, so that its user gets a clear error. A node applies them
// again as it decodes, and takes a request that fails one for malformed.

// MaxWritesPerCall bounds the index of a [WriteID], and so the results that a node keeps for one lane.
const MaxWritesPerCall = 1024

// maxExpiry is thousands of years away, in milliseconds since 1970.
const maxExpiry = 1 << 47

// maxBound lets a range start just after the longest key.
const maxBound = kvstore.MaxKeySize + 1

// CheckRead refuses a read whose key or options are past their limits.
func CheckRead(key string, o *ReadOptions) error {
	err := checkSize("a key", len(key), kvstore.MaxKeySize)
	if err == nil && (o.Hold < 0 || o.Hold > kvstore.MaxHold) {
		return fmt.Errorf("%w: a hold of %v is not between 0 and %v", kvstore.ErrOutOfRange, o.Hold, kvstore.MaxHold)
	}
	return err
}

// CheckWrite refuses a write whose key or options are past their limits.
func CheckWrite(key string, o *WriteOptions) error {
	err := cmp.Or(checkSize("a key", len(key), kvstore.MaxKeySize), checkSize("meta", len(o.Meta), kvstore.MaxMetaSize))
	if err == nil && o.TTL < 0 {
		return fmt.Errorf("%w: a TTL must be above 0", kvstore.ErrOutOfRange)
	}
	return err
}

// Check refuses a listing with a part that is past its limit.
func (r *List) Check() error {
	return checkSize("a prefix, bound or delimiter", max(len(r.Prefix), len(r.Start), len(r.End), len(r.Delimiter)), maxBound)
}

func checkSize(what string, size, limit int) error {
	if size <= limit {
		return nil
	}
	return fmt.Errorf("%w: %s of %d bytes; the limit is %d", kvstore.ErrTooLarge, what, size, limit)
}
