package simulation

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/membership/coordinator"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/replication"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/internal/store/memtable"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto/peer"
)

const lease = time.Second

var ctx = context.Background()

// cluster is the nodes, and what the voters keep: Raft's log and term, and how far each data folder has come.
type cluster struct {
	*scheduler
	nodes           []*node
	committed       *clustermap.Map
	leader          *node
	term            int
	reportedChanges map[clustermap.NodeID]uint64
	// adminCommand waits for a leader to carry it out.
	adminCommand func(*coordinator.Coordinator, *clustermap.Draft) error
	// complaints are all that have been sent.
	complaints []complaint

	memory     int
	durability store.Durability
	// copied counts the bytes that learners have cost.
	copied int64
	rounds roundCounts
	oracle
	cache        cacheOracle
	secondFaults secondFaults
}

// node is one incarnation of a node. It is the [replication.Env] of its Replicator.
type node struct {
	*host
	*replication.Replicator
	cluster *cluster
	id      clustermap.NodeID
	table   *memtable.Table
	store   *fakeStore
	// snapshots are earlier states of its folder.
	snapshots   []*folder
	restartedAs *node
	address     string
	leaving     bool
	// lostData means that its keys were not left as it had them: they are gone, rolled back, or taken by a power cut.
	lostData        bool
	renewal, losses signal
	inbox           []*leaseRequest
	// The node has no room for unreplicated values until fullUntil.
	fullUntil time.Duration
}

// complaint is a report in which a primary asks to have backups dropped.
type complaint struct {
	report *peer.Report
	sent   time.Duration
}

// isPending reports whether a complaint may yet reach a leader, and be acted on.
func (c *cluster) isPending(a complaint) bool {
	concerned := func(p clustermap.Partition) bool {
		isNamed := func(id uint64) bool { return p.Has(clustermap.NodeID(id)) }
		return uint64(p.Primary()) == a.report.GetFrom().GetIncarnation() && p.ChangedVersion <= a.report.GetVersion() && slices.ContainsFunc(a.report.GetFailingBackups(), isNamed)
	}
	return c.now < a.sent+longestDelay+lease && slices.ContainsFunc(c.committed.Partitions, concerned)
}

// leaseRequest is a report that waits for the leader's next step.
type leaseRequest struct {
	report *peer.Report
	grant  *peer.Grant
	done   signal
}

// addNode starts a node and its background tasks on a data folder, which may be nil.
func (c *cluster) addNode(address string, f *folder) *node {
	n := &node{host: c.newHost(), cluster: c, id: clustermap.NodeID(len(c.nodes) + 1), address: address}
	n.store = newStore(n.host, c.memory, f, c.durability)
	n.table, n.store.onValue = n.store.table, c.noteValue
	n.store.onEviction = func(g kvstore.Generation) { c.cache.evicted[g] = true }
	var recovered store.Recovered
	if f != nil {
		recovered = f.open(n.id)
	}
	for _, generation := range recovered.Unsaved {
		c.cache.unsaved[generation] = true
	}
	n.Replicator, c.nodes = replication.New(n.id, n.store, recovered, n), append(c.nodes, n)
	c.trace("node %d starts after %+v, with %d changes and %d unsaved keys", n.id, recovered.Incarnations, recovered.Changes, len(recovered.Unsaved))
	n.start(n.renew)
	n.start(n.recoverLostKeys)
	n.repeat(lease/5, func() { n.Roles.Update(ctx) })
	n.repeat(lease/2, func() {
		_ = n.store.CountKeys(ctx)
		n.dawdle()
		if n.StaleCopies.Drop(ctx) {
			c.recovering(dropping, n)
		}
	})
	n.repeat(lease/4, func() {
		n.Backfiller.Run(ctx, func(_ int, bytes int64) {
			c.copied += bytes
			n.wait(n.between(0, 30*time.Millisecond))
		})
	})
	n.repeat(lease/4, func() {
		n.Unreplicated.Run(ctx, func(int, int64) { n.wait(n.between(0, 30*time.Millisecond)) })
	})
	n.repeat(4*lease, n.scrub)
	return n
}

func (n *node) repeat(rest time.Duration, task func()) {
	n.start(func() {
		for {
			task()
			n.wait(n.between(0, rest))
		}
	})
}

func (n *node) recoverLostKeys() {
	for {
		rest := lease
		if _, unanswered := n.LostKeys.Recover(ctx); unanswered {
			rest = lease / 10
		}
		n.losses.await(n.host, rest)
	}
}

func (n *node) scrub() {
	for _, key := range slices.Sorted(maps.Keys(n.store.damaged)) {
		n.LostKeys.FoundDamage(ctx, key, n.store.damaged[key])
	}
}

