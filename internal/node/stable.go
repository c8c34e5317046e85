package node

import (
	"time"

	"github.com/remotedram/remotedram/internal/base/clock"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/stable"
)

// This file has the node's part in the stable gRPC service, which its [Gateway] serves.

// Self shows the stable service the state of the node that it runs on.
type Self struct{ node *Node }

// Address returns the advertised address.
func (s Self) Address() string { return s.node.address }

// Map returns the node's cluster map, or nil if it has none.
func (s Self) Map() *clustermap.Map { return s.node.replicator.Map() }

// Leased reports whether the node has a lease.
func (s Self) Leased() bool { return s.node.replicator.LeaseLeft() > 0 }

// Incarnation identifies the node's process.
func (s Self) Incarnation() clustermap.NodeID { return s.node.id() }

// Folder returns the identity of the data folder, or 0, and how many changes it had saved at the node's start and has saved by now.
func (s Self) Folder() (id, resumedChanges, savedChanges uint64) {
	recovered := s.node.store.Recovered()
	return recovered.Folder, recovered.Changes, s.node.store.SavedChanges()
}

// answerTime is how long gRPC gets to send the answer of a call that has ended. It does not say when it has done so.
const answerTime = 100 * time.Millisecond

// finishStableCalls refuses new calls of the stable service, and waits for those under way, for up to [stable.StopTime]. A write
// that the node's stop cut short would have an unknown outcome. Waits are not waited for, since any node can take them over.
func (g *Guard) finishStableCalls() {
	g.stopping.Store(true)
	for deadline := clock.Now() + stable.StopTime; clock.Now() < deadline; time.Sleep(answerTime / 10) {
		if g.open[stablePool].Load() > 0 {
			continue
		}
		ended := time.Duration(g.stableCallEnded.Load())
		if ended == 0 || clock.Now()-ended > answerTime {
			return
		}
	}
}
