package membership

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/membership/coordinator"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

// A restarted node runs the Raft server that its data folder has, and a majority of those elects a leader
// with no help from this file. In two cases there is no such majority, and a node starts a new era instead:
//
//   - Folders of format 1 have no Raft state. Each has the newest map under which its node stored a write. So
//     once every member that was up is back, the newest of their maps is right for every acknowledged write.
//   - An operator says that most voters are gone for good.

// electionLeases is how many leases a forced quorum waits for a majority that is back to elect a leader after all.
const electionLeases = 3

// restoration is the state of a restarted node that has no map yet.
type restoration struct {
	// recalled is the newest map that it knows of. It is nil for a node with no past.
	recalled atomic.Pointer[clustermap.Map]
	// intends is set before the last look at the others. Of two that both mean to restore, one so sees the other.
	intends atomic.Bool
	// refounding is the same for a node that has a map, and counts an operator's orders.
	refounding atomic.Int32
	// forced is set from an operator's order until the era has started. It waits for no missing node.
	forced atomic.Bool
	// obstacle says what it waits for.
	obstacle atomic.Pointer[string]
	// since is when it first found that it could.
	since time.Time
}

// WaitReason says why a restarted node has no map yet, with or without a data folder. It is empty for any other.
func (m *Member) WaitReason() string {
	if text := m.restoration.obstacle.Load(); text != nil {
		return *text
	}
	return ""
}

func (m *Member) wasOnce(id clustermap.NodeID) bool {
	return slices.ContainsFunc(m.replicator.PreviousIncarnations(), func(run *peer.PreviousIncarnation) bool { return run.GetIncarnation() == uint64(id) })
}

// newestMap returns the node's map; or else the one that it recalls, or has just started an era with; or nil.
func (m *Member) newestMap() *clustermap.Map {
	recalled := m.restoration.recalled.Load()
	if current := m.replicator.Map(); current != nil && (recalled == nil || current.Era() >= recalled.Era()) {
		return current
	}
	return recalled
}

// KnowsOtherNodes reports whether the node knows of any other, but for its own earlier runs.
func (m *Member) KnowsOtherNodes() bool {
	known := m.newestMap()
	if m.hint.holdsBack.Load() || len(m.hint.outgrownBy) > 0 {
		return true
	}
	return len(m.Peers()) > 0 || known != nil && slices.ContainsFunc(known.Members, func(other clustermap.Member) bool { return other.ID != m.id && !m.wasOnce(other.ID) })
}

// acquaintances returns every address at which a member of the past may be now.
func (m *Member) acquaintances() []string {
	addresses := slices.Concat(m.config.Join, m.hint.outgrownBy)
	if known := m.newestMap(); known != nil {
		for _, member := range known.Members {
			addresses = append(addresses, member.Address)
		}
	}
	if g := m.group.Load(); g != nil {
		addresses = slices.AppendSeq(addresses, maps.Values(g.Addresses()))
	}
	addresses = append(addresses, m.formerAddresses()...)
	for _, other := range m.gossip.Peers() {
		addresses = append(addresses, other.GetAddress())
	}
	slices.Sort(addresses)
	return slices.DeleteFunc(slices.Compact(addresses), func(address string) bool { return address == m.config.Address })
}

// recollect asks all acquaintances for newer maps, and returns the newest with their answers.
func (m *Member) recollect(ctx context.Context) (newest *clustermap.Map, answers []*peer.HelloResponse) {
	newest = m.newestMap()
	for _, g := range m.greet(ctx, m.acquaintances(), newest.Version) {
		if g.refusal != nil {
			m.complain(g.GetFrom(), g.refusal)
		} else if g.HelloResponse != nil && g.GetFrom().GetIncarnation() != uint64(m.id) {
			if answers = append(answers, g.HelloResponse); len(g.GetMap()) > 0 {
				if newer, err := newest.Update(g.GetMap()); err == nil {
					newest = newer
				}
			}
		}
	}
	return newest, answers
}

// tryToRestore greets all that a restarted node knows, and starts a new era if that is needed and safe. It is for one goroutine.
func (m *Member) tryToRestore() {
	r := &m.restoration
	newest, answers := m.recollect(m.alive)
	r.recalled.Store(newest)
	obstacle := m.obstacleTo(newest, answers)
	r.obstacle.Store(&obstacle)
	if obstacle != "" && m.isOutgrown() && !m.hint.warned {
		m.hint.warned = true
		m.config.Logger.Warn(m.hint.outgrownObstacle())
	}
	var rival, lowerRival bool
	for _, answer := range answers {
		if answer.GetForcingQuorum() {
			rival = true
			lowerRival = lowerRival || answer.GetFrom().GetIncarnation() < uint64(m.id)
		}
	}
	if obstacle != "" || lowerRival {
		r.intends.Store(false)
		return
	}
	if !r.intends.Load() {
		r.intends.Store(true)
		r.since = time.Now()
		return
	}
	if rival || m.replicator.Map() != nil || m.mayElect(answers) && time.Since(r.since) < electionLeases*newest.Lease {
		return
	}
	err := m.startEra(coordinator.ForceQuorumAfterRestart(newest, m.Identity()))
	r.forced.Store(false)
	if err != nil && m.alive.Err() == nil {
		m.config.Logger.Error("could not restart the cluster", "error", err)
	}
}

