package main

// #include "rdram.h"
import "C"

import (
	"context"
	"errors"
	"io"
	"strings"
	"unsafe"

	"github.com/remotedram/remotedram/internal/transport/device"
	"github.com/remotedram/remotedram/kvstore"
)

// An error may match several. Those that say whether a write was applied come first.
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
	{errInvalid, C.RDRAM_INVALID},
	{device.ErrUnusable, C.RDRAM_INVALID},
	{errBusy, C.RDRAM_BUSY},
}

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

// report writes err to a message of RDRAM_MESSAGE_SIZE bytes, and returns its status.
func report(err error, message *C.char) C.rdram_status {
	if err == nil {
		*message = 0
		return C.RDRAM_OK
	}
	setText(unsafe.Slice((*byte)(unsafe.Pointer(message)), C.RDRAM_MESSAGE_SIZE), err.Error())
	return statusOf(err)
}

// setText writes a C string, cut between characters to fit.
func setText(room []byte, text string) {
	if len(room) > 0 {
		room[copy(room, strings.ToValidUTF8(text[:min(len(text), len(room)-1)], ""))] = 0
	}
}
