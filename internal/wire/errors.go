package wire

import (
	"errors"
	"slices"
	"strings"
	"unicode"

	"github.com/remotedram/remotedram/kvstore"
)

// kinds are the errors that a reply can hold. An index is a code on the wire.
var kinds = []error{
	nil, kvstore.ErrUnavailable, kvstore.ErrNotFound, kvstore.ErrConflict, kvstore.ErrOutOfRange,
	kvstore.ErrTooLarge, kvstore.ErrFull, kvstore.ErrDenied, kvstore.ErrClosed, kvstore.ErrDataLost,
}

const maxMessage = 512

// remoteError is an error of a known kind in the node's words.
type remoteError struct {
	kind    error
	message string
}

func (e *remoteError) Error() string { return e.message }
func (e *remoteError) Unwrap() error { return e.kind }

func codeError(c *coder, err *error) {
	var code uint8
	var message string
	if *err != nil {
		code = uint8(max(1, slices.IndexFunc(kinds, func(kind error) bool { return errors.Is(*err, kind) })))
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
