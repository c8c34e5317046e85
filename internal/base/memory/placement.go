package memory

import (
	"cmp"
	"fmt"
	"math"
	"slices"
)

// Placement says which CPUs work on which parts of a space, so that each part is touched and registered from the NUMA
// node that has its pages. [Placement.Each] does the work.
type Placement struct {
	teams []team
	// interleave is whether the teams take pieces in turn. Otherwise each takes one run of pieces, in proportion to its CPUs.
	interleave bool
	// bind is whether the threads must be bound to their team's CPUs. On a host with one NUMA node they need not be.
	bind bool
}

// team is the CPUs that work on the pages of one NUMA node.
type team struct {
	node int
	cpus []int
}

// place forms the teams that carry out a policy.
//
// With interleaving, each of the policy's nodes gets a team of the usable CPUs nearest to it, which are its own if it has
// any. Otherwise the CPUs choose: each joins the team of the nearest node that may have pages. So, as with the kernel's own
// placement, a node without usable CPUs gets only what spills from full ones, unless there is no other. A policy that
// binds uses only the CPUs nearest to its nodes, and no policy uses all.
func place(t topology, policy NUMAPolicy) (Placement, error) {
	// A single node may stand for several that /sys does not describe. The kernel alone then carries out the policy.
	if len(t) == 1 {
		policy = NUMAPolicy{}
	}
	// These two hold indexes into t.
	var targets, sources []int
	for i, n := range t {
		if n.hasMemory && (len(policy.Nodes) == 0 || slices.Contains(policy.Nodes, n.id)) {
			targets = append(targets, i)
		}
		if len(n.cpus) > 0 {
			sources = append(sources, i)
		}
	}
	if len(targets) == 0 {
		return Placement{}, fmt.Errorf("apply NUMA policy %s: this process's cpuset allows memory on none of those nodes", policy)
	}
	nearestTarget := func(source int) int {
		return slices.MinFunc(targets, func(a, b int) int { return cmp.Compare(t.distance(source, a), t.distance(source, b)) })
	}
	if len(policy.Nodes) > 0 && !policy.Interleave {
		sources = cheapest(sources, func(source int) int { return t.distance(source, nearestTarget(source)) })
	}

	p := Placement{interleave: policy.Interleave && len(targets) > 1, bind: len(t) > 1}
	for _, target := range targets {
		var members []int
		if policy.Interleave {
			members = cheapest(sources, func(source int) int { return t.distance(source, target) })
		} else {
			members = slices.DeleteFunc(slices.Clone(sources), func(source int) bool { return nearestTarget(source) != target })
		}
		var cpus []int
		for _, member := range members {
			cpus = append(cpus, t[member].cpus...)
		}
		if len(cpus) > 0 {
			p.teams = append(p.teams, team{node: t[target].id, cpus: cpus})
		}
	}
	return p, nil
}

// cheapest returns the items that have the lowest cost.
func cheapest(items []int, cost func(item int) int) (best []int) {
	lowest := math.MaxInt
	for _, item := range items {
		switch c := cost(item); {
		case c < lowest:
			best, lowest = []int{item}, c
		case c == lowest:
			best = append(best, item)
		}
	}
	return best
}

// share is a team's pieces: count of them, from first on, and step apart.
type share struct {
	team
	first, step, count int
}

// divide gives each of a space's pieces, which are numbered from 0, to one team.
func (p Placement) divide(pieces int) []share {
	var allCPUs int
	for _, t := range p.teams {
		allCPUs += len(t.cpus)
	}
	shares := make([]share, len(p.teams))
	var cpusSoFar, given int
	for i, t := range p.teams {
		if p.interleave {
			step := len(p.teams)
			shares[i] = share{team: t, first: i, step: step, count: (pieces - i + step - 1) / step}
			continue
		}
		cpusSoFar += len(t.cpus)
		end := pieces * cpusSoFar / allCPUs
		shares[i] = share{team: t, first: given, step: 1, count: end - given}
		given = end
	}
	return shares
}
