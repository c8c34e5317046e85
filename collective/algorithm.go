package collective

import "slices"

// An algorithm runs calls through the primitives of an [exchange]. Each rank selects and plans on its own, and all must
// reach the same result, so suits and plan may depend on nothing but their arguments.
type algorithm struct {
	name string
	// suits reports whether the algorithm should run a call. It is asked only about the operations in runs.
	suits func(shape, layout) bool
	plan  func(shape, layout) plan
	// runs has a function for each operation that the algorithm implements. It must take at least one step, and the
	// same number of steps at every rank.
	runs map[operation]func(*exchange) error
}

// algorithms is in order of preference. The last one implements every operation, and suits every call.
var algorithms = []*algorithm{
	&scattered,
	&pipelined,
	&direct,
}

// layout is what an algorithm knows about a group. It is the same at every rank.
type layout struct {
	ranks int
	// sharedMemory is whether the ranks communicate through a window, and not through keys.
	sharedMemory bool
	// slotBytes is the most that a rank can write in one step.
	slotBytes int
}

// plan says how a call is cut into pieces that fit the group's slots.
type plan struct {
	*algorithm
	// cell is the size of a piece, in bytes. A slot has room for either one cell or one cell per rank, depending on the
	// algorithm.
	cell int
	// rounds is the number of pieces, and is at least 1.
	rounds int
}

// cellAlign divides the size of every cell, so that no element spans two cells and no two cells share a cache line.
const cellAlign = 64

// inCells plans to move bytes through slots that are divided into cellsPerSlot cells. The cell is as large as the slot
// allows, but no larger than the data needs.
func inCells(bytes, cellsPerSlot int, l layout) plan {
	cell := min(l.slotBytes/cellsPerSlot/cellAlign, max((bytes+cellAlign-1)/cellAlign, 1)) * cellAlign
	return plan{cell: cell, rounds: max((bytes+cell-1)/cell, 1)}
}

// inShares plans for slots with one cell per rank, through which that rank's share of the input moves.
func inShares(s shape, l layout) plan {
	_, longest := share(int(s.count), 0, l.ranks)
	return inCells(longest*s.kind.size(), l.ranks, l)
}

// planFor plans a call with the first algorithm that implements and suits it. There always is one: see [algorithms].
func planFor(s shape, l layout) plan {
	a := algorithms[slices.IndexFunc(algorithms, func(a *algorithm) bool { return a.runs[s.op] != nil && a.suits(s, l) })]
	p := a.plan(s, l)
	p.algorithm = a
	return p
}
