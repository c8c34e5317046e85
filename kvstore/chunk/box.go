package chunk

import (
	"iter"
	"slices"
)

// Box is the elements from Start up to Start+Shape, in every dimension. A buffer
// holds a box in C order: the last dimension varies fastest.
type Box struct {
	Start, Shape []int64
}

// product multiplies factor by all lengths, unless one is out of range or they come to more than limit.
func product(lengths []int64, factor, limit int64) (total int64, fits bool) {
	for _, n := range lengths {
		if n < 0 || n > maxExtent || n > 0 && factor > limit/n {
			return 0, false
		}
		factor *= max(n, 1)
	}
	if slices.Contains(lengths, 0) {
		return 0, true
	}
	return factor, true
}

func (b Box) intersect(other Box) Box {
	both := Box{make([]int64, len(b.Start)), make([]int64, len(b.Start))}
	for i := range b.Start {
		both.Start[i] = max(b.Start[i], other.Start[i])
		both.Shape[i] = min(b.Start[i]+b.Shape[i], other.Start[i]+other.Shape[i]) - both.Start[i]
	}
	return both
}

// offsetOf returns how many of the box's elements come before one.
func (b Box) offsetOf(element []int64) (offset int64) {
	for i := range element {
		offset = offset*b.Shape[i] + element[i] - b.Start[i]
	}
	return offset
}

// advance moves position to the next in C order, by steps, and reports whether the box has one.
func (b Box) advance(position, first, steps []int64) bool {
	for i := len(steps) - 1; i >= 0; i-- {
		if position[i] += steps[i]; position[i] < b.Start[i]+b.Shape[i] {
			return true
		}
		position[i] = first[i]
	}
	return false
}

// cells yields those of a regular grid that the box, which is not empty, overlaps.
func (b Box) cells(shape []int64) iter.Seq[Box] {
	return func(yield func(Box) bool) {
		first := make([]int64, len(shape))
		for i, start := range b.Start {
			first[i] = start - start%shape[i]
		}
		position := slices.Clone(first)
		for more := true; more && yield(Box{slices.Clone(position), shape}); {
			more = b.advance(position, first, shape)
		}
	}
}

// window is a caller's buffer, and the box that it holds.
type window struct {
	Box
	bytes       []byte
	elementSize int64
}

// overlap is what a window and a chunk share, as runs of equal length that are contiguous in both.
type overlap struct {
	Box
	window *window
	chunk  Box
	// outer is how many dimensions lie outside a run.
	outer   int
	runSize int64
}

func (w *window) overlap(chunk Box) overlap {
	o := overlap{Box: w.intersect(chunk), window: w, chunk: chunk, outer: len(w.Shape), runSize: w.elementSize}
	for joins := true; joins && o.outer > 0; {
		o.outer--
		length := o.Shape[o.outer]
		o.runSize, joins = o.runSize*length, length == w.Shape[o.outer] && length == chunk.Shape[o.outer]
	}
	return o
}

var unitSteps = slices.Repeat([]int64{1}, maxRank)

// runs yields, in order, each run's offset in the decoded chunk and its bytes in the window.
func (o overlap) runs() iter.Seq2[int64, []byte] {
	return func(yield func(int64, []byte) bool) {
		w, position := o.window, slices.Clone(o.Start)
		for more := true; more; more = o.advance(position, o.Start, unitSteps[:o.outer]) {
			if !yield(o.chunk.offsetOf(position)*w.elementSize, w.bytes[w.offsetOf(position)*w.elementSize:][:o.runSize]) {
				return
			}
		}
	}
}

// span returns the bytes of the decoded chunk from the first run to the end of the last.
func (o overlap) span() (start, end int64) {
	last := make([]int64, len(o.Start))
	for i := range last {
		last[i] = o.Start[i] + o.Shape[i] - 1
	}
	return o.chunk.offsetOf(o.Start) * o.window.elementSize, (o.chunk.offsetOf(last) + 1) * o.window.elementSize
}

// minDirectRun is the shortest run that is worth a piece of a transfer.
const minDirectRun = 64

// direct reports whether the runs of a raw chunk should move straight from or to the window.
func (o overlap) direct() bool { return o.runSize >= minDirectRun || o.outer == 0 }

// copyFrom fills the runs from decoded, which is the chunk from start on.
func (o overlap) copyFrom(decoded []byte, start int64) {
	for offset, run := range o.runs() {
		copy(run, decoded[offset-start:])
	}
}

func (o overlap) fill(element []byte) {
	for _, run := range o.runs() {
		repeat(run, element)
	}
}
