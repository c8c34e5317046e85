package history

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
)

// NodeMemory is a size of memory at which the racers of [Race] make a node's pool compact.
const NodeMemory = 2 << 20

const (
	hotKeys = 3
	bulk    = 900 << 10
)

// sizes covers small records, which validate themselves, larger ones, whose reader checks the slot again, and values
// that need a reservation.
var sizes = []int{pattern.MinSize, 100, 3000, 20_000, 70_000, 70_000, 200_000}

// racer makes and records the operations of one goroutine.
type racer struct {
	ctx    context.Context
	client *client.Client
	id     uint64
	random *rand.Rand
	buffer []byte
	seen   map[string]version
	ops    []Op
	writes uint64
}

func newRacer(ctx context.Context, c *client.Client, seed, id uint64) *racer {
	return &racer{ctx: ctx, client: c, id: id, random: rand.New(rand.NewPCG(seed, id)), buffer: make([]byte, bulk), seen: map[string]version{}}
}

type version struct {
	value      uint64
	generation kvstore.Generation
}

// Race runs one racer for the given number of steps, and returns its operations. Each step works on one of a few keys
// that all racers share, and then on the racer's own keys, which make the index grow and leave holes in the pool.
// Racers need distinct ids above 0. With overflow, half as many steps again follow, in which each racer keeps five
// large values. Together those exceed [NodeMemory], so the node must spill.
func Race(ctx context.Context, c *client.Client, seed, id uint64, steps int, overflow bool) ([]Op, error) {
	r := newRacer(ctx, c, seed, id)
	total := steps
	if overflow {
		total += steps / 2
	}
	for step := range total {
		if err := errors.Join(r.contend(), r.crowd(step, step >= steps)); err != nil {
			return nil, err
		}
	}
	return r.ops, nil
}

func (r *racer) contend() error {
	key, size := fmt.Sprint("hot", r.random.IntN(hotKeys)), sizes[r.random.IntN(len(sizes))]
	switch n := r.random.IntN(20); {
	case n < 4:
		return r.write(Write, key, size)
	case n < 7:
		return r.write(WriteIf, key, size)
	case n < 8:
		return r.write([]Kind{Write, WriteIf}[r.random.IntN(2)], key, 0)
	default:
		return errors.Join(r.read(key), r.read(key), r.read(key))
	}
}

func (r *racer) crowd(step int, overflow bool) error {
	own := func(n int) string { return fmt.Sprint(r.id, "/", n) }
	if step%16 == 15 {
		size := bulk/2 + r.random.IntN(bulk/2)
		if overflow {
			kept := own(-1 - step/16%5)
			return errors.Join(r.read(kept), r.write(Write, kept, size))
		}
		return errors.Join(r.write(Write, own(-1), size), r.write(Write, own(-1), 0))
	}
	return errors.Join(r.write(Write, own(step), pattern.MinSize+r.random.IntN(100)), r.read(own(r.random.IntN(step+1))))
}

func (r *racer) read(key string) error {
	op := Op{Kind: Read, Key: key, Value: Absent, Call: Now()}
	n, info, err := r.client.GetInto(r.ctx, key, r.buffer)
	op.Return = Now()
	if err == nil {
		op.Value = pattern.Identify(r.buffer[:n])
	} else if !errors.Is(err, kvstore.ErrNotFound) {
		return err
	}
	r.seen[key] = version{op.Value, info.Generation}
	r.ops = append(r.ops, op)
	return nil
}

// errGaveUp matches none of the errors that a fault explains.
var errGaveUp = errors.New("a write's outcome was left unknown before its caller's deadline")

// expired asks the clock too, since a node may act on a deadline before the context's timer has fired.
func expired(ctx context.Context) bool {
	deadline, set := ctx.Deadline()
	return ctx.Err() != nil || set && !time.Now().Before(deadline)
}

// write deletes if size is 0. A conditional one expects what the racer last read.
func (r *racer) write(kind Kind, key string, size int) error {
	if size == 0 {
		return r.writeValue(kind, key, Absent, 0)
	}
	r.writes++
	return r.writeValue(kind, key, r.id<<32|r.writes, size)
}

func (r *racer) writeValue(kind Kind, key string, value uint64, size int) error {
	op := Op{Kind: kind, Key: key, Value: value}
	var condition kvstore.WriteOption
	if seen := r.seen[key]; kind == WriteIf && seen.value > Absent {
		op.If, condition = seen.value, kvstore.IfGeneration(seen.generation)
	} else if kind == WriteIf {
		op.If, condition = Absent, kvstore.IfAbsent()
	}
	var err error
	if value == Absent {
		op.Call = Now()
		err = r.client.Delete(r.ctx, key, condition)
	} else {
		pattern.Fill(r.buffer[:size], op.Value)
		op.Size, op.Call = size, Now()
		_, err = r.client.Put(r.ctx, key, r.buffer[:size], condition)
	}
	op.Return, op.Conflict, op.Unknown = Now(), errors.Is(err, kvstore.ErrConflict), errors.Is(err, kvstore.ErrOutcomeUnknown)
	switch {
	case op.Unknown && !expired(r.ctx):
		return fmt.Errorf("%w: %s", errGaveUp, err.Error())
	case errors.Is(err, kvstore.ErrFull):
	case err == nil || op.Conflict || op.Unknown:
		r.ops = append(r.ops, op)
	default:
		return err
	}
	return nil
}
