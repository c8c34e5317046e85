package parse

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"unicode/utf8"
)

// Quote returns text as it is if it prints as one plain line, and otherwise as a Go string.
func Quote(text string) string {
	if text == "" || text[0] == '"' || !utf8.ValidString(text) || strings.ContainsFunc(text, func(r rune) bool { return !strconv.IsPrint(r) }) {
		return strconv.Quote(text)
	}
	return text
}

// Switch reads true or false, as these or as 1, 0, yes, no, on or off.
func Switch(text string) (bool, error) {
	switch strings.ToLower(strings.TrimSpace(text)) {
	case "true", "1", "yes", "y", "on":
		return true, nil
	case "false", "0", "no", "n", "off":
		return false, nil
	default:
		return false, fmt.Errorf("%.100q is neither true nor false", text)
	}
}

// ErrInvalid marks a mistake in a call's arguments, which the C library reports as such.
var ErrInvalid = errors.New("invalid argument")
