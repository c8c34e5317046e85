// Package history records what racing clients saw, and checks that it is linearizable.
//
// [Race] and [Endure] are the workloads. Each call becomes an [Op] with the times of its call and return, on a clock
// that all processes share. A test gathers the operations of all clients and passes them to [Check], which treats each
// key as one register. [Ledger] is a workload for runs too long to keep a history. The package has no locks: each
// goroutine records its own operations.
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

// An operation names a value by its id from package pattern, or by one of these.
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
	// Size is the length that was to be written. The model ignores it.
	Size     int
	Conflict bool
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

// state is the model of one key.
//
// A write with an unknown outcome could take effect at any later time, and a search that tried every subset of such
// writes would never end. So the model allows an unknown write whose value nobody read in only two places: after the
// end marker, where it has no effect (over is set), or directly before a conditional write that it makes fail
// (mustConflict is set). Any other place would explain nothing more.
type state struct {
	value              uint64
	mustConflict, over bool
}

// end is the kind of a marker operation that follows every call that returned.
const end Kind = "end"

// register returns the model of a key that has these operations.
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
// panics if it cannot decide within the timeout, since that is neither a pass nor a fault found.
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
