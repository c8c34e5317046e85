package replication

import (
	"context"
	"maps"
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/proto/peer"
)

// Takeover
//
// A map that makes the node a partition's primary does not yet let it serve. The previous primary may have stopped in
// the middle of a round, so that some replicas have that round's writes and others do not. None of those writes has been
// acknowledged unless every replica has it, this node included. So this node's state of each key is a correct one, and
// it only has to make the others agree:
//
//  1. Claim. The node sends each backup a claim with the new epoch. The backup refuses all earlier messages from then on,
//     and answers with its unsettled keys: those of the latest round that it had a part in.
//  2. Repair. For each key that is unsettled on any replica, the node sends its own value, or a delete, to all followers.
//     The repair also corrects their results, so that all replicas give the same answer about the interrupted writes.
//  3. Serve. The node waits until its disk has what it must, and then marks the epoch as served.
//
// Every step is safe to repeat, and a takeover that fails is simply tried again. A primary also takes over its own
// epoch anew after a round whose outcome it does not know (see partitionState.suspend).
//
// Handover
//
// When the map names a successor, the primary leaves the partition out of new read leases, and serves it by request until
// the old ones have ended. Then it closes the epoch, waits for the round that is under way, and reports the partition as
// released. Only then does the leader start the next epoch. So writes pause for a few round trips, not for a lease.
// Any unreplicated values go to the successor first (see unreplicated.go).

// maxClaims bounds the partitions of one takeover, and so the claims in one request.
const maxClaims = 512

// Roles takes over the partitions that the map gives the node, and hands over those that it takes away.
type Roles struct{ *nodeState }

// Update makes one try at each takeover and handover that is due. It reports whether there was any to do, in which case it
// should be called again soon. Only one goroutine may call it.
func (r *Roles) Update(ctx context.Context) (again bool) {
	m := r.Map()
	if m == nil {
		return false
	}
	// Partitions with the same backups go together, so that a slow backup delays only its own partitions.
	byBackups := map[uint64][]int{}
	for number := range m.Partitions {
		switch p, s := &m.Partitions[number], &r.partitions[number]; {
		case p.Primary() != r.id || s.released.Load() == p.Epoch:
			// The partition is another node's, or is about to be.
		case s.owesSuccessor(m):
			again = true
		case s.closed.Load() == p.Epoch, p.Successor != 0 && (s.serving.Load() == p.Epoch || s.damaged.Load()):
			// Once its epoch is closed, a handover goes on even if the map no longer asks for it. A damaged copy may
			// never finish its takeover, so it is handed over without one.
			again = !r.tryRelease(s, p.Epoch) || again
		case s.serving.Load() != p.Epoch:
			id := setID(p.Replicas[1:])
			byBackups[id] = append(byBackups[id], number)
		case r.durability == store.Replicated && s.loadPersisted().Synced != standsAlone(m, number):
			// The next write would see to this too, but would then pay for a sync of its own.
			if s.lock.TryLock() {
				s.setSynced(standsAlone(r.Map(), number), &r.primaryBarrier)
				s.lock.Unlock()
			}
		}
	}
	for _, id := range slices.Sorted(maps.Keys(byBackups)) {
		for numbers := range slices.Chunk(byBackups[id], maxClaims) {
			// If a backup does not answer, each further chunk would only wait for it in vain.
			if answered := r.takeOver(ctx, numbers); !answered {
				break
			}
		}
	}
	return again || len(byBackups) > 0
}

// tryRelease goes on with a handover, and reports whether it is done: no client may read the epoch, and no write is under way.
func (r *Roles) tryRelease(s *partitionState, epoch uint64) bool {
	stopped := r.readLeases.tryStopServing(s, epoch)
	if !stopped || !s.lock.TryLock() {
		return false
	}
	defer s.lock.Unlock()
	s.released.Store(epoch)
	r.reportDirty.Store(true)
	r.env.RenewLeaseSoon()
	return true
}

