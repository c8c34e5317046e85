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

var register = porcupine.Model{
	Init: func() any { return Absent },
	Step: func(state, input, _ any) (bool, any) {
		switch op := input.(Op); {
		case op.Kind == Read:
			return op.Value == state, state
		case op.Kind == WriteIf && op.If != state:
			return op.Conflict || op.Unknown, state
		default:
			return !op.Conflict, op.Value
		}
	},
}

// ErrNotLinearizable is the verdict on a wrong history.
var ErrNotLinearizable = errors.New("not linearizable")

// Check returns an error that names a key whose history is not linearizable. It
// panics if it cannot tell in time, which is neither a pass nor a fault found.
func Check(ops []Op, timeout time.Duration) error {
	byKey := map[string][]porcupine.Operation{}
	for _, op := range ops {
		if op.Unknown {
			op.Return = 1 << 62
		}
		byKey[op.Key] = append(byKey[op.Key], porcupine.Operation{Input: op, Call: op.Call, Return: op.Return})
	}
	for _, key := range slices.Sorted(maps.Keys(byKey)) {
		switch porcupine.CheckOperationsTimeout(register, byKey[key], timeout) {
		case porcupine.Illegal:
			garbage := slices.ContainsFunc(ops, func(op Op) bool { return op.Key == key && op.Value == Garbage })
			return fmt.Errorf("%w: %d operations on %q (a read of garbage: %v)", ErrNotLinearizable, len(byKey[key]), key, garbage)
		case porcupine.Unknown:
			panic(fmt.Sprintf("no verdict on %q in %v", key, timeout))
		case porcupine.Ok:
		}
	}
	return nil
}
