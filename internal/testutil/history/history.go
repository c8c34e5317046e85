// Package history records what racing clients saw, and checks that it is linearizable.
package history

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/anishathalye/porcupine"
	"golang.org/x/sys/unix"
)

// Kind is what an operation did.
type Kind string

// The kinds of operation. A delete is a write of [Absent].
const (
	Read    Kind = "read"
	Write   Kind = "write"
	WriteIf Kind = "write-if"
)

// Values are named by the ids of package pattern, and these.
const (
	// Garbage is bytes that no write made.
	Garbage uint64 = 0
	Absent  uint64 = 1
)

// Op is one call and its result.
type Op struct {
	Kind Kind
	Key  string
	// Value was read or written. If is what a conditional write expected.
	Value, If uint64
	Conflict  bool
	// Unknown is a write that may take effect at any later time, or never.
	Unknown      bool
	Call, Return int64
}

// Now reads a clock that all processes share.
func Now() int64 {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now)
	return now.Nano()
}

// state is a key's. An unknown write that has no effect may as well come last, and one whose value nobody read
// just before the conflict that it causes. Allowing no other place keeps the search from trying all their subsets.
type state struct {
	value              uint64
	mustConflict, over bool
}

// end follows every call that returned.
const end Kind = "end"

func register(ops []Op) porcupine.Model {
	read := map[uint64]bool{Absent: true}
	for _, op := range ops {
		read[op.If] = true
		read[op.Value] = read[op.Value] || op.Kind == Read
	}
	return porcupine.Model{
		Init: func() any { return state{value: Absent} },
		Step: func(before, input, _ any) (bool, any) {
			switch s, op := before.(state), input.(Op); {
			case s.over:
				return true, s
			case op.Conflict:
				return op.Kind == WriteIf && op.If != s.value, state{value: s.value}
			case s.mustConflict:
				return false, s
			case op.Kind == end:
				return true, state{over: true}
			case op.Kind == Read:
				return op.Value == s.value, s
			default:
				return op.Kind == Write || op.If == s.value, state{value: op.Value, mustConflict: op.Unknown && !read[op.Value]}
			}
		},
	}
}

// ErrNotLinearizable is the verdict on a wrong history.
var ErrNotLinearizable = errors.New("not linearizable")

// Check returns an error that names a key whose history is not linearizable. It
// panics if it cannot tell in time, which is neither a pass nor a fault found.
func Check(ops []Op, timeout time.Duration) error {
	byKey := map[string][]Op{}
	for _, op := range ops {
		byKey[op.Key] = append(byKey[op.Key], op)
	}
	for _, key := range slices.Sorted(maps.Keys(byKey)) {
		calls := []porcupine.Operation{{Input: Op{Kind: end}, Call: 1 << 61, Return: 1 << 61}}
		for _, op := range byKey[key] {
			if op.Unknown {
				op.Return = 1 << 62
			}
			calls = append(calls, porcupine.Operation{Input: op, Call: op.Call, Return: op.Return})
		}
		switch porcupine.CheckOperationsTimeout(register(byKey[key]), calls, timeout) {
		case porcupine.Illegal:
			garbage := slices.ContainsFunc(byKey[key], func(op Op) bool { return op.Value == Garbage })
			return fmt.Errorf("%w: %d operations on %q (a read of garbage: %v)%s", ErrNotLinearizable, len(byKey[key]), key, garbage, show(byKey[key]))
		case porcupine.Unknown:
			panic(fmt.Sprintf("no verdict on %q in %v", key, timeout))
		case porcupine.Ok:
		}
	}
	return nil
}

// show lists a history that is short enough to read.
func show(ops []Op) (text string) {
	if len(ops) <= 40 {
		for _, op := range ops {
			text += fmt.Sprintf("\n%+v", op)
		}
	}
	return text
}
