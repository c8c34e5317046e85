package kvstore

import (
	"time"

	"github.com/remotedram/remotedram/internal/base/option"
)

// ReadOption changes what a read returns. Of several that choose a byte range,
// the last counts. The zero ReadOption does nothing.
type ReadOption option.Opaque[option.ReadFields]

func readOption(fields option.ReadFields) ReadOption { return ReadOption(option.Hide(fields)) }

// Range reads length bytes at offset. A range that does not fit the value is
// [ErrOutOfRange], unless [Clamp] is given.
func Range(offset, length int64) ReadOption {
	return readOption(option.ReadFields{Kind: option.Range, Offset: offset, Length: length})
}

// From reads from offset to the end of the value.
func From(offset int64) ReadOption {
	return readOption(option.ReadFields{Kind: option.From, Offset: offset})
}

// Suffix reads the last length bytes of the value.
func Suffix(length int64) ReadOption {
	return readOption(option.ReadFields{Kind: option.Suffix, Length: length})
}

// Clamp cuts a byte range down to the part that exists, which may be empty.
// A negative offset or length is still [ErrOutOfRange].
func Clamp() ReadOption { return readOption(option.ReadFields{Kind: option.Clamp}) }

// IfMatch reads only a value of generation g. Any other generation gives [ErrConflict]
// and the value's [Info].
func IfMatch(g Generation) ReadOption {
	return readOption(option.ReadFields{Kind: option.IfMatch, Generation: g})
}

// IfNoneMatch reads only a value whose generation is not g, so that a cached
// copy is not sent again. A match gives [ErrConflict] and the value's [Info].
func IfNoneMatch(g Generation) ReadOption {
	return readOption(option.ReadFields{Kind: option.IfNoneMatch, Generation: g})
}

// Hold keeps a key that the read finds from being evicted, and from expiring, for d. So a get that
// follows a stat finds the same value. A hold does not stop writes or deletes, and ends early if the
// key's partition fails over or moves. d is between 0 and [MaxHold].
func Hold(d time.Duration) ReadOption {
	return readOption(option.ReadFields{Kind: option.Hold, Length: int64(d)})
}
