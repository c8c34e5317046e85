package collective

// pipelined has a rank write later pieces while the others read earlier ones. In a reduce-scatter it writes only the others' shares.
var pipelined = algorithm{
	name: "pipelined",
	// To cut up what fits one slot gains nothing. See docs/performance.md.
	suits: func(s shape, l layout) bool { return s.bytes() > l.slotBytes },
	plan: func(s shape, l layout) plan {
		if s.op == reduceScatter {
			return inShares(s, l)
		}
		return inCells(s.bytes(), 1, l)
	},
	runs: map[operation]func(*exchange) error{
		broadcast:     func(x *exchange) error { return spread(x, maxAhead) },
		allGather:     func(x *exchange) error { return gather(x, maxAhead) },
		reduceScatter: pipelinedReduceScatter,
	},
}

func spread(x *exchange, ahead int) error {
	if x.rank == int(x.root) {
		return x.pipeline(x.rounds, ahead, x.writeInput, func(int) error { return nil })
	}
	return x.pipeline(x.rounds, ahead, func(int) {}, func(round int) error { return x.read(part{int(x.root), 0, x.piece(x.out, round)}) })
}

func gather(x *exchange, ahead int) error {
	from := func(rank int) []byte { return x.out[rank*len(x.in):][:len(x.in)] }
	return x.pipeline(x.rounds, ahead, x.writeInput, func(round int) error {
		copy(x.piece(from(x.rank), round), x.piece(x.in, round))
		return x.readOthers(func(rank int) (int, []byte) { return 0, x.piece(from(rank), round) })
	})
}

// writeShares puts a piece of each other rank's share into that rank's cell.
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
