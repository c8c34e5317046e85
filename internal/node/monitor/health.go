package monitor

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto"
)

// Assess returns a cluster's health. It reports as problems only what needs an operator, beginning with refusals, which say
// why nodes could not join. nodes must have a status for each member of m, which is bare if the member has not answered.
// Assess adds to each what the map says about it.
func Assess(m *clustermap.Map, nodes []*proto.NodeStatus, refusals []string) *proto.ClusterStatus {
	c := &proto.ClusterStatus{
		Problems: refusals, Name: m.Name, MapVersion: m.Version, Replicas: uint32(m.Replicas), Partitions: uint32(len(m.Partitions)),
		Protocol: uint32(m.Protocol), ProtocolFixed: m.FixedProtocol, LeaseNanos: int64(m.Lease),
	}
	byID := map[clustermap.NodeID]*proto.NodeStatus{}
	for _, member := range m.Members {
		name := member.ID.String()
		byID[member.ID] = nodes[slices.IndexFunc(nodes, func(node *proto.NodeStatus) bool { return node.GetIncarnation() == name })]
	}
	countPartitions(m, c, byID)
	c.Policies = sumUses(m, nodes)
	// A node has a lease only if a quorum has granted it.
	var quorum bool
	for _, member := range m.Members {
		node := byID[member.ID]
		node.Zone, node.Voter, node.State = member.Zone, member.Voter, stateOf(member, node)
		node.ProtocolMin, node.ProtocolMax = uint32(member.Protocols.Min), uint32(member.Protocols.Max)
		quorum = quorum || node.GetLeased()
		c.Keys += node.GetPrimaryKeys()
		c.LostKeys += node.GetLostKeys()
		c.StagedBytes += node.GetStagedBytes()
		c.RetainedBytes += node.GetRetainedBytes()
	}
	c.Problems = append(c.Problems, memberProblems(m, c, byID)...)
	problem := func(format string, args ...any) { c.Problems = append(c.Problems, fmt.Sprintf(format, args...)) }
	if n := c.GetUnderReplicatedPartitions(); n > 0 {
		problem("%d partitions have fewer than %d replicas", n, m.Replicas)
	}
	for _, p := range c.GetPolicies() {
		if n := p.GetUse().GetStuckKeys(); n > 0 {
			problem("%d keys of prefix %s do not reach their bucket: %s", n, p.GetPrefix(), cmp.Or(p.GetUse().GetWriteBackError(), "see the nodes' logs"))
		}
	}
	silent := silentPartitions(m, byID)
	// The worst finding names the health.
	switch {
	case !quorum:
		c.Health = "no quorum"
		c.Problems = slices.Insert(c.GetProblems(), 0,
			"most voters are out of reach, so no key is served; if they are gone for good, see `rdram accept-loss --help`")
	case c.GetLostPartitions() > 0 || c.GetLostKeys() > 0:
		c.Health = "data lost"
		if n := c.GetLostPartitions(); n > 0 {
			problem("%d partitions have no live replica; if their nodes are gone for good, run `rdram accept-loss`", n)
		}
		if n := c.GetLostKeys(); n > 0 {
			problem("%d keys have lost their latest values; write them again, or run `rdram accept-loss` to give them up", n)
		}
	case silent > 0:
		c.Health = "unavailable"
		problem("%d partitions have no replica that answers; it will show within a lease whether they are lost", silent)
	case len(c.GetProblems()) > 0:
		c.Health = "degraded"
	default:
		c.Health = "healthy"
	}
	return c
}

// silentPartitions counts the partitions of which no replica has answered, even if the map does not show them as down yet.
// The nodes must have their states.
func silentPartitions(m *clustermap.Map, nodes map[clustermap.NodeID]*proto.NodeStatus) (count int) {
	answers := func(id clustermap.NodeID) bool { return m.Up(id) && nodes[id].GetState() != "silent" }
	for number := range m.Partitions {
		if !slices.ContainsFunc(m.Partitions[number].Replicas, answers) {
			count++
		}
	}
	return count
}

// memberProblems returns what is wrong with single nodes. c must have its counts of partitions and keys, and the nodes
// their states.
func memberProblems(m *clustermap.Map, c *proto.ClusterStatus, nodes map[clustermap.NodeID]*proto.NodeStatus) (problems []string) {
	problem := func(format string, args ...any) { problems = append(problems, fmt.Sprintf(format, args...)) }
	// A node that takes no partitions does no harm unless some need a place.
	needsPlace := c.GetUnderReplicatedPartitions() > 0 || slices.ContainsFunc(m.Members, func(member clustermap.Member) bool {
		return member.Draining && !member.Down && nodes[member.ID].GetPartitions() > 0
	})
	var voters, staying int
	for _, member := range m.Members {
		node := nodes[member.ID]
		switch {
		case node.GetState() == "stopped":
			// It has handed its keys over, and is a member only to keep its vote.
		case node.GetState() == "silent":
			problem("%s does not answer", member.Address)
		case member.Down && member.Voter:
			problem("%s is down and not replaced as a voter", member.Address)
		case !member.Down && !node.GetLeased():
			problem("%s has no lease", member.Address)
		case !member.Down && member.DrainBlocked:
			problem("%s cannot hand over: the other nodes have no room for its keys; add a node, or delete keys", member.Address)
		case member.Excluded && needsPlace:
			problem("%s cannot take partitions: it is full, or another node cannot reach it", member.Address)
		case member.Eligible() && !member.Leaving:
			staying++
			if member.Voter {
				voters++
			}
		}
		// Damage that has been repaired from another copy needs no operator.
		if disk := node.GetDisk(); disk.GetProblem() != "" {
			problem("%s cannot write to its disk: %s", member.Address, disk.GetProblem())
		} else if disk.GetUnlistable() {
			problem("%s has damage in its data folder that hides some keys; "+
				"start it on an empty folder once their partitions have other replicas", member.Address)
		} else if disk.GetDamagedReads() > 0 && c.GetLostKeys() > 0 {
			problem("%s has found damage in its data folder; see its log", member.Address)
		}
	}
	if voters < min(staying, 3) {
		problem("only %d of %d nodes vote so far", voters, staying)
	}
	return problems
}

