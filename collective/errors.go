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

// RankError says that ranks are missing or dead, or have left or given up. If it came at the caller's deadline, it also matches that context's error.
type RankError struct {
	// Ranks is in order, and not empty.
	Ranks []int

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

// notice is an error on its way to the other ranks. With no ranks it is a mismatch.
type notice struct {
	Ranks []int
	Text  string
}

func noticeOf(rank int, err error) notice {
	if culprits, ok := errors.AsType[*RankError](err); ok && culprits.Ranks[0] == rank {
		return notice{culprits.Ranks, culprits.what}
	} else if ok {
		return notice{culprits.Ranks, fmt.Sprintf("%s, as rank %d found", culprits.what, rank)}
	} else if errors.Is(err, ErrMismatch) {
		return notice{Text: strings.TrimPrefix(err.Error(), ErrMismatch.Error()+": ")}
	}
	return notice{[]int{rank}, "gave up: " + err.Error()}
}

func (n notice) err() error {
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

// encode is for plain structs, which cannot fail.
func encode(v any) []byte {
	text, _ := json.Marshal(v)
	return text
}
