package main

// bug is a deliberate fault in the product. Some test must notice it, which shows that the test can fail.
type bug struct {
	name string
	// dir is the folder of the package that the edits change, relative to the root of the checkout. It may be a glob.
	dir string
	// programs names what is built with the bug. See [buildCommands].
	programs []string
	edits    []edit
}

// edit replaces one snippet of Go code with another. The old snippet must occur exactly once among the package's files,
// not counting its tests. Snippets are compared token by token, so comments and line breaks do not matter.
type edit struct{ old, new string }

// bugs lists every planted bug. When a change to the product makes a snippet stale, TestEveryBugAppliesAndCompiles
// names it. Update the snippet so that the bug still does what its comment says.
var bugs = []bug{
	{
		// A client believes every record that it reads one-sided, even if the record was freed or moved meanwhile.
		name: "no-validation", dir: "internal/nodeconn/lookup", programs: []string{"actor"},
		edits: []edit{
			{old: `return l.readProof()`, new: `return Confirmed`},
			{old: `g.Live(l.record, l.Addr)`, new: `true`},
			{old: `case live:`, new: `case true: return l.scan(l.slot + 1); case live:`},
		},
	},
	{
		// A one-sided read counts although its read lease has ended.
		name: "no-lease-check", dir: "internal/nodeconn/control", programs: []string{"actor", "rdram", "simulation"},
		edits: []edit{
			{old: `l.epoch == began.epoch && now < l.end`, new: `true`},
		},
	},
	{
		// A primary waits only briefly for its backups, and then acknowledges a write that they may lack.
		name: "early-ack", dir: "internal/replication", programs: []string{"actor", "rdram", "simulation"},
		edits: []edit{
			{old: `s.env.Send(ctx, batches, m.Lease)`, new: `s.env.Send(ctx, batches, m.Lease/20)`},
			{old: `r.Timeout = p.env.Now(), m.Lease`, new: `r.Timeout = p.env.Now(), m.Lease/20`},
			{
				old: `case result == nil: u.acked`,
				new: `case result == nil, u.request.Round == request.RoundWrite: u.acked`,
			},
		},
	},
	{
		// A follower accepts writes from a deposed primary.
		name: "old-epoch", dir: "internal/replication", programs: []string{"actor", "rdram", "simulation"},
		edits: []edit{
			{
				old: `s.acceptEpoch(round) && s.persisted.HasCopy`,
				new: `s.acceptEpoch(round) && s.persisted.HasCopy || r.Epoch < f.Map().Partitions[s.number].Epoch`,
			},
		},
	},
	{
		// A node drops its copy of a partition as soon as it is no longer a replica, without waiting for anything.
		name: "early-drop", dir: "internal/replication", programs: []string{"simulation"},
		edits: []edit{
			{old: `c.env.Now()-c.staleSince[s.number] < staleLeases*m.Lease`, new: `false`},
			{
				old: `c.mayResume(m, p): return false`,
				new: `c.mayResume(m, p): return false; case true: return true`,
			},
		},
	},
	{
		// The coordinator takes any restarted node's copy to be current, and does not compare it with the others.
		name: "trust-any-copy", dir: "internal/membership/coordinator", programs: []string{"simulation"},
		edits: []edit{
			{old: `reported, proven}`, new: `reported, proven || true}`},
			{old: `return compareCopies(b.Copy, a.Copy) }) return all`, new: `return 0 }); return all`},
		},
	},
	{
		// A partition's only replica acknowledges writes before it has synced them to its disk.
		name: "no-lone-sync", dir: "internal/replication", programs: []string{"simulation"},
		edits: []edit{
			{old: `ApplyDurably(ctx, changes, alone)`, new: `ApplyDurably(ctx, changes, false)`},
		},
	},
	{
		// A primary forgets that it has applied a write, both when the write is sent again and when a client asks.
		name: "no-results", dir: "internal/replication", programs: []string{"simulation"},
		edits: []edit{
			{old: `case err == nil: w.Info.Generation`, new: `case false: w.Info.Generation`},
			{old: `return generation, outcome`, new: `return generation, cmp.Or(outcome, kvstore.ErrNotFound)`},
		},
	},
	{
		// A backfill overlooks the unreplicated values that a learner has from its time as the primary.
		name: "stale-learner", dir: "internal/replication", programs: []string{"simulation"},
		edits: []edit{
			{old: `partitions.Has(m.PartitionOf(e.Key))`, new: `partitions.Has(m.PartitionOf(e.Key)) && !request.IsUnreplicated(e.Info.Generation)`},
		},
	},
}
