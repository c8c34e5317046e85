package collective

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"unicode"
)

// ErrMismatch means that ranks disagree on the group's size, or on a call's operation, length, type or root.
var ErrMismatch = errors.New("the ranks disagree")

// RankError reports ranks that are missing or dead, or that have left or given up. If it was returned because the
// caller's deadline passed, it also matches [context.DeadlineExceeded].
type RankError struct {
	// Ranks is sorted, and never empty.
	Ranks []int

	// what completes a sentence that starts with the ranks, such as "left the group".
	what  string
	cause error
}

func (e *RankError) Error() string {
	const shown = 16
	names := strings.ReplaceAll(strings.Trim(fmt.Sprint(e.Ranks[:min(len(e.Ranks), shown)]), "[]"), " ", ", ")
	if len(e.Ranks) > shown {
		names += fmt.Sprintf(" and %d more", len(e.Ranks)-shown)
	}
	text := fmt.Sprintf("rank %s %s", names, e.what)
	if len(e.Ranks) > 1 {
		text = fmt.Sprintf("ranks %s %s", names, e.what)
	}
	if e.cause != nil {
		text += ": " + e.cause.Error()
	}
	return text
}

func (e *RankError) Unwrap() error { return e.cause }

// failureNotice is an error in the form in which it is stored for the other ranks. A notice with ranks stands for a
// [RankError], and a notice without for [ErrMismatch].
type failureNotice struct {
	Ranks []int
	Text  string
}

// newFailureNotice describes err, which occurred at rank. An error that names no other rank is attributed to rank itself.
func newFailureNotice(rank int, err error) failureNotice {
	switch rankErr, ok := errors.AsType[*RankError](err); {
	case ok && rankErr.Ranks[0] == rank:
		return failureNotice{rankErr.Ranks, rankErr.what}
	case ok:
		return failureNotice{rankErr.Ranks, fmt.Sprintf("%s, as rank %d found", rankErr.what, rank)}
	case errors.Is(err, ErrMismatch):
		return failureNotice{Text: strings.TrimPrefix(err.Error(), ErrMismatch.Error()+": ")}
	}
	return failureNotice{[]int{rank}, "gave up: " + err.Error()}
}

// err turns a notice back into an error. The text comes from another process, so it is shortened and made printable.
func (n failureNotice) err() error {
	text := strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return '?'
	}, fmt.Sprintf("%.400s", n.Text))
	if len(n.Ranks) == 0 {
		return fmt.Errorf("%w: %s", ErrMismatch, text)
	}
	return &RankError{Ranks: n.Ranks, what: text}
}

// encodeJSON marshals one of this package's plain structs, which cannot fail.
func encodeJSON(v any) []byte {
	text, _ := json.Marshal(v)
	return text
}
