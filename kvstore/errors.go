package kvstore

import "errors"

// Errors may be wrapped with detail. Match them with [errors.Is].
var (
	// ErrNotFound means that the key has no value.
	ErrNotFound = errors.New("key not found")
	// ErrConflict means that a condition did not hold. Nothing was changed.
	ErrConflict = errors.New("condition failed")
	// ErrOutOfRange means that a byte range does not fit the value, or that a duration is not allowed.
	ErrOutOfRange = errors.New("byte range out of bounds")
	// ErrTooLarge means that a key, meta or value is past a fixed limit.
	ErrTooLarge = errors.New("too large")
	// ErrFull means that the node, or a quota, has no room now. Nothing was changed.
	ErrFull = errors.New("node is full")
	// ErrDenied means that the caller may not do this.
	ErrDenied = errors.New("access denied")
	// ErrClosed means that the client, stream or reservation was closed.
	ErrClosed = errors.New("closed")
	// ErrDataLost means that the key may have had a value that is now lost.
	ErrDataLost = errors.New("data lost")
	// ErrUnavailable means that no node could be reached. The operation was
	// not applied, so it is safe to repeat.
	ErrUnavailable = errors.New("unavailable")
	// ErrOutcomeUnknown means that a write was sent, but its deadline passed or the
	// cluster went away before the answer came. It may have been applied, or may yet be.
	ErrOutcomeUnknown = errors.New("outcome unknown")
)
