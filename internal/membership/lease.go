package membership

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/internal/base/clock"
	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

// renewalGap is the least time between two reports, however many refusals ask for one.
const renewalGap = 5 * time.Millisecond

// renew keeps the node's lease, and with it its map.
func (m *Member) renew() {
	for leased := false; m.alive.Err() == nil; {
		select {
		case <-m.removed:
			return
		default:
		}
		wait, began := m.RetryWait(20), time.Now()
		if granted := m.renewOnce(); granted && m.alone() {
			wait = m.Lease() / 3 // no election can hold the next one up
		} else if granted {
			wait = m.Lease() / 5
		}
		if now := m.replicator.LeaseLeft() > 0; now != leased {
			if leased = now; !leased {
				m.config.Logger.Warn("not serving: the lease has ended, and no quorum renews it")
			}
		}
		select {
		case <-time.After(wait):
		case <-m.renewal:
			m.pause(renewalGap - time.Since(began))
		case <-m.alive.Done():
		}
	}
}

func (m *Member) renewOnce() (granted bool) {
	// The grant is still of use late, but a leader that is frozen must not be waited for.
	ctx, cancel := context.WithTimeout(m.alive, max(m.Lease()/2, 250*time.Millisecond))
	defer cancel()
	address := m.chooseLeader(cancel)
	if address == "" {
		return false
	}
	report := &peer.Report{From: m.Identity(), Leaving: m.leaving.Load()}
	m.replicator.Report(report)
	sent := clock.Now()
	var grant *peer.Grant
	var err error
	if address == m.config.Address {
		grant, err = service{member: m}.Renew(ctx, report)
	} else {
		grant, err = call(ctx, &m.calls, address, peer.PeerClient.Renew, report)
	}
	if status.Code(err) == codes.FailedPrecondition {
		m.complain(m.Identity(), control.PlainError(err))
	}
	if err == nil && (grant.GetGranted() || len(grant.GetMap()) > 0) {
		if err = m.accept(grant, sent); err != nil && m.alive.Err() == nil {
			m.config.Logger.Error("the leader's map is of no use", "leader", address, "error", err)
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.interrupt = nil; m.leader == address && (err != nil || !grant.GetGranted()) {
		if m.leader = grant.GetLeader(); m.leader != "" && m.leader != address {
			m.RenewLeaseSoon()
		}
	}
	return err == nil && grant.GetGranted()
}

// chooseLeader returns the node to ask: the last known leader, or any that may know it.
func (m *Member) chooseLeader(interrupt context.CancelFunc) string {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.interrupt = interrupt
	if g := m.group.Load(); m.leader == "" && g != nil {
		m.leader = g.Leader()
	}
	if m.leader != "" {
		return m.leader
	}
	var candidates []string
	if current := m.newestMap(); current != nil {
		for _, member := range current.Members {
			if member.Voter && member.VoterID() != m.voter {
				candidates = append(candidates, member.Address)
			}
		}
	}
	// The voters that the map names may all be gone.
	others := slices.DeleteFunc(m.gossip.Peers(), func(other *peer.Identity) bool { return other.GetCluster() == 0 })
	if len(others) > 0 {
		candidates = append(candidates, others[rand.IntN(len(others))].GetAddress())
	}
	if len(candidates) > 0 {
		m.leader = candidates[rand.IntN(len(candidates))]
	}
	return m.leader
}

// hear notes that a node leads, and has a map of some version.
func (m *Member) hear(leader string, version uint64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if current := m.replicator.Map(); m.leader == leader && current != nil && current.Version >= version {
		return
	}
	if m.leader != leader && m.interrupt != nil {
		m.interrupt()
	}
	m.leader = leader
	m.RenewLeaseSoon()
}

// accept takes a grant's map and lease, unless they are of an earlier era than the node knows of.
func (m *Member) accept(grant *peer.Grant, sent time.Duration) (err error) {
	before := m.replicator.Map()
	next := before
	if before == nil || len(grant.GetMap()) > 0 {
		next, err = before.Update(grant.GetMap())
		if err != nil {
			return err
		}
	}
	// Only with its first map does the node belong to a cluster, and it must not found one meanwhile.
	m.cluster.CompareAndSwap(0, next.Cluster)
	if m.cluster.Load() != next.Cluster {
		return errors.New("this node belongs to another cluster")
	}
	if err := m.enter(next.Era(), next.Lease, nil); err != nil {
		return err
	}
	if err := m.acceptInEra(next.Era(), grant, sent); err != nil {
		return err
	}
	current := m.replicator.Map()
	if current == before {
		return nil
	}
	if before == nil {
		m.compare(current)
	}
	m.config.OnMapChange(current)
	parallel.Wake(m.mapChanged)
	if slices.Contains(current.Removed, m.id) {
		close(m.removed)
	}
	if before == nil || before.Era() != current.Era() {
		m.config.Store.SaveMap(current) // so that the next run knows whom to greet
		m.RenewLeaseSoon()              // to say that it can vote now
	}
	return nil
}

// compare warns of settings that the cluster has decided otherwise.
func (m *Member) compare(first *clustermap.Map) {
	c := &m.config
	if cmp.Or(c.Replicas, first.Replicas) != first.Replicas || cmp.Or(c.Partitions, len(first.Partitions)) != len(first.Partitions) || first.Lease != c.Lease {
		m.config.Logger.Warn("using the cluster's settings, not this node's",
			"replicas", first.Replicas, "partitions", len(first.Partitions), "lease", first.Lease)
	}
	if root := first.Policies.Of(""); cmp.Or(c.Mode, root.Mode()) != root.Mode() {
		m.config.Logger.Warn("using the cluster's mode, not this node's; change it with `rdram policy set`", "mode", root.Mode())
	}
}
