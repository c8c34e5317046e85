package membership

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/membership/coordinator"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto"
	"github.com/remotedram/remotedram/proto/peer"
)

// A restarted node runs the Raft server that its data folder has, and a majority of those elects a leader with no help
// from this file. In two cases there is no such majority, and one node forces a quorum instead. It starts a new era
// from the newest map that it can find, as the only voter.
//
//   - An operator says that most voters are gone for good, with `rdram accept-loss --without-quorum`.
//   - The folders are of format 1, which has no Raft state. Each has the newest map under which its node stored a
//     write. So once every member that was up is back, the newest of their maps is right for every acknowledged write.
//
// Two nodes should not do so at once. So a node first shows its intent in its answers to hellos, and only then takes a
// last look at the others. Of two that both mean to force a quorum, at least one therefore sees the other. If two eras
// start all the same, across a network cut, the later one fences the other when they meet.
//
// A node that has a map forces the quorum in the operator's call (forceAsMember). A restarted node that has none does
// it in discovery's goroutine (stepAfterRestart), and the operator's call only waits for that (forceAfterRestart).

// electionLeases is for how many leases a forced quorum waits, if a majority is present and may elect a leader after all.
const electionLeases = 3

// quorumForcer decides when this node forces a quorum.
type quorumForcer struct {
	self      *localNode
	peersFile *peersFile
	eras      *eraManager
	greeter   *greeter

	// intends is the intent of a restarted node. intendsSince is when it was set, and is for discovery's goroutine alone.
	intends      atomic.Bool
	intendsSince time.Time
	// commanded is set from an operator's command to a restarted node until the era has started. The node then waits for
	// no missing node.
	commanded atomic.Bool
	// memberCalls is the intent of a node that has a map. It counts the calls of forceAsMember that are under way.
	memberCalls atomic.Int32
}

// describe adds to the answer to a hello what another node must know before it forces a quorum. That node has the map
// of version theirs.
//
// It needs no lock. Each node sets its intent before it asks the others for theirs, and the atomics keep that order.
func (q *quorumForcer) describe(response *peer.HelloResponse, theirs uint64) {
	// The intent is read before the lease, so that a node that has just forced a quorum shows one or the other.
	response.ForcingQuorum = q.intends.Load() && q.self.Replicator.Map() == nil || q.memberCalls.Load() > 0
	response.Voters = q.eras.voters()
	response.PreviousIncarnations, response.Leased = q.self.Replicator.PreviousIncarnations(), q.self.hasLease()
	if known := q.self.newestMap(); known != nil && known.Version > theirs && !response.GetLeased() {
		response.Map = known.Encode(0)
	}
}

// survey greets all known addresses. It returns the other nodes' answers, and the newest map that any node has.
func (q *quorumForcer) survey(ctx context.Context) (newest *clustermap.Map, answers []*peer.HelloResponse) {
	newest = q.self.newestMap()
	for _, reply := range q.greeter.greet(ctx, q.eras.knownAddresses(), newest.Version) {
		if reply.refusal != nil {
			q.greeter.refusals.add(q.self, reply.GetFrom(), reply.refusal)
		} else if reply.HelloResponse != nil && reply.GetFrom().GetIncarnation() != uint64(q.self.ID) {
			answers = append(answers, reply.HelloResponse)
			newest = newerMap(newest, reply.GetMap())
		}
	}
	return newest, answers
}

// newerMap returns the encoded map if it is valid and newer than known, and otherwise known.
func newerMap(known *clustermap.Map, encoded []byte) *clustermap.Map {
	if newer, err := known.Update(encoded); err == nil {
		return newer
	}
	return known
}

