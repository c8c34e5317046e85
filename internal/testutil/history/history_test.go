package history

import (
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
	"pgregory.net/rapid"
)

// plain lets an unknown write come anywhere.
var plain = porcupine.Model{
	Init: func() any { return Absent },
	Step: func(value, input, _ any) (bool, any) {
		switch op := input.(Op); {
		case op.Kind == Read:
			return op.Value == value, value
		case op.Kind == WriteIf && op.If != value:
			return op.Conflict || op.Unknown, value
		default:
			return !op.Conflict, op.Value
		}
	},
}

func TestVerdictsAreThoseOfAPlainRegister(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		for range 50 {
			var ops []Op
			var calls []porcupine.Operation
			value := rapid.Uint64Range(Absent, 4)
			for range rapid.IntRange(1, 6).Draw(t, "count") {
				op := Op{Kind: rapid.SampledFrom([]Kind{Read, Write, WriteIf}).Draw(t, "kind"), Value: value.Draw(t, "value"), Call: rapid.Int64Range(0, 9).Draw(t, "call")}
				op.Return = op.Call + rapid.Int64Range(0, 3).Draw(t, "time")
				op.Unknown = op.Kind != Read && rapid.Bool().Draw(t, "unknown")
				if op.Unknown {
					op.Return = 100
				}
				if op.Kind == WriteIf {
					op.If, op.Conflict = value.Draw(t, "if"), !op.Unknown && rapid.Bool().Draw(t, "conflict")
				}
				ops, calls = append(ops, op), append(calls, porcupine.Operation{Input: op, Call: op.Call, Return: op.Return})
			}
			if err := Check(ops, time.Minute); (err == nil) != porcupine.CheckOperations(plain, calls) {
				t.Fatalf("%+v: %v", ops, err)
			}
		}
	})
}

func TestManyUnknownWritesGetAVerdict(t *testing.T) {
	ops := []Op{{Kind: Write, Value: 2, Call: 0, Return: 1}}
	for i := range uint64(200) {
		ops = append(ops, Op{Kind: []Kind{Write, WriteIf}[i%2], If: Absent, Value: 10 + i, Unknown: true, Call: 2})
	}
	if err := Check(append(ops, Op{Kind: Read, Value: 10, Call: 3, Return: 4}, Op{Kind: Read, Value: 2, Call: 5, Return: 6}), time.Minute); err == nil {
		t.Fatal("a value came back after another had been read")
	}
}

func TestACounterMustEndAtItsAcknowledgedRaises(t *testing.T) {
	const key = Prefix + counterName
	raised := []Op{
		{Kind: Read, Key: key, Value: Absent, Call: 1},
		{Kind: WriteIf, Key: key, Value: Absent + 1, Call: 2},
		{Kind: WriteIf, Key: key, Value: Absent + 1, Call: 3, Conflict: true},
	}
	for end := range uint64(3) {
		err := CheckCounters(append(raised, Op{Kind: Read, Key: key, Value: Absent + end, Call: 4}))
		if (err == nil) != (end == 1) {
			t.Errorf("one raise and an end at %d gave %v", end, err)
		}
	}
}
