package server

import (
	"sync/atomic"
	"time"
)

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

type tally struct {
	count atomic.Uint64
	// logged is in seconds since 1970.
	logged atomic.Int64
}

func newTallies() map[reason]*tally {
	all := map[reason]*tally{}
	for _, r := range []reason{refusedAccess, refusedConnections, refusedSessions, refusedStreams, refusedHolds, refusedHeldBytes, refusedQuarantine, refusedWaiting} {
		all[r] = new(tally)
	}
	return all
}

// refuse counts err and returns it. It logs one a second for each reason, so that no caller can flood the log.
func (n *Node) refuse(r reason, client string, err error) error {
	t, now := n.refusals[r], time.Now().Unix()
	if total := t.count.Add(1); t.logged.Swap(now) != now {
		n.config.Logger.Warn("refused", "client", client, "reason", r, "error", err, "total", total)
	}
	return err
}
