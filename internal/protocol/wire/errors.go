package wire

import (
	"errors"
	"fmt"
	"strings"
	"unicode"

	"github.com/remotedram/remotedram/kvstore"
)

// ErrMoved refuses a request, which has had no effect, for a key that the node does not serve now.
var ErrMoved = fmt.Errorf("%w: the key's node is not serving it; it may be moving, or the cluster may have no quorum", kvstore.ErrUnavailable)

// RetryError is [ErrMoved] in other words: the request has had no effect, and may well succeed if it is repeated.
type RetryError string

func (a RetryError) Error() string { return fmt.Sprintf("%v: %s", kvstore.ErrUnavailable, string(a)) }
func (a RetryError) Unwrap() error { return ErrMoved }

// ErrDiskBehind refuses a request, which has had no effect, because the node's disk has too much to catch up on.
var ErrDiskBehind = fmt.Errorf("%w: its disk is not keeping up, or has no room; see `rdram status`", kvstore.ErrFull)

// ErrBusy refuses a write, which has had no effect, because the memory that it needs is taken
// for a while. The client repeats it.
var ErrBusy = fmt.Errorf("%w for now: other transfers hold the memory that this write needs; write fewer large values at once", kvstore.ErrFull)

// ErrSpilling is both [ErrDiskBehind] and [ErrBusy]: the disk has much to save, but is working.
var ErrSpilling error = spillingError{}

type spillingError struct{}

func (spillingError) Error() string {
	return fmt.Sprintf("%v for now: its memory is taken by values that its disk has yet to save", kvstore.ErrFull)
}
func (spillingError) Unwrap() []error { return []error{ErrDiskBehind, ErrBusy} }

// ErrNotInMemory refuses a read that was to be quick.
var ErrNotInMemory = fmt.Errorf("%w: the value is not in memory", kvstore.ErrUnavailable)

// kinds are the errors that a reply can hold. An index is a code on the wire.
var kinds = []error{
	nil, kvstore.ErrUnavailable, kvstore.ErrNotFound, kvstore.ErrConflict, kvstore.ErrOutOfRange,
	kvstore.ErrTooLarge, kvstore.ErrFull, kvstore.ErrDenied, kvstore.ErrClosed, kvstore.ErrDataLost,
	kvstore.ErrOutcomeUnknown, ErrMoved, ErrDiskBehind, ErrNotInMemory, ErrBusy, ErrSpilling,
}

const maxMessage = 512

// remoteError is an error of a known kind in the node's words.
type remoteError struct {
	kind    error
	message string
}

func (e *remoteError) Error() string { return e.message }
func (e *remoteError) Unwrap() error { return e.kind }

// codeOf returns the last kind that matches, since later ones say more.
func codeOf(err error) uint8 {
	code := uint8(len(kinds) - 1)
	for code > 1 && !errors.Is(err, kinds[code]) {
		code--
	}
	return code
}

// KindOf returns an error's kind, which takes a byte or two in a reply.
func KindOf(err error) error {
	if err == nil {
		return nil
	}
	return kinds[codeOf(err)]
}

func codeError(c *coder, err *error) {
	var code uint8
	var message string
	if *err != nil {
		code = codeOf(*err)
		if message = (*err).Error(); message == kinds[code].Error() {
			message = ""
		}
		message = message[:min(len(message), maxMessage)]
	}
	if codeEnum(c, &code, uint8(len(kinds)-1)); code == 0 || c.failed {
		return
	}
	if c.string(&message); !c.decoding {
		return
	}
	if *err = kinds[code]; message != "" {
		*err = &remoteError{kinds[code], strings.Map(printable, message)}
	}
}

func printable(r rune) rune {
	if unicode.IsPrint(r) {
		return r
	}
	return '?'
}