// startEra makes this node the only voter of a new era, which is later than any that it has heard of.
func (m *Member) startEra(first *clustermap.Map) error {
	for first.Era() <= m.eras.latest.Load() {
		first = coordinator.ForceQuorum(first, m.id)
	}
	if err := m.enter(first.Era(), first.Lease, first); err != nil {
		return err
	}
	m.restoration.recalled.Store(first)
	return nil
}

// mayElect reports whether this node and those that have answered are a majority of the voters, as any of them has those.
func (m *Member) mayElect(answers []*peer.HelloResponse) bool {
	answers = append(slices.Clone(answers), &peer.HelloResponse{From: m.Identity(), Voters: m.voters()})
	present := map[uint64]bool{}
	for _, answer := range answers {
		present[uint64(voterOf(answer.GetFrom()))] = true
	}
	return slices.ContainsFunc(answers, func(answer *peer.HelloResponse) bool {
		var count int
		for _, voter := range answer.GetVoters() {
			if present[voter] {
				count++
			}
		}
		return count > len(answer.GetVoters())/2
	})
}

// voters returns those that this node's Raft server knows of.
func (m *Member) voters() (ids []uint64) {
	if g := m.group.Load(); g != nil {
		for _, id := range g.Voters() {
			ids = append(ids, uint64(id))
		}
	}
	return ids
}

// obstacleTo returns "" if this node may start an era from a map.
func (m *Member) obstacleTo(newest *clustermap.Map, answers []*peer.HelloResponse) string {
	// back has the incarnations that answer or have ended, and the folders that answer.
	back := map[clustermap.NodeID]bool{}
	for _, answer := range append(answers, &peer.HelloResponse{From: m.Identity(), PreviousIncarnations: m.replicator.PreviousIncarnations()}) {
		if answer.GetLeased() {
			return "this node has found its cluster, which has not taken it in; ask a member for its status"
		}
		back[clustermap.NodeID(answer.GetFrom().GetIncarnation())] = true
		back[voterOf(answer.GetFrom())] = true
		for _, run := range answer.GetPreviousIncarnations() {
			back[clustermap.NodeID(run.GetIncarnation())] = true
		}
	}
	var missing, missingVoters []string
	var mine bool
	for _, member := range newest.Members {
		mine = mine || !member.Down && m.wasOnce(member.ID)
		if back[member.VoterID()] {
			continue
		}
		if member.Voter {
			missingVoters = append(missingVoters, member.Address)
		}
		// One that is down, and still a replica, may have come back at the last moment.
		if !member.Down || member.Durable && newest.HasPartitionsOn(member.ID) {
			missing = append(missing, member.Address)
		}
	}
	const advice = "; if they are gone for good, run `rdram accept-loss --without-quorum`"
	hasRaft := m.eras.resumed != nil || m.group.Load() != nil || m.eras.latest.Load() > newest.Era()
	switch {
	case m.restoration.forced.Load():
		return ""
	case m.isOutgrown():
		return m.hint.outgrownObstacle()
	case hasRaft && (m.mayElect(answers) || len(missingVoters) == 0):
		return "this node waits for the voters to elect a leader"
	case hasRaft:
		return "the cluster restarts once most of its voters are back; these are missing with their data folders: " + strings.Join(missingVoters, ", ") + advice
	case len(missing) > 0:
		return "the cluster restarts once these nodes are back with their data folders: " + strings.Join(missing[:min(len(missing), 16)], ", ") + advice
	case !mine:
		return "this node had left the cluster, and waits for the others to restart it"
	default:
		return ""
	}
}

// forceRestore returns once the node has a map, and those who are missing count as down.
func (m *Member) forceRestore(ctx context.Context) error {
	m.restoration.forced.Store(true)
	defer m.restoration.forced.Store(false)
	for began := time.Now(); m.replicator.Map() == nil; {
		if ctx.Err() != nil || time.Since(began) > 10*time.Second+(electionLeases+2)*m.Lease() || !m.pause(10*time.Millisecond) {
			return errors.New("the cluster did not restart; see `rdram status`")
		}
	}
	m.pause(clustermap.WithClockMargin(m.Lease()) + m.Lease()/2)
	return nil
}
