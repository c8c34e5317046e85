package kvstore

import (
	"time"

	"github.com/remotedram/remotedram/internal/base/option"
)

// WriteOption changes a write or a delete. Of several conditions, the last
// counts. The zero WriteOption does nothing.
type WriteOption option.Opaque[option.WriteFields]

func writeOption(fields option.WriteFields) WriteOption { return WriteOption(option.Hide(fields)) }

// IfGeneration applies a write or delete only if the key has a value of
// generation g. Otherwise the result is [ErrConflict].
func IfGeneration(g Generation) WriteOption {
	return writeOption(option.WriteFields{Kind: option.IfGeneration, Generation: g})
}

// IfAbsent applies a write or delete only if the key has no value. Otherwise
// the result is [ErrConflict].
func IfAbsent() WriteOption { return writeOption(option.WriteFields{Kind: option.IfAbsent}) }

// Meta stores up to [MaxMetaSize] bytes beside the value. Reads and listings
// return them. The slice is not kept after the call, and deletes ignore it.
func Meta(meta []byte) WriteOption {
	return writeOption(option.WriteFields{Kind: option.Meta, Meta: meta})
}

// TTL makes the value expire d after it is stored, in place of the default of its prefix's
// policy. d must be above 0, or the write fails with [ErrOutOfRange]. Deletes ignore it.
func TTL(d time.Duration) WriteOption {
	return writeOption(option.WriteFields{Kind: option.TTL, TTL: d})
}

// Pinned keeps the value from being evicted. It may still expire, or move to its node's disk.
// Deletes ignore it.
func Pinned() WriteOption { return writeOption(option.WriteFields{Kind: option.Pinned}) }

// Whole stores the value on one node and its backups, however long it is. By default a long value is striped across the
// nodes, and cannot be viewed. Deletes ignore it.
func Whole() WriteOption { return writeOption(option.WriteFields{Kind: option.Whole}) }
