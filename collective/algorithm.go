package collective

// An algorithm runs calls over the primitives of an [exchange]. All ranks must come to the same
// one and the same plan, so suits and plan may depend on nothing but their arguments.
type algorithm struct {
	name string
	// suits says whether it should run a call. It is asked only of the operations that it has.
	suits func(shape, layout) bool
	plan  func(shape, layout) plan
	// runs has a function for each operation. A call takes at least one step.
	runs map[operation]func(*exchange) error
}

// algorithms is in order of preference. The last has every operation, and suits every call.
var algorithms = []*algorithm{
	&scattered,
	&pipelined,
	&direct,
}

// layout is what an algorithm knows of a group.
type layout struct {
	ranks int
	// together is whether all ranks share one node's memory.
	together bool
	// slotBytes is the most that a rank can write in one step.
	slotBytes int
}

// plan says how a call uses the group's slots and signals.
type plan struct {
	*algorithm
	// cell is the unit of what a step writes, in bytes. A slot has room for one or for a cell for each rank, as the algorithm needs.
	cell int
	// rounds is how many cells' worth there is to move, and at least 1.
	rounds int
}

// cellAlign keeps elements whole, and cells on cache lines of their own.
const cellAlign = 64

// inCells plans to move so many bytes, through slots that are divided into so many cells.
func inCells(bytes, cellsPerSlot int, l layout) plan {
	cell := min(l.slotBytes/cellsPerSlot/cellAlign, max((bytes+cellAlign-1)/cellAlign, 1)) * cellAlign
	return plan{cell: cell, rounds: max((bytes+cell-1)/cell, 1)}
}

// inShares plans to move each rank's share in a cell of its own.
func inShares(s shape, l layout) plan {
	_, longest := share(int(s.count), 0, l.ranks)
	return inCells(longest*s.kind.size(), l.ranks, l)
}

func selectAlgorithm(s shape, l layout) *algorithm {
	for _, a := range algorithms {
		if a.runs[s.op] != nil && a.suits(s, l) {
			return a
		}
	}
	return nil
}