// stepAfterRestart greets all that a restarted node knows, and forces a quorum if that is needed and safe. Discovery
// calls it again and again, until the node has a map.
func (q *quorumForcer) stepAfterRestart() {
	self := q.self
	newest, answers := q.survey(self.ctx)
	self.recoveredMap.Store(newest)
	reason := q.waitReason(newest, answers)
	self.waitReason.Store(reason)
	if reason != "" && q.hasStaleFolder() {
		q.peersFile.warnOnce(q.peersFile.staleFolderReason())
	}
	// Of two nodes with the same intent, the higher withdraws, and the lower waits until it has.
	yields := slices.ContainsFunc(answers, func(answer *peer.HelloResponse) bool {
		return answer.GetForcingQuorum() && answer.GetFrom().GetIncarnation() < uint64(self.ID)
	})
	switch {
	case reason != "" || yields:
		q.intends.Store(false)
	case !q.intends.Load():
		// The next step is the last look at the others.
		q.intends.Store(true)
		q.intendsSince = time.Now()
	case slices.ContainsFunc(answers, (*peer.HelloResponse).GetForcingQuorum) || self.Replicator.Map() != nil:
		// A higher node has yet to withdraw, or a leader has turned up.
	case !q.majorityPresent(answers) || time.Since(q.intendsSince) >= electionLeases*newest.Lease:
		err := q.startEra(coordinator.ForceQuorumAfterRestart(newest, self.identity()))
		q.commanded.Store(false)
		self.logFailure(err, "could not restart the cluster")
	}
}

// waitReason says why a restarted node must not force a quorum from the map newest. It returns "" if the node may.
func (q *quorumForcer) waitReason(newest *clustermap.Map, answers []*peer.HelloResponse) string {
	self := q.self
	// present has the nodes that have answered, under their incarnations, previous incarnations and voter IDs.
	present := map[clustermap.NodeID]bool{}
	own := &peer.HelloResponse{From: self.identity(), PreviousIncarnations: self.Replicator.PreviousIncarnations()}
	for _, answer := range append(answers, own) {
		if answer.GetLeased() {
			return "this node has found its cluster, which has not taken it in; ask a member for its status"
		}
		present[clustermap.NodeID(answer.GetFrom().GetIncarnation())] = true
		present[voterIDOf(answer.GetFrom())] = true
		for _, previous := range answer.GetPreviousIncarnations() {
			present[clustermap.NodeID(previous.GetIncarnation())] = true
		}
	}
	missingVoters := addressesOf(newest.MembersWhere(func(m *clustermap.Member) bool { return m.Voter && !present[m.VoterID()] }))
	missing := addressesOf(newest.MembersWhere(func(m *clustermap.Member) bool {
		// A member that is down, and still a replica, may have come back at the last moment.
		return !present[m.VoterID()] && (!m.Down || m.Durable && newest.HasPartitionsOn(m.ID))
	}))
	const advice = "; if they are gone for good, run `rdram accept-loss --without-quorum`"
	// If the cluster has had Raft state on its disks, its voters can elect a leader, and only an operator may force one.
	// A later era that this node has only heard of shows that too.
	hasRaft := q.eras.stored != nil || q.eras.group.Load() != nil || self.era.Load() > newest.Era()
	switch {
	case q.commanded.Load():
		return ""
	case q.hasStaleFolder():
		return q.peersFile.staleFolderReason()
	case hasRaft && (q.majorityPresent(answers) || len(missingVoters) == 0):
		return "this node waits for the voters to elect a leader"
	case hasRaft:
		return "the cluster restarts once most of its voters are back; these are missing with their data folders: " +
			strings.Join(missingVoters, ", ") + advice
	case len(missing) > 0:
		return "the cluster restarts once these nodes are back with their data folders: " +
			strings.Join(missing[:min(len(missing), 16)], ", ") + advice
	case !slices.ContainsFunc(newest.UpMembers(), func(m clustermap.Member) bool { return self.wasIncarnation(m.ID) }):
		return "this node had left the cluster, and waits for the others to restart it"
	default:
		return ""
	}
}

// hasStaleFolder reports whether the data folder would have this node start the cluster alone, although the peers file
// shows that the cluster has gained voters since.
func (q *quorumForcer) hasStaleFolder() bool {
	if g := q.eras.group.Load(); g != nil {
		return g.ElectionDeferred()
	}
	return q.eras.stored == nil && len(q.peersFile.newerPeers) > 0
}

// majorityPresent reports whether this node and those that have answered are a majority of the voters. Their Raft
// servers may disagree on who the voters are, and the list of any one counts.
func (q *quorumForcer) majorityPresent(answers []*peer.HelloResponse) bool {
	answers = append(slices.Clone(answers), &peer.HelloResponse{From: q.self.identity(), Voters: q.eras.voters()})
	present := map[uint64]bool{}
	for _, answer := range answers {
		present[uint64(voterIDOf(answer.GetFrom()))] = true
	}
	return slices.ContainsFunc(answers, func(answer *peer.HelloResponse) bool {
		presentVoters := slices.DeleteFunc(slices.Clone(answer.GetVoters()), func(id uint64) bool { return !present[id] })
		return len(presentVoters) > len(answer.GetVoters())/2
	})
}

