package collective

// pipelined has a rank write later pieces while the other ranks read earlier ones. In a reduce-scatter, a rank writes
// only the other ranks' shares.
var pipelined = algorithm{
	name: "pipelined",
	// A call that fits one slot gains nothing from being cut up. See docs/performance.md.
	suits: func(s shape, l layout) bool { return s.bytes() > l.slotBytes },
	plan: func(s shape, l layout) plan {
		if s.op == reduceScatter {
			return inShares(s, l)
		}
		return inCells(s.bytes(), 1, l)
	},
	runs: map[operation]func(*exchange) error{
		broadcast:     func(x *exchange) error { return runBroadcast(x, maxAhead) },
		allGather:     func(x *exchange) error { return runAllGather(x, maxAhead) },
		reduceScatter: pipelinedReduceScatter,
	},
}

// runBroadcast has the root write each piece and the other ranks read it. They signal too, with empty slots, which
// keeps the root from running too far ahead.
func runBroadcast(x *exchange, ahead int) error {
	if x.rank == int(x.root) {
		return x.pipeline(x.rounds, ahead, x.writeInput, func(int) error { return nil })
	}
	return x.pipeline(x.rounds, ahead, func(int) {}, func(round int) error { return x.read(part{int(x.root), 0, x.piece(x.out, round)}) })
}

// runAllGather has every rank write each piece of its input, and read that piece from all other ranks.
func runAllGather(x *exchange, ahead int) error {
	from := func(rank int) []byte { return x.out[rank*len(x.in):][:len(x.in)] }
	return x.pipeline(x.rounds, ahead, x.writeInput, func(round int) error {
		copy(x.piece(from(x.rank), round), x.piece(x.in, round))
		return x.readOthers(func(rank int) (int, []byte) { return 0, x.piece(from(rank), round) })
	})
}

// writeShares writes one round's piece of each other rank's share into that rank's cell of this rank's slot.
func (x *exchange) writeShares(round int) {
	for rank := range x.ranks {
		if rank != x.rank {
			x.write(rank*x.cell, x.piece(x.shareOf(x.in, rank), round))
		}
	}
}

func pipelinedReduceScatter(x *exchange) error {
	return x.pipeline(x.rounds, maxAhead, x.writeShares, func(round int) error {
		return x.readAndReduce(x.piece(x.out, round), x.piece(x.shareOf(x.in, x.rank), round), x.rank*x.cell)
	})
}