func (n *node) identity() *peer.Identity {
	identity := &peer.Identity{Incarnation: uint64(n.id), Address: n.address, Capacity: uint64(1+n.id%3) << 20}
	identity.ProtocolMin, identity.ProtocolMax = uint32(compat.Min), uint32(compat.Max)
	if f := n.store.folder; f != nil {
		identity.Durable, identity.Folder = true, f.id
	}
	return identity
}

// renew sends reports to the leader for as long as the node lives.
func (n *node) renew() {
	for {
		report, sent, leader := &peer.Report{From: n.identity(), Leaving: n.leaving}, n.Now(), n.cluster.leader
		n.Report(report)
		if len(report.GetFailingBackups()) > 0 {
			n.cluster.trace("node %d complains of %d", n.id, report.GetFailingBackups())
			n.cluster.complaints = append(n.cluster.complaints, complaint{report, n.now})
		}
		// Every grant is taken, however late.
		n.send(leader.host, true, func() {
			if grant := leader.grant(report); grant != nil {
				leader.send(n.host, true, func() { n.accept(grant, sent) })
			}
		})
		n.wait(10 * time.Millisecond)
		n.renewal.await(n.host, lease/5)
	}
}

// accept applies a grant. A node that the map has removed stops cleanly.
func (n *node) accept(grant *peer.Grant, sent time.Duration) {
	if err := n.ApplyGrant(grant, sent); err != nil {
		panic(err)
	}
	if !slices.Contains(n.Map().Removed, n.id) {
		return
	}
	n.dead = true
	if n.store.folder != nil {
		n.store.commit(len(n.store.queue))
		n.store.markClean()
	}
	if n == n.cluster.leader {
		n.cluster.elect(n.cluster.anyNode())
	}
}

// grant runs on the leader. It returns nil if no step has answered the report in time.
func (n *node) grant(report *peer.Report) *peer.Grant {
	p := &leaseRequest{report: report}
	n.inbox = append(n.inbox, p)
	p.done.await(n.host, lease)
	return p.grant
}

// elect starts a term. The last leader goes on until a commit of its own fails.
func (c *cluster) elect(n *node) {
	c.term++
	c.leader = n
	term := c.term
	n.start(func() {
		lead := coordinator.New(n.Now(), c.reportedChanges)
		for leads := true; leads; {
			leads = n.lead(lead, term)
		}
	})
}

// lead runs one step, and reports whether the node still leads.
func (n *node) lead(lead *coordinator.Coordinator, term int) bool {
	c := n.cluster
	n.wait(lease / 20)
	requests, base := n.inbox, c.committed
	n.inbox = nil
	var reports []*peer.Report
	for _, p := range requests {
		reports = append(reports, p.report)
	}
	d := base.Draft()
	applied := c.adminCommand != nil && !errors.Is(c.adminCommand(lead, d), coordinator.ErrTooSoon)
	lead.Step(d, n.Now(), reports)
	n.wait(n.between(0, 5*time.Millisecond))
	if c.term != term {
		return false
	}
	if applied {
		c.adminCommand = nil
	}
	if d.Changed() {
		next, err := base.Update(d.Encode(base.Version))
		if err != nil {
			panic(err)
		}
		c.committed = next
		c.traceMap(base, next)
		c.noteMap()
		c.notePrimaries(base, next)
	}
	next := c.committed
	for _, report := range reports {
		if id := clustermap.NodeID(report.GetFrom().GetIncarnation()); lead.Grants(next, report) {
			c.reportedChanges[id] = max(c.reportedChanges[id], report.GetSavedChanges())
		}
	}
	n.wait(n.between(0, 5*time.Millisecond))
	for _, p := range requests {
		p.grant = &peer.Grant{Granted: lead.Grants(next, p.report), ReplicasFit: lead.ReplicasFit()}
		if p.report.GetVersion() < next.Version {
			p.grant.Map = next.Encode(p.report.GetVersion())
		}
		p.done.raise(n.host)
		previous := p.report.GetPreviousIncarnations()
		if len(previous) > 0 && next.Member(clustermap.NodeID(previous[len(previous)-1].GetIncarnation())) != nil {
			c.recovering(restarting, c.nodes[p.report.GetFrom().GetIncarnation()-1], n)
		}
	}
	return true
}

func (n *node) Sleep(_ context.Context, d time.Duration) { n.wait(d) }
func (n *node) Clock() time.Time                         { return time.UnixMilli(1).Add(n.Now()) }
func (n *node) NewBackoff(first, limit time.Duration) retry.Backoff {
	backoff := retry.NewBackoff(first, limit)
	backoff.RandomizationFactor = 0 // so that a seed repeats
	return backoff
}

