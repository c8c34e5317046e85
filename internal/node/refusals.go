package node

import "sync/atomic"

// reason is why a caller was turned away. It is a metric's label.
type reason string

const (
	refusedAccess      reason = "access"
	refusedConnections reason = "connections"
	refusedSessions    reason = "sessions"
	refusedStreams     reason = "streams"
	refusedHolds       reason = "holds"
	refusedHeldBytes   reason = "held_bytes"
	refusedQuarantine  reason = "quarantine"
	refusedWaiting     reason = "waiting"
)

func newRefusalCounts() map[reason]*atomic.Uint64 {
	all := map[reason]*atomic.Uint64{}
	for _, r := range []reason{refusedAccess, refusedConnections, refusedSessions, refusedStreams, refusedHolds, refusedHeldBytes, refusedQuarantine, refusedWaiting} {
		all[r] = new(atomic.Uint64)
	}
	return all
}

// refuse counts and logs err, and returns it.
func (n *Node) refuse(r reason, client string, err error) error {
	total := n.refusals[r].Add(1)
	n.config.Logger.Warn("refused", "client", client, "reason", r, "error", err, "total", total)
	return err
}
