package membership

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"

	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/membership/consensus"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

// leaderTracker knows which node to ask for a lease. It may be wrong: a node that does not lead says so, and names the
// leader if it can.
type leaderTracker struct {
	self *localNode
	// renewNow wakes the renewer.
	renewNow chan struct{}

	// mu guards address and interrupt.
	mu sync.Mutex
	// address is where the leader is believed to be, or "".
	address string
	// interrupt cancels the renewal that is under way. It is nil between renewals.
	interrupt context.CancelFunc
}

func (t *leaderTracker) renewSoon() { parallel.Wake(t.renewNow) }

// beginRenewal returns the address to ask for a lease, or "". That is the last known leader, or else a random node
// that may know it. interrupt is called if another leader turns up before endRenewal. g may be nil.
func (t *leaderTracker) beginRenewal(g *consensus.Group, interrupt context.CancelFunc) string {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.interrupt = interrupt
	if t.address == "" && g != nil {
		t.address = g.Leader()
	}
	if t.address != "" {
		return t.address
	}
	isOtherVoter := func(member *clustermap.Member) bool { return member.Voter && member.VoterID() != t.self.voterID }
	candidates := addressesOf(t.self.newestMap().MembersWhere(isOtherVoter))
	// The voters that the map names may all be gone.
	others := slices.DeleteFunc(t.self.gossip.Peers(), func(other *peer.Identity) bool { return other.GetCluster() == 0 })
	if len(others) > 0 {
		candidates = append(candidates, others[rand.IntN(len(others))].GetAddress())
	}
	if len(candidates) > 0 {
		t.address = candidates[rand.IntN(len(candidates))]
	}
	return t.address
}

// endRenewal records the outcome of asking a node. After a failure the next renewal goes to redirect, which may be "",
// unless a leader has announced itself in the meantime.
func (t *leaderTracker) endRenewal(asked string, granted bool, redirect string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.interrupt = nil
	if granted || t.address != asked {
		return
	}
	t.address = redirect
	if redirect != "" && redirect != asked {
		t.renewSoon()
	}
}

// observe records that the node at address leads and has a map of that version. If either is news, the lease is
// renewed at once, which also fetches the map.
func (t *leaderTracker) observe(address string, version uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if current := t.self.Replicator.Map(); t.address == address && current != nil && current.Version >= version {
		return
	}
	if t.address != address && t.interrupt != nil {
		t.interrupt()
	}
	t.address = address
	t.renewSoon()
}

// suggest offers the address of some member of a cluster, which is asked if there is no better one.
func (t *leaderTracker) suggest(address string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.address == "" {
		t.address = address
		t.renewSoon()
	}
}

// known returns the leader's address if Raft or a recent lease vouches for it, and "" rather than a guess. g may be nil.
func (t *leaderTracker) known(g *consensus.Group) string {
	if g != nil && g.Leader() != "" {
		return g.Leader()
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.self.Replicator.LeaseLeft() > t.self.leaseLength()/2 {
		return t.address
	}
	return ""
}