// stateOf returns a member's state as `rdram status` shows it. node must have its count of partitions.
func stateOf(member clustermap.Member, node *proto.NodeStatus) string {
	switch {
	case member.Down && member.Leaving && node.GetPartitions() == 0:
		return "stopped"
	case member.Down:
		return "down"
	case node.GetVersion() == "":
		return "silent"
	case member.Leaving:
		return "leaving"
	case member.Draining && node.GetPartitions() == 0:
		return "drained"
	case member.Draining:
		return "draining"
	default:
		return "up"
	}
}

// countPartitions fills in the counts of partitions of the cluster and of each node, and the moves that are under way.
func countPartitions(m *clustermap.Map, c *proto.ClusterStatus, nodes map[clustermap.NodeID]*proto.NodeStatus) {
	// A move either fills a learner or, if handover is set, makes an existing replica the primary.
	type route struct {
		from, to clustermap.NodeID
		handover bool
	}
	moves := map[route]uint32{}
	for number := range m.Partitions {
		p := &m.Partitions[number]
		for i, id := range p.Replicas {
			nodes[id].Partitions++
			if i == 0 {
				nodes[id].PrimaryPartitions++
			}
		}
		if live := m.Live(p); live == 0 {
			c.LostPartitions++
		} else if live < m.Replicas {
			c.UnderReplicatedPartitions++
		}
		if p.Moving() {
			c.MovingPartitions++
		}
		if to := cmp.Or(p.Learner, p.Successor); to != 0 {
			moves[route{p.Primary(), to, p.Learner == 0}]++
		}
	}
	for r, count := range moves {
		c.Moves = append(c.Moves,
			&proto.Move{From: nodes[r.from].GetAddress(), To: nodes[r.to].GetAddress(), Partitions: count, Handover: r.handover})
	}
	slices.SortFunc(c.GetMoves(), func(a, b *proto.Move) int {
		return cmp.Or(cmp.Compare(a.GetFrom(), b.GetFrom()), cmp.Compare(a.GetTo(), b.GetTo()),
			cmp.Compare(a.GetPartitions(), b.GetPartitions()))
	})
}

// sumUses returns the status of each policy, with what the given nodes have under its prefix as primaries.
func sumUses(m *clustermap.Map, nodes []*proto.NodeStatus) (policies []*proto.PolicyStatus) {
	for _, p := range m.Policies {
		sum := &proto.PrefixUse{Prefix: []byte(p.Prefix)}
		for _, node := range nodes {
			i := slices.IndexFunc(node.GetUses(), func(use *proto.PrefixUse) bool { return string(use.GetPrefix()) == p.Prefix })
			// A serving node that does not mention the prefix has an older map, so it has yet to count.
			use := &proto.PrefixUse{Counting: node.GetLeased()}
			if i >= 0 {
				use = node.GetUses()[i]
			}
			sum.Keys += use.GetKeys()
			sum.Bytes += use.GetBytes()
			sum.BlockHits += use.GetBlockHits()
			sum.BlockMisses += use.GetBlockMisses()
			sum.BlockLoadedBytes += use.GetBlockLoadedBytes()
			sum.BlockStoredBytes += use.GetBlockStoredBytes()
			sum.DirtyKeys += use.GetDirtyKeys()
			sum.DirtyBytes += use.GetDirtyBytes()
			sum.StuckKeys += use.GetStuckKeys()
			sum.WriteBackError = cmp.Or(sum.GetWriteBackError(), use.GetWriteBackError())
			sum.FetchedKeys += use.GetFetchedKeys()
			sum.FetchedBytes += use.GetFetchedBytes()
			sum.WrittenBackKeys += use.GetWrittenBackKeys()
			sum.WrittenBackBytes += use.GetWrittenBackBytes()
			sum.Counting = sum.GetCounting() || use.GetCounting()
		}
		replicas := uint32(m.Replicas)
		if p.Unreplicated {
			replicas = 1
		}
		policies = append(policies, &proto.PolicyStatus{
			Prefix: parse.Quote(p.Prefix), Mode: p.Mode(), TtlNanos: int64(p.TTL), QuotaBytes: p.Quota, AllowArrays: p.AllowArrays, Use: sum,
			Replicas: replicas, Backing: p.Backing, Detaching: p.Detaching, Unreplicated: p.Unreplicated,
		})
	}
	return policies
}