// takeover is one try at taking over some partitions. It lasts only while their locks are held.
type takeover struct {
	// epochs has the epoch of each partition for which no step has failed yet.
	epochs map[int]uint64
	// backupWrites has, for each key that is unsettled on a backup, the write that each backup last applied to it.
	backupWrites map[string]map[clustermap.NodeID]request.WriteID
}

// takeOver runs the steps of a takeover for those of the partitions whose locks are free. It reports whether all
// backups answered.
func (r *Roles) takeOver(ctx context.Context, numbers []int) (allAnswered bool) {
	t := takeover{epochs: map[int]uint64{}, backupWrites: map[string]map[clustermap.NodeID]request.WriteID{}}
	claims := map[clustermap.NodeID][]*peer.Claim{}
	for _, number := range numbers {
		s := &r.partitions[number]
		if !s.lock.TryLock() {
			continue
		}
		defer s.lock.Unlock()
		p := s.followMap()
		if p.Primary() != r.id || !s.persisted.HasCopy || s.closed.Load() == p.Epoch || s.hasSurplus() {
			continue
		}
		t.epochs[number] = p.Epoch
		s.setSynced(standsAlone(r.Map(), number), &r.primaryBarrier)
		for _, id := range p.Replicas[1:] {
			claims[id] = append(claims[id], &peer.Claim{Target: newTarget(number, p.Epoch, 0)})
		}
	}
	allAnswered = true
	for _, id := range slices.Sorted(maps.Keys(claims)) {
		results, answered := r.sender.claim(ctx, id, r.sequence.Add(1), claims[id])
		allAnswered = allAnswered && answered
		for i, result := range results {
			r.handleClaimResult(t, id, claims[id][i].GetTarget(), result)
		}
	}
	r.repairAndServe(ctx, t)
	return allAnswered
}

// handleClaimResult adds a backup's unsettled keys to the node's own. If the backup has not accepted the claim, the
// partition drops out of the takeover.
func (r *Roles) handleClaimResult(t takeover, backup clustermap.NodeID, target *peer.PartitionEpoch, result *peer.ClaimResult) {
	s := &r.partitions[target.GetPartition()]
	for _, u := range result.GetUnsettled() {
		key := string(u.GetKey())
		if r.Map().PartitionOf(key) != s.number {
			continue
		}
		s.addUnsettled(key, request.WriteID{})
		if t.backupWrites[key] == nil {
			t.backupWrites[key] = map[clustermap.NodeID]request.WriteID{}
		}
		id := u.GetWrite()
		t.backupWrites[key][backup] = request.WriteID{Lane: id.GetLane(), Call: id.GetCall(), Index: id.GetIndex()}
	}
	if !result.GetAccepted() {
		if s.refusedEpoch != target.GetEpoch() {
			s.refusedSince, s.refusedEpoch = 0, target.GetEpoch()
		}
		s.refusedSince = r.complainIfFailing(&r.sender.failingBackups, backup, s.refusedSince)
		delete(t.epochs, s.number)
	}
}

// repairAndServe repairs the unsettled keys of a takeover's partitions, and serves those for which that succeeds.
func (r *Roles) repairAndServe(ctx context.Context, t takeover) {
	var repairs []*update
	for _, number := range slices.Sorted(maps.Keys(t.epochs)) {
		for _, unsettled := range r.partitions[number].unsettled {
			u := newUpdate(partitionEpoch{number, t.epochs[number]}, request.RoundRepair, unsettled.key, unsettled.write)
			u.undo = t.backupWrites[unsettled.key]
			repairs = append(repairs, u)
		}
	}
	for _, failed := range r.sender.repair(ctx, repairs) {
		delete(t.epochs, failed.number)
	}
	if len(t.epochs) == 0 {
		return
	}
	// As a backup, the node put writes in memory before its disk knew of them. Clients are about to read those.
	if err := r.prepareNewEpoch(ctx); err == nil {
		r.readLeases.startServing(t.epochs)
	}
}
