package collective

import (
	"context"
	"errors"
	"fmt"
	"slices"
)

// The step protocol
//
// All ranks take the same sequence of numbered steps, starting at 1. A step has two halves. In the first, a rank writes
// to its own slot for that step and signals. In the second, it waits for every other rank's signal of that step, and
// reads their slots. To overlap the two, a rank may have signalled up to maxAhead steps that it has not yet waited for.
//
// Slots are reused in rotation, and need no acknowledgement. A rank that writes step n has waited for step n-maxAhead,
// so every other rank has signalled that step. By the same rule, each of them has waited for step n-2*maxAhead, and
// will read no earlier step. So at most 2*maxAhead+1 steps are in use at once.
const (
	maxAhead = 2
	slots    = 2*maxAhead + 1
)

// A medium stores the slots and signals of a group. It is used by one goroutine at a time.
type medium interface {
	// outbox returns the memory that this rank writes a step's data to, before it signals the step.
	outbox(step uint64) []byte
	// signal publishes the first length bytes of the outbox, and the shape of the call, to the other ranks.
	signal(ctx context.Context, step uint64, s shape, length int) error
	// wait waits for every other rank's signal of a step, and stores each rank's shape in shapes. If ctx's deadline
	// passes or ended is cancelled first, it checks once more, and returns the ranks that have not signalled.
	wait(ctx, ended context.Context, step uint64, shapes []shape) (missing []int, err error)
	// read fills the parts from the slots of a step that has been waited for. With mayAlias it may avoid the copy, and
	// point a part's bytes at the slot itself, which stays valid while the caller reads that step.
	read(ctx context.Context, step uint64, parts []part, mayAlias bool) error
	close()
}

// part is one read: len(bytes) bytes at an offset of a rank's slot.
type part struct {
	rank, offset int
	bytes        []byte
}

// exchange gives an algorithm its call, its plan and the primitives of the step protocol. A group has one exchange,
// which it reuses for every call, and which Group.callMu guards.
type exchange struct {
	*call
	plan
	layout
	rank int

	// ctx is the current call's context, and ended is the group's.
	ctx, ended context.Context
	medium     medium
	// signalled and awaited are the last steps that this rank has signalled and waited for.
	signalled, awaited uint64
	// written is how many bytes of the outbox the next signal publishes.
	written int

	// These buffers are reused from step to step. spare has one piece per rank: this rank's piece takes the partial
	// result of a reduction, and the others take the operands that the medium must copy.
	shapes []shape
	parts  []part
	spare  []byte
}

// run runs a call by its plan. It keeps no reference to the caller's buffers afterwards.
func (x *exchange) run(ctx context.Context, c *call, p plan) error {
	x.ctx, x.call, x.plan = ctx, c, p
	err := x.runs[c.op](x)
	x.ctx, x.call = nil, nil
	clear(x.parts[:cap(x.parts)])
	return err
}

// write copies data to an offset of this rank's slot, for the next step that it will signal.
func (x *exchange) write(offset int, data []byte) {
	if len(data) > 0 {
		copy(x.medium.outbox(x.signalled + 1)[offset:][:len(data)], data)
		x.written = max(x.written, offset+len(data))
	}
}

// signal ends the writing of a step, and publishes what was written.
func (x *exchange) signal() error {
	length := x.written
	x.written = 0
	x.signalled++
	return x.medium.signal(x.ctx, x.signalled, x.shape, length)
}

// wait waits until every rank has signalled the next step, and makes that the step to read. It returns [ErrMismatch] if
// a rank has signalled it for a different call.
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
	}
	if len(missing) > 0 {
		return missingRanksError(x.ctx, missing, "did not take part in "+x.String())
	}
	return err
}

// missingRanksError returns the error of a wait that ctx ended. It names the missing ranks if the deadline passed, but
// not if the caller cancelled, which is no fault of theirs.
func missingRanksError(ctx context.Context, missing []int, what string) error {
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

// readOthers reads one part from each other rank. partOf gives the offset in that rank's slot, and the destination.
func (x *exchange) readOthers(partOf func(rank int) (offset int, dst []byte)) error {
	return x.read(x.otherParts(partOf)...)
}

// otherParts returns a part for each other rank, in order. The next call overwrites the result.
func (x *exchange) otherParts(partOf func(rank int) (offset int, dst []byte)) []part {
	x.parts = x.parts[:0]
	for rank := range x.ranks {
		if rank != x.rank {
			offset, dst := partOf(rank)
			x.parts = append(x.parts, part{rank, offset, dst})
		}
	}
	return x.parts
}

// readAndReduce sets dst to the reduction of own with len(dst) bytes at offset in each other rank's slot. It combines
// the operands in rank order, so that every algorithm gives the same bits. dst may be own.
func (x *exchange) readAndReduce(dst, own []byte, offset int) error {
	n, k := len(dst), &kinds[x.kind]
	if n == 0 || x.ranks == 1 {
		copy(dst, own)
		return nil
	}
	x.spare = slices.Grow(x.spare[:0], x.ranks*n)[:x.ranks*n]
	others := x.otherParts(func(rank int) (int, []byte) { return offset, x.spare[rank*n:][:n] })
	if err := x.medium.read(x.ctx, x.awaited, others, true); err != nil {
		return err
	}
	x.parts = slices.Insert(others, x.rank, part{bytes: own})
	// Only the last combination writes to dst, which may be own and so still be needed as an operand until then.
	acc, partial := x.parts[0].bytes, x.spare[x.rank*n:][:n]
	for _, p := range x.parts[1 : x.ranks-1] {
		k.combine(x.reduction, partial, acc, p.bytes)
		acc = partial
	}
	k.combine(x.reduction, dst, acc, x.parts[x.ranks-1].bytes)
	return nil
}

// pipeline takes a number of steps. For each step it calls write and signals, and later waits and calls read. The
// writes run up to ahead steps in front of the reads; with ahead set to 1, the two alternate. The callbacks get step
// numbers that count from 0 in each pipeline.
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
		}
		if err := read(step); err != nil {
			return err
		}
		// Cancellation stops a call between steps, but does not fail a call that is complete.
		if err := x.ctx.Err(); err != nil && step+1 < steps {
			return err
		}
	}
	return nil
}

// piece returns the part of b that moves in a round. It is short or empty at and past the end of b.
func (x *exchange) piece(b []byte, round int) []byte {
	return b[min(round*x.cell, len(b)):min((round+1)*x.cell, len(b))]
}

// shareBounds returns the bounds of a rank's share of the input, in bytes.
func (x *exchange) shareBounds(rank int) (start, end int) {
	start, end = share(int(x.count), rank, x.ranks)
	return start * x.kind.size(), end * x.kind.size()
}

// shareOf returns a rank's share of b, which is as long as the input.
func (x *exchange) shareOf(b []byte, rank int) []byte {
	start, end := x.shareBounds(rank)
	return b[start:end]
}