func (n *node) NewLock() replication.Lock { return &lock{host: n.host} }
func (n *node) RenewLeaseSoon()           { n.renewal.raise(n.host) }
func (n *node) EvictBlocksSoon()          {}
func (n *node) RecoverKeysSoon()          { n.losses.raise(n.host) }

// call runs a method on another node, as a part of some kind of recovery.
func call[T any](n *node, id uint64, kind recovery, method func(to *node) (T, error)) (T, error) {
	type result struct {
		response T
		err      error
	}
	to := n.cluster.nodes[id-1]
	n.cluster.recovering(kind, n, to)
	r, answered := ask(n.host, to.host, lease/2, true, func() (r result) {
		r.response, r.err = method(to)
		return r
	})
	if !answered {
		r.err = replication.ErrNoAnswer
	}
	return r.response, r.err
}

func (n *node) Claim(_ context.Context, request *peer.ClaimRequest) (*peer.ClaimResponse, error) {
	kind := takingOver
	if len(request.GetClaims()) > 0 && request.GetClaims()[0].GetTarget().GetLearnerSince() != 0 {
		kind = backfilling
	}
	return call(n, request.GetTo(), kind, func(to *node) (*peer.ClaimResponse, error) { return to.Follower.HandleClaim(ctx, request) })
}

func (n *node) Compare(_ context.Context, request *peer.CompareRequest) (*peer.CompareResponse, error) {
	return call(n, request.GetTo(), backfilling, func(to *node) (*peer.CompareResponse, error) { return to.Follower.HandleCompare(ctx, request) })
}

func (n *node) FinishBackfill(_ context.Context, request *peer.FinishBackfillRequest) (*peer.FinishBackfillResponse, error) {
	return call(n, request.GetTo(), backfilling, func(to *node) (*peer.FinishBackfillResponse, error) {
		return to.Follower.HandleFinishBackfill(request)
	})
}

func (n *node) Fetch(_ context.Context, request *peer.FetchRequest) (*peer.FetchResponse, error) {
	return call(n, request.GetTo(), recoveringKeys, func(to *node) (*peer.FetchResponse, error) { return to.LostKeys.HandleFetch(ctx, request) })
}

// Send sends each update apart, so that any part of a round can go missing.
func (n *node) Send(_ context.Context, batches []*replication.Batch, timeout time.Duration) {
	var done signal
	waiting := 0
	for _, batch := range batches {
		to := n.cluster.nodes[batch.To-1]
		for i, update := range batch.Requests {
			frame := request.Append(nil, update, compat.Max)
			waiting++
			n.start(func() {
				if result, answered := ask(n.host, to.host, timeout, true, func() error { return to.handle(frame) }); answered {
					batch.Results[i] = result
				}
				waiting--
				if waiting == 0 {
					done.raise(n.host)
				}
			})
		}
	}
	done.await(n.host, time.Hour)
}

// handle does as a node's handler does with another node's request.
func (n *node) handle(frame []byte) error {
	decoded, _, err := new(request.Decoder).Decode(frame, compat.Max)
	if err != nil {
		panic(err)
	}
	update, isUpdate := decoded.(*request.Replicate)
	if !isUpdate {
		return n.store.Flush(ctx)
	}
	if len(update.Value) > 0 {
		n.cluster.noteValue(update.Info.Generation, update.Value)
	}
	isFull := n.now < n.fullUntil && request.IsUnreplicated(update.Info.Generation)
	if n.unreliable && len(update.Value) > 0 && (isFull || n.random.IntN(50) == 0) {
		n.cluster.cache.refused[update.Info.Generation] = true
		return kvstore.ErrFull
	}
	if err := n.Follower.HandleReplicate(store.Wait{}, update, nil); err != nil {
		return err
	}
	return n.PrepareAck(ctx)
}

// contents describes a node's keys in one partition, with or without the unreplicated values.
func (n *node) contents(m *clustermap.Map, number int, withUnreplicated bool) (text string) {
	_ = n.store.Walk(ctx, func(key string) bool { return m.PartitionOf(key) == number }, func(page []kvstore.Entry) bool {
		for _, entry := range page {
			if !withUnreplicated && request.IsUnreplicated(entry.Info.Generation) {
				continue
			}
			pinned, err := n.store.Pin(store.Wait{}, entry.Key, store.ReadSpec{})
			text += fmt.Sprintf("%s=%x@%v,%v ", entry.Key, pinned.Value, entry.Info.Generation, err)
			pinned.Unpin()
		}
		return true
	})
	return text
}
