package main

// releases stand for the next two releases of the product, in tests of upgrades. They are built as the bugs are. Both begin
// each request and each reply with a mark in every version after today's, so an end that codes a frame for the wrong
// version loses its session.
var releases = []bug{
	{
		// It speaks today's version and the next.
		name: "next-release", dir: "internal/protocol/*", programs: []string{"rdram"},
		edits: append(markFrames("compat.Max"), edit{old: `Max Version =`, new: `Max Version = 1 +`}),
	},
	{
		// It speaks the two versions after today's, so today's clients are out of its range.
		name: "later-release", dir: "internal/protocol/*", programs: []string{"rdram"},
		edits: append(markFrames("compat.Min"),
			edit{old: `Max Version =`, new: `Max Version = 2 +`},
			edit{old: `Min Version =`, new: `Min Version = Max - 1; _ =`},
		),
	},
}

// markFrames returns the edits that add the mark from a version on.
func markFrames(since string) []edit {
	mark := `if c.Protocol >= ` + since + ` { c.Require(c.Uint(99) == 99) }; `
	return []edit{
		{old: `c.Uint(uint64(r.op()))`, new: mark + `c.Uint(uint64(r.op()))`},
		{old: `kind := c.Uint(0)`, new: mark + `kind := c.Uint(0)`},
		{old: `codeError(c, &r.Err) if r.Err != nil { return } codeInfo`, new: mark + `codeError(c, &r.Err); if r.Err != nil { return }; codeInfo`},
	}
}