// forceAfterRestart lets stepAfterRestart go ahead without the missing nodes. It returns once the node has a map, and
// the missing nodes count as down.
func (q *quorumForcer) forceAfterRestart(ctx context.Context) error {
	q.commanded.Store(true)
	defer q.commanded.Store(false)
	timeout := 10*time.Second + (electionLeases+2)*q.self.leaseLength()
	restarted := q.poll(ctx, timeout, 10*time.Millisecond, func() bool { return q.self.Replicator.Map() != nil })
	if !restarted {
		return errors.New("the cluster did not restart; see `rdram status`")
	}
	q.waitOutLeases(q.self.leaseLength())
	return nil
}

// forceAsMember forces a quorum on a node that has a map, and returns once the missing nodes count as down. It does
// nothing if the cluster turns out to have a quorum.
//
// Only the surviving member with the lowest ID may force one, so that two commands make one quorum. Any other member
// returns the address to which the command must go.
func (q *quorumForcer) forceAsMember(ctx context.Context) (redirect string, err error) {
	self, own := q.self, q.self.Replicator.Map()
	members := make([]*proto.MapResponse, len(own.Members))
	parallel.Each(len(members), func(i int) {
		ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
		defer cancel()
		members[i], _ = control.Call(ctx, own.Members[i].Address, proto.NodeClient.Map, control.NewMapRequest(0, 0))
	})
	q.memberCalls.Add(1)
	defer q.memberCalls.Add(-1)
	// Restarted nodes are not members, but may have a newer map in their data folders.
	newest, answers := q.survey(ctx)
	for i, response := range members {
		// This also skips a member that has not answered, whose response is nil.
		if response.GetCluster() != own.Cluster {
			continue
		}
		if response.GetLeased() {
			return "", nil
		}
		newest = newerMap(newest, response.GetMap())
		if member := own.Members[i]; redirect == "" && member.ID < self.ID && uint64(member.ID) == response.GetIncarnation() {
			redirect = member.Address
		}
	}
	switch {
	case redirect != "":
		return redirect, nil
	case newest.Member(self.ID) == nil:
		return "", errors.New("the lowest surviving node was removed from the cluster; stop it and try again")
	case slices.ContainsFunc(answers, func(a *peer.HelloResponse) bool { return a.GetForcingQuorum() || a.GetLeased() }):
		return "", errors.New("another node is starting a quorum; see `rdram status`")
	}
	timeout := electionLeases * own.Lease
	elected := q.majorityPresent(answers) && q.poll(ctx, timeout, timeout/100, self.hasLease)
	if elected {
		return "", nil
	}
	if err := ctx.Err(); err != nil {
		return "", err
	}
	self.Logger.Warn("starting a new quorum, as an operator has asked")
	if err := q.startEra(coordinator.ForceQuorum(newest, self.ID)); err != nil {
		return "", err
	}
	q.waitOutLeases(own.Lease)
	return "", nil
}

// startEra makes this node the only voter of a new era, which is later than any that it has heard of.
func (q *quorumForcer) startEra(first *clustermap.Map) error {
	// The node may have heard of an era of which it has no map. Each pass adds at least one to the era of first.
	for first.Era() <= q.self.era.Load() {
		first = coordinator.ForceQuorum(first, q.self.ID)
	}
	err := q.eras.enter(first.Era(), first.Lease, first)
	if err == nil {
		q.self.recoveredMap.Store(first)
	}
	return err
}

// waitOutLeases gives a new era's leader the time to mark the missing nodes down.
func (q *quorumForcer) waitOutLeases(lease time.Duration) {
	q.self.sleep(clustermap.WithClockMargin(lease) + lease/2)
}

// poll reports whether done becomes true within the timeout, and before ctx ends or the member is stopped.
func (q *quorumForcer) poll(ctx context.Context, timeout, interval time.Duration, done func() bool) bool {
	for began := time.Now(); !done(); {
		if ctx.Err() != nil || q.self.stopped() || time.Since(began) > timeout {
			return false
		}
		q.self.sleep(interval)
	}
	return true
}
