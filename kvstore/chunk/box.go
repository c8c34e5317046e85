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

// product returns factor times all lengths. fits is false if a length is negative or above maxExtent, or if the product
// of the nonzero lengths and factor exceeds limit.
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

// offsetOf returns the index of an element within the box, in C order.
func (b Box) offsetOf(element []int64) (offset int64) {
	for i := range element {
		offset = offset*b.Shape[i] + element[i] - b.Start[i]
	}
	return offset
}

// advance moves position to the next position in C order, like an odometer: dimension i moves by steps[i], and wraps
// around to first[i] at the end of the box. Only the first len(steps) dimensions move. It returns false after the last
// position.
func (b Box) advance(position, first, steps []int64) bool {
	for i := len(steps) - 1; i >= 0; i-- {
		position[i] += steps[i]
		if position[i] < b.Start[i]+b.Shape[i] {
			return true
		}
		position[i] = first[i]
	}
	return false
}

// cells yields the cells of a regular grid that overlap the box, in C order. Each cell has the given shape, and the
// grid starts at the origin. The box must not be empty.
func (b Box) cells(shape []int64) iter.Seq[Box] {
	return func(yield func(Box) bool) {
		first := make([]int64, len(shape))
		for i, start := range b.Start {
			first[i] = start - start%shape[i]
		}
		position := slices.Clone(first)
		for more := true; more; more = b.advance(position, first, shape) {
			if !yield(Box{slices.Clone(position), shape}) {
				return
			}
		}
	}
}

// boxBuffer is the buffer that a caller passed to Read or Write, and the box whose elements it has.
type boxBuffer struct {
	Box
	bytes       []byte
	elementSize int64
}

// overlap is the box that a caller's buffer and one chunk have in common. Its elements form runs of equal length, each
// of which is contiguous both in the buffer and in the decoded chunk, and so can be moved by one copy.
type overlap struct {
	Box
	buffer *boxBuffer
	chunk  Box
	// outer is the number of leading dimensions that are iterated over. A run spans the other dimensions, and has
	// runSize bytes.
	outer   int
	runSize int64
}

// overlap intersects the buffer with a chunk, and makes the runs as long as possible. A run starts as the last
// dimension, and takes in the next dimension out for as long as it spans the whole of both the buffer and the chunk.
func (buf *boxBuffer) overlap(chunk Box) overlap {
	o := overlap{Box: buf.intersect(chunk), buffer: buf, chunk: chunk, outer: len(buf.Shape), runSize: buf.elementSize}
	for contiguous := true; contiguous && o.outer > 0; {
		o.outer--
		length := o.Shape[o.outer]
		o.runSize *= length
		contiguous = length == buf.Shape[o.outer] && length == chunk.Shape[o.outer]
	}
	return o
}

var unitSteps = slices.Repeat([]int64{1}, maxRank)

// runs yields, in order, each run's byte offset in the decoded chunk and its bytes in the caller's buffer.
func (o overlap) runs() iter.Seq2[int64, []byte] {
	return func(yield func(int64, []byte) bool) {
		buf, position := o.buffer, slices.Clone(o.Start)
		for more := true; more; more = o.advance(position, o.Start, unitSteps[:o.outer]) {
			if !yield(o.chunk.offsetOf(position)*buf.elementSize, buf.bytes[buf.offsetOf(position)*buf.elementSize:][:o.runSize]) {
				return
			}
		}
	}
}

// span returns the byte range of the decoded chunk from the start of the first run to the end of the last.
func (o overlap) span() (start, end int64) {
	last := make([]int64, len(o.Start))
	for i := range last {
		last[i] = o.Start[i] + o.Shape[i] - 1
	}
	return o.chunk.offsetOf(o.Start) * o.buffer.elementSize, (o.chunk.offsetOf(last) + 1) * o.buffer.elementSize
}

// minDirectRun is the shortest run, in bytes, that is worth its own part in a vectored read or write.
const minDirectRun = 64

// direct reports whether the runs of a raw chunk should move straight between the store and the caller's buffer. A
// single run always does.
func (o overlap) direct() bool { return o.runSize >= minDirectRun || o.outer == 0 }

// copyFrom fills the runs from decoded, which has the chunk's bytes from offset start on.
func (o overlap) copyFrom(decoded []byte, start int64) {
	for offset, run := range o.runs() {
		copy(run, decoded[offset-start:])
	}
}

// fill sets every element of the runs to element.
func (o overlap) fill(element []byte) {
	for _, run := range o.runs() {
		repeat(run, element)
	}
}
