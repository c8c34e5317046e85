package collective

// scattered is an all-reduce made of a reduce-scatter and an all-gather, which overlap. Each rank reduces only its own
// share, and the other ranks read the result. So the bytes that a rank moves do not grow with the number of ranks.
//
// A slot has a cell per rank. The other ranks' cells carry pieces of their shares, for them to reduce. The rank's own
// cell carries the result that it reduced lag steps earlier, which is the latest that is ready when the step is
// written.
var scattered = algorithm{
	name: "scattered",
	suits: func(s shape, l layout) bool {
		// The bytes that direct would read from the other ranks must outweigh the extra steps. See docs/performance.md.
		if l.sharedMemory {
			return s.bytes()*(l.ranks-1) > 1<<10
		}
		return s.bytes()*(l.ranks-1) >= 2*l.slotBytes
	},
	plan: inShares,
	runs: map[operation]func(*exchange) error{allReduce: scatteredAllReduce},
}

func scatteredAllReduce(x *exchange) error {
	lag, own := min(maxAhead, x.rounds), x.shareOf(x.out, x.rank)
	return x.pipeline(x.rounds+lag, lag, func(step int) {
		x.writeShares(step)
		if step >= lag {
			x.write(x.rank*x.cell, x.piece(own, step-lag))
		}
	}, func(step int) error {
		err := x.readAndReduce(x.piece(own, step), x.piece(x.shareOf(x.in, x.rank), step), x.rank*x.cell)
		if err != nil || step < lag {
			return err
		}
		return x.readOthers(func(rank int) (int, []byte) { return rank * x.cell, x.piece(x.shareOf(x.out, rank), step-lag) })
	})
}
