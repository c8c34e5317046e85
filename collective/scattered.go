package collective

// scattered is an all-reduce in which each rank reduces only its share, and the others read that. So a
// rank moves the same bytes however many there are. A slot's own cell carries the result of an earlier round.
var scattered = algorithm{
	name: "scattered",
	suits: func(s shape, l layout) bool {
		// What the direct one would read beyond that must outweigh the further steps. See docs/performance.md.
		if l.together {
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
		if x.writeShares(step); step >= lag {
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
