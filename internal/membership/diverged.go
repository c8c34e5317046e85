package membership

import (
	"context"
	"fmt"

	"github.com/remotedram/remotedram/internal/base/clock"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
)

// A majority of the voters can lack a part of the cluster's history, if one was away and another's data folder was rolled
// back. Nobody can know until a node turns up that has a map from that part. Its keys may then be newer than those being
// served, and to take it in would overwrite them. So the leader ignores that node and grants no lease while it keeps asking.
// An operator chooses between the two histories by stopping the nodes of one.

// divergedLeases is for how many leases after such a node's last report the leader grants none.
const divergedLeases = 2

// refuseDiverged answers the nodes whose maps the leader's history lacks, and returns the other renewals.
func (l *leader) refuseDiverged(ctx context.Context, renewals []*renewal) (others []*renewal) {
	var diverged []*renewal
	for _, r := range renewals {
		if l.current.DivergesFrom(r.report.GetKnownVersion(), clustermap.NodeID(r.report.GetKnownLeader())) {
			diverged = append(diverged, r)
		} else {
			others = append(others, r)
		}
	}
	// Unless this node still leads, they may just have met a later leader.
	if len(diverged) > 0 && l.confirm(ctx, nil) {
		l.divergedUntil = clock.Now() + divergedLeases*l.current.Lease
		// Either side may have the later history, since the node that has it can win an election.
		l.divergence = fmt.Errorf("no key is served, since the nodes at %.300q and %q have different histories of the cluster, as after data folders were rolled back; "+
			"see \"Restarts\" in docs/storage.md before you choose one", diverged[0].report.GetFrom().GetAddress(), l.member.config.Address)
	}
	l.answer(diverged, false)
	return others
}
