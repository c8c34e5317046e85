package collective

// direct has each rank write all its input, and the others take what they need. A small call is then a single step.
var direct = algorithm{
	name:  "direct",
	suits: func(shape, layout) bool { return true },
	plan:  func(s shape, l layout) plan { return inCells(s.bytes(), 1, l) },
	runs: map[operation]func(*exchange) error{
		barrier:       func(x *exchange) error { return x.pipeline(1, 1, func(int) {}, func(int) error { return nil }) },
		broadcast:     func(x *exchange) error { return spread(x, 1) },
		allGather:     func(x *exchange) error { return gather(x, 1) },
		reduceScatter: directReduceScatter,
		allReduce:     directAllReduce,
	},
}

func (x *exchange) writeInput(round int) { x.write(0, x.piece(x.in, round)) }

func directReduceScatter(x *exchange) error {
	start, end := x.bounds(x.rank)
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
		// Each rank does the arithmetic, and processors differ in the NaNs that they make.
		defer kinds[x.kind].settle(x.piece(x.out, round))
		return x.readAndReduce(x.piece(x.out, round), x.piece(x.in, round), 0)
	})
}
