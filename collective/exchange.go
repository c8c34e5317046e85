package collective

import (
	"context"
	"errors"
	"fmt"
	"slices"
)

// All ranks take the same numbered steps. In each, a rank writes to a slot of its own and signals; later it waits
// for all others' signals of that step, and reads their slots. It signals at most maxAhead steps that it has not waited for.
// So when it writes step n, the others have signalled n-maxAhead, and are reading nothing before n-2*maxAhead: no slot
// needs an acknowledgement.
const (
	maxAhead = 2
	slots    = 2*maxAhead + 1
)

// A medium is where the slots and signals are.
type medium interface {
	// outbox returns the memory that the signal of a step makes readable.
	outbox(step uint64) []byte
	signal(ctx context.Context, step uint64, s shape, length int) error
	// wait sets each other rank's shape. If ctx ends first, or ended does, it looks once more, and returns the ranks that have not signalled.
	wait(ctx, ended context.Context, step uint64, shapes []shape) (missing []int, err error)
	// read fills the parts. If it may lend, it may instead point them at memory that is valid during the step.
	read(ctx context.Context, step uint64, parts []part, mayLend bool) error
	close()
}

// part is bytes at an offset of a rank's slot.
type part struct {
	rank, offset int
	bytes        []byte
}

// exchange gives an algorithm its call, its plan and the primitives. A group reuses one.
type exchange struct {
	*call
	plan
	layout
	rank int

	ctx, ended         context.Context
	medium             medium
	signalled, awaited uint64
	written            int

	shapes []shape
	parts  []part
	// spare has room for a partial result, and for the parts that a medium does not lend.
	spare []byte
}

// write puts data into this rank's slot of the next step.
func (x *exchange) write(offset int, data []byte) {
	if len(data) > 0 {
		copy(x.medium.outbox(x.signalled + 1)[offset:][:len(data)], data)
		x.written = max(x.written, offset+len(data))
	}
}

// signal ends the writing of a step.
func (x *exchange) signal() error {
	length := x.written
	x.signalled, x.written = x.signalled+1, 0
	return x.medium.signal(x.ctx, x.signalled, x.shape, length)
}

// wait makes the next step the one to read, once every rank has signalled it for the same call.
func (x *exchange) wait() error {
	x.awaited++
	clear(x.shapes)
	missing, err := x.medium.wait(x.ctx, x.ended, x.awaited, x.shapes)
	for rank, theirs := range x.shapes {
		if theirs != x.shape && rank != x.rank && err == nil && !slices.Contains(missing, rank) {
			return fmt.Errorf("%w: rank %d is in %v, and rank %d in %v", ErrMismatch, x.rank, x.shape, rank, theirs)
		}
	}
	if len(missing) > 0 && x.ended.Err() != nil {
		return context.Cause(x.ended)
	} else if len(missing) > 0 {
		return lateError(x.ctx, missing, "did not take part in "+x.String())
	}
	return err
}

// lateError blames ranks for a deadline, but not for the caller's own change of mind.
func lateError(ctx context.Context, missing []int, what string) error {
	if errors.Is(ctx.Err(), context.Canceled) {
		return ctx.Err()
	}
	return &RankError{Ranks: missing, what: what + " in time", cause: context.DeadlineExceeded}
}

// read fills parts from the step that was last waited for.
func (x *exchange) read(parts ...part) error {
	parts = slices.DeleteFunc(parts, func(p part) bool { return len(p.bytes) == 0 })
	return x.medium.read(x.ctx, x.awaited, parts, false)
}

// readOthers is read, of a part from each other rank.
func (x *exchange) readOthers(of func(rank int) (offset int, dst []byte)) error {
	x.parts = x.parts[:0]
	for rank := range x.ranks {
		if rank != x.rank {
			offset, dst := of(rank)
			x.parts = append(x.parts, part{rank, offset, dst})
		}
	}
	return x.read(x.parts...)
}

// readAndReduce combines, in the order of ranks, own and as many bytes at an offset of each other rank's slot. dst may be own.
func (x *exchange) readAndReduce(dst, own []byte, offset int) error {
	n, k := len(dst), &kinds[x.kind]
	if n == 0 || x.ranks == 1 {
		copy(dst, own)
		return nil
	}
	x.spare, x.parts = slices.Grow(x.spare[:0], x.ranks*n)[:x.ranks*n], x.parts[:0]
	for rank := range x.ranks {
		if rank != x.rank {
			x.parts = append(x.parts, part{rank, offset, x.spare[rank*n:][:n]})
		}
	}
	if err := x.medium.read(x.ctx, x.awaited, x.parts, true); err != nil {
		return err
	}
	x.parts = slices.Insert(x.parts, x.rank, part{bytes: own})
	sofar, partial := x.parts[0].bytes, x.spare[x.rank*n:][:n]
	for _, p := range x.parts[1 : x.ranks-1] {
		k.combine(x.reduction, partial, sofar, p.bytes)
		sofar = partial
	}
	k.combine(x.reduction, dst, sofar, x.parts[x.ranks-1].bytes)
	return nil
}

// pipeline takes so many steps, of which it writes up to ahead before it reads the first.
func (x *exchange) pipeline(steps, ahead int, write func(step int), read func(step int) error) error {
	for next, step := 0, 0; step < steps; step++ {
		for ; next < min(step+min(ahead, maxAhead), steps); next++ {
			write(next)
			if err := x.signal(); err != nil {
				return err
			}
		}
		if err := x.wait(); err != nil {
			return err
		} else if err := read(step); err != nil {
			return err
		} else if err := x.ctx.Err(); err != nil && step+1 < steps {
			return err
		}
	}
	return nil
}

// piece returns a round's cell of b, which past its end is short or empty.
func (x *exchange) piece(b []byte, round int) []byte {
	return b[min(round*x.cell, len(b)):min((round+1)*x.cell, len(b))]
}

// bounds returns those of a rank's share of the input, in bytes.
func (x *exchange) bounds(rank int) (start, end int) {
	start, end = share(int(x.count), rank, x.ranks)
	return start * x.kind.size(), end * x.kind.size()
}

func (x *exchange) shareOf(b []byte, rank int) []byte {
	start, end := x.bounds(rank)
	return b[start:end]
}
