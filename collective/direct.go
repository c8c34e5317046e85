package collective

// direct has each rank write its whole input, from which the other ranks read what they need. A call that fits one slot
// takes a single step.
var direct = algorithm{
	name:  "direct",
	suits: func(shape, layout) bool { return true },
	plan:  func(s shape, l layout) plan { return inCells(s.bytes(), 1, l) },
	runs: map[operation]func(*exchange) error{
		barrier:       func(x *exchange) error { return x.pipeline(1, 1, func(int) {}, func(int) error { return nil }) },
		broadcast:     func(x *exchange) error { return runBroadcast(x, 1) },
		allGather:     func(x *exchange) error { return runAllGather(x, 1) },
		reduceScatter: directReduceScatter,
		allReduce:     directAllReduce,
	},
}

func (x *exchange) writeInput(round int) { x.write(0, x.piece(x.in, round)) }

// directReduceScatter reduces, in each round, the part of that round's piece that lies in this rank's share.
func directReduceScatter(x *exchange) error {
	start, end := x.shareBounds(x.rank)
	return x.pipeline(x.rounds, 1, x.writeInput, func(round int) error {
		from, to := max(start, round*x.cell), min(end, (round+1)*x.cell)
		if from >= to {
			return nil
		}
		return x.readAndReduce(x.out[from-start:to-start], x.in[from:to], from-round*x.cell)
	})
}

func directAllReduce(x *exchange) error {
	return x.pipeline(x.rounds, 1, x.writeInput, func(round int) error {
		// Every rank does the same arithmetic, but processors differ in the bits of the NaNs that they produce.
		defer kinds[x.kind].canonicalizeNaNs(x.piece(x.out, round))
		return x.readAndReduce(x.piece(x.out, round), x.piece(x.in, round), 0)
	})
}
