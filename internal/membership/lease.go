package membership

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/internal/base/clock"
	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

// renewalGap is the least time between two reports, however often a renewal is asked for.
const renewalGap = 5 * time.Millisecond

// renewer keeps this node's own lease, and with it the node's map. Only its goroutine sends reports and takes grants.
type renewer struct {
	self     *localNode
	leader   *leaderTracker
	eras     *eraManager
	refusals *refusalLog
	// local answers the reports when this node is the leader, with no network in between.
	local peer.PeerServer
	// leaving makes the reports ask the leader to take the node's partitions away.
	leaving atomic.Bool
}

// run renews the lease until the node is removed or the member is stopped.
func (r *renewer) run() {
	self := r.self
	hadLease := false
	for !self.stopped() && !r.isRemoved() {
		wait, began := self.retryWait(20), time.Now()
		granted := r.renew()
		if granted && self.isAlone() {
			wait = self.leaseLength() / 3 // no election can delay the next renewal
		} else if granted {
			wait = self.leaseLength() / 5
		}
		hasLease := self.hasLease()
		if hadLease && !hasLease {
			self.Logger.Warn("not serving: the lease has ended, and no quorum renews it")
		}
		hadLease = hasLease
		if woken := retry.SleepUnless(self.ctx, wait, r.leader.renewNow); woken {
			self.sleep(renewalGap - time.Since(began))
		}
	}
}

// isRemoved reports whether the node's map has taken it out of the cluster.
func (r *renewer) isRemoved() bool {
	current := r.self.Replicator.Map()
	return current != nil && slices.Contains(current.Removed, r.self.ID)
}

// renew sends one report to the node that is believed to lead, and applies the answer.
func (r *renewer) renew() (granted bool) {
	self := r.self
	// A late grant is still of use, but a frozen leader must not use up the lease.
	timeout := max(self.leaseLength()/2, 250*time.Millisecond)
	ctx, cancel := context.WithTimeout(self.ctx, timeout)
	defer cancel()
	address := r.leader.beginRenewal(r.eras.group.Load(), cancel)
	if address == "" {
		return false
	}
	report := &peer.Report{From: self.identity(), Leaving: r.leaving.Load()}
	self.Replicator.Report(report)
	// The lease runs from here, which is surely before the leader starts to count it.
	sent := clock.Now()
	var grant *peer.Grant
	var err error
	if address == self.Address {
		grant, err = r.local.Renew(ctx, report)
	} else {
		grant, err = call(ctx, self, address, timeout, peer.PeerClient.Renew, report)
	}
	if status.Code(err) == codes.FailedPrecondition {
		r.refusals.add(self, self.identity(), control.PlainError(err))
	}
	// An answer without a lease can still have a map, such as the one that removes this node.
	if err == nil && (grant.GetGranted() || len(grant.GetMap()) > 0) {
		err = r.apply(grant, sent)
		self.logFailure(err, "the leader's map is of no use", "leader", address)
	}
	granted = err == nil && grant.GetGranted()
	r.leader.endRenewal(address, granted, grant.GetLeader())
	return granted
}

// apply takes a grant's map and lease, unless the node knows of a later era than theirs.
func (r *renewer) apply(grant *peer.Grant, sent time.Duration) (err error) {
	self, before := r.self, r.self.Replicator.Map()
	next := before
	if before == nil || len(grant.GetMap()) > 0 {
		next, err = before.Update(grant.GetMap())
		if err != nil {
			return err
		}
	}
	// A node joins a cluster with its first map. This races with greeter.claimBootstrap, and only one of them wins.
	self.cluster.CompareAndSwap(0, next.Cluster)
	if self.cluster.Load() != next.Cluster {
		return errors.New("this node belongs to another cluster")
	}
	// The Raft server starts first, since the leader may make a node a voter as soon as it reports a map of the era.
	if err := r.eras.enter(next.Era(), next.Lease, nil); err != nil {
		return err
	}
	if err := r.eras.applyGrant(next.Era(), grant, sent); err != nil {
		return err
	}
	current := self.Replicator.Map()
	if current == before {
		return nil
	}
	if before == nil {
		warnOfIgnoredSettings(&self.Config, current)
	}
	self.OnMapChange(current)
	parallel.Wake(self.mapChanged)
	if r.isRemoved() {
		close(self.removed) // only once, since run ends now
	}
	if before == nil || before.Era() != current.Era() {
		self.Store.SaveMap(current) // so that the node knows whom to greet after a restart
		r.leader.renewSoon()        // to tell the leader that the node can vote now
	} else if before.Protocol != current.Protocol {
		self.Store.SaveMap(current) // so that a restart knows which releases may use the folder
	}
	return nil
}

// warnOfIgnoredSettings logs if the node was started with other settings than the cluster that it has joined has.
func warnOfIgnoredSettings(c *Config, first *clustermap.Map) {
	replicas, partitions := first.Replicas, len(first.Partitions)
	if cmp.Or(c.Replicas, replicas) != replicas || cmp.Or(c.Partitions, partitions) != partitions || c.Lease != first.Lease {
		c.Logger.Warn("using the cluster's settings, not this node's", "replicas", replicas, "partitions", partitions, "lease", first.Lease)
	}
	if root := first.Policies.Of(""); cmp.Or(c.Mode, root.Mode()) != root.Mode() {
		c.Logger.Warn("using the cluster's mode, not this node's; change it with `rdram policy set`", "mode", root.Mode())
	}
}
