package main

// #include "rdram.h"
import "C"

import (
	"context"
	"errors"
	"io"
	"strings"
	"unsafe"

	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/internal/transport/device"
	"github.com/remotedram/remotedram/kvstore"
)

// statuses maps errors to statuses. An error may match several entries, and the first one wins. So the errors that tell
// whether a write was applied come before the errors that only tell why the call ended.
var statuses = []struct {
	kind   error
	status C.rdram_status
}{
	{kvstore.ErrOutcomeUnknown, C.RDRAM_OUTCOME_UNKNOWN},
	{kvstore.ErrNotFound, C.RDRAM_NOT_FOUND},
	{kvstore.ErrConflict, C.RDRAM_CONFLICT},
	{kvstore.ErrOutOfRange, C.RDRAM_OUT_OF_RANGE},
	{io.ErrShortBuffer, C.RDRAM_SHORT_BUFFER},
	{kvstore.ErrTooLarge, C.RDRAM_TOO_LARGE},
	{kvstore.ErrFull, C.RDRAM_FULL},
	{kvstore.ErrDenied, C.RDRAM_DENIED},
	{kvstore.ErrClosed, C.RDRAM_CLOSED},
	{kvstore.ErrDataLost, C.RDRAM_DATA_LOST},
	{context.Canceled, C.RDRAM_CANCELLED},
	{kvstore.ErrUnavailable, C.RDRAM_UNAVAILABLE},
	{context.DeadlineExceeded, C.RDRAM_TIMED_OUT},
	{parse.ErrInvalid, C.RDRAM_INVALID},
	// A cluster of another release is not the caller's mistake, so a KV cache must take it for a miss.
	{compat.ErrMismatch, C.RDRAM_FAILED},
	{errors.ErrUnsupported, C.RDRAM_INVALID},
	{device.ErrUnusable, C.RDRAM_INVALID},
	{errQueueFull, C.RDRAM_BUSY},
}

// statusOf returns the status of err. An error that [statuses] does not list is RDRAM_FAILED.
func statusOf(err error) C.rdram_status {
	if err == nil {
		return C.RDRAM_OK
	}
	for _, s := range statuses {
		if errors.Is(err, s.kind) {
			return s.status
		}
	}
	return C.RDRAM_FAILED
}

// reportError writes the text of err to message, which has RDRAM_MESSAGE_SIZE bytes, and returns the status of err.
func reportError(err error, message *C.char) C.rdram_status {
	if err == nil {
		*message = 0
		return C.RDRAM_OK
	}
	setText(unsafe.Slice((*byte)(unsafe.Pointer(message)), C.RDRAM_MESSAGE_SIZE), err.Error())
	return statusOf(err)
}

// setText writes text to dst as a C string. If the text is too long, it is cut between two characters.
func setText(dst []byte, text string) {
	if len(dst) > 0 {
		n := copy(dst, strings.ToValidUTF8(text[:min(len(text), len(dst)-1)], ""))
		dst[n] = 0
	}
}
