package cluster

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/cluster/coordinator"
	"github.com/remotedram/remotedram/internal/partition"
	"github.com/remotedram/remotedram/proto/peer"
)

// Raft keeps nothing on disk, so a quorum ends for good when most voters restart. Each data folder has
// the newest map under which its node stored a write. So once every member that was up is back, or never
// left, the newest of their maps is right for every acknowledged write, and a new quorum starts from that.

// restoration is the state of a restarted node that has no map yet.
type restoration struct {
	// recalled is the newest map that it knows of. It is nil for a node with no past.
	recalled atomic.Pointer[partition.Map]
	// intends is set before the last look at the others. Of two that both mean to restore, one so sees the other.
	intends atomic.Bool
	// refounding is the same for a node that has a map, and counts an operator's orders.
	refounding atomic.Int32
	// forced waits for nobody.
	forced atomic.Bool
	// obstacle says what it waits for.
	obstacle atomic.Pointer[string]
	// since is when it first found that it could.
	since time.Time
}

// Obstacle says why a restarted node has no map yet. It is empty for any other.
func (m *Member) Obstacle() string {
	if text := m.restoration.obstacle.Load(); text != nil {
		return *text
	}
	return ""
}

func (m *Member) wasOnce(id partition.NodeID) bool {
	return slices.ContainsFunc(m.Past(), func(run *peer.Run) bool { return run.GetIncarnation() == uint64(id) })
}

// newestMap returns the node's map; or else the one that it recalls, or has just started an era with; or nil.
func (m *Member) newestMap() *partition.Map {
	recalled := m.restoration.recalled.Load()
	if current := m.Map(); current != nil && (recalled == nil || current.Version >= recalled.Version || recalled.Era() != m.group.Load().Era) {
		return current
	}
	return recalled
}

// HasCompany reports whether the node knows of any other, but for its own earlier runs.
func (m *Member) HasCompany() bool {
	known := m.newestMap()
	return len(m.Peers()) > 0 || known != nil && slices.ContainsFunc(known.Members, func(other partition.Member) bool { return other.ID != m.id && !m.wasOnce(other.ID) })
}

// acquaintances returns every address at which a member of the past may be now.
func (m *Member) acquaintances() []string {
	addresses := slices.Clone(m.config.Join)
	if known := m.newestMap(); known != nil {
		for _, member := range known.Members {
			addresses = append(addresses, member.Address)
		}
	}
	for _, other := range m.gossip.Peers() {
		addresses = append(addresses, other.GetAddress())
	}
	slices.Sort(addresses)
	return slices.DeleteFunc(slices.Compact(addresses), func(address string) bool { return address == m.config.Address })
}

// recollect asks all acquaintances for newer maps, and returns the newest with their answers.
func (m *Member) recollect(ctx context.Context) (newest *partition.Map, answers []*peer.HelloResponse) {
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

// tryToRestore starts a new quorum, if the old one is gone and that is safe. It is for one goroutine.
func (m *Member) tryToRestore() {
	r := &m.restoration
	newest, answers := m.recollect(m.alive)
	r.recalled.Store(newest)
	obstacle, survivors := m.obstacleTo(newest, answers)
	var rival, lowerRival bool
	for _, answer := range answers {
		rival, lowerRival = rival || answer.GetRestoring(), lowerRival || answer.GetRestoring() && answer.GetFrom().GetIncarnation() < uint64(m.id)
	}
	if r.obstacle.Store(&obstacle); obstacle != "" || lowerRival {
		r.intends.Store(false)
		return
	} else if !r.intends.Swap(true) {
		r.since = time.Now()
		return
	}
	// Survivors get time to show a quorum, should they have one after all.
	if rival || survivors && time.Since(r.since) < newest.Lease {
		return
	}
	first := coordinator.Restore(newest, m.identity())
	if err := m.startEra(m.alive, first); err != nil && m.alive.Err() == nil {
		m.config.Logger.Error("could not restart the cluster", "error", err)
	}
}

// startEra has the disk keep its first map before anybody sees it, so that no era is started twice.
func (m *Member) startEra(ctx context.Context, first *partition.Map) error {
	m.config.Store.KeepMap(first)
	if err := m.config.Store.Flush(ctx); err != nil {
		return err
	}
	m.restoration.recalled.Store(first)
	return m.enter(first, first)
}

// obstacleTo returns "" if this node may start a quorum from a map. It also reports whether any member of that is still running.
func (m *Member) obstacleTo(newest *partition.Map, answers []*peer.HelloResponse) (obstacle string, survivors bool) {
	running, ended := map[uint64]bool{}, map[uint64]bool{}
	var quorums [][]uint64
	for _, answer := range append(answers, &peer.HelloResponse{Past: m.Past()}) {
		if running[answer.GetFrom().GetIncarnation()] = true; answer.GetLeased() {
			return "this node has found its cluster, which has not taken it in; ask a member for its status", true
		} else if len(answer.GetVoters()) > 0 {
			quorums = append(quorums, answer.GetVoters())
		}
		for _, run := range answer.GetPast() {
			ended[run.GetIncarnation()] = true
		}
	}
	var missing []string
	var voters []uint64
	var mine bool
	for _, member := range newest.Members {
		id := uint64(member.ID)
		// One that is down, and still a replica, may have come back at the last moment.
		if !running[id] && !ended[id] && (!member.Down || member.Durable && newest.Holds(member.ID)) {
			missing = append(missing, member.Address)
		}
		if member.Voter {
			voters = append(voters, id)
		}
		survivors, mine = survivors || running[id], mine || !member.Down && m.wasOnce(member.ID)
	}
	// The map's word on who votes may lag behind Raft's.
	if quorums == nil {
		quorums = [][]uint64{voters}
	}
	mayElect := func(voters []uint64) bool {
		return len(slices.DeleteFunc(slices.Clone(voters), func(id uint64) bool { return ended[id] })) > len(voters)/2
	}
	const advice = "; if they are gone for good, run `rdram accept-loss --without-quorum`"
	switch {
	case m.restoration.forced.Load():
		return "", survivors
	case len(missing) > 0:
		return "the cluster restarts once these nodes are back with their data folders: " + strings.Join(missing[:min(len(missing), 16)], ", ") + advice, survivors
	case slices.ContainsFunc(quorums, mayElect):
		return "most voters may still be running, but those that answer have no leader" + advice, survivors
	case !mine:
		return "this node had left the cluster, and waits for the others to restart it", survivors
	}
	return "", survivors
}

// forceRestore returns once the node has a map, and those who are missing count as down.
func (m *Member) forceRestore(ctx context.Context) error {
	m.restoration.forced.Store(true)
	defer m.restoration.forced.Store(false)
	for began := time.Now(); m.Map() == nil; {
		if ctx.Err() != nil || time.Since(began) > 10*time.Second+2*m.Lease() || !m.pause(10*time.Millisecond) {
			return errors.New("the cluster did not restart; see `rdram status`")
		}
	}
	m.pause(partition.WaitOut(m.Lease()) + m.Lease()/2)
	return nil
}
