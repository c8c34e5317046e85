package membership

import (
	"context"
	"log/slog"
	"time"

	"github.com/remotedram/remotedram/internal/membership/coordinator"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

// announce tells all members of each map that the leader commits, so that none has to wait for its next renewal. The
// hello has only the version, and the member then asks for the map. A lost hello therefore only causes a delay.
//
// It runs beside the leader's goroutine until the term ends, and gets the maps from toAnnounce.
func (l *leaderState) announce(ctx context.Context) {
	self := l.self
	// A member gets one call at a time. busy has the members with a call under way, and told those that have been sent
	// the version of current.
	told, busy := map[clustermap.NodeID]bool{}, map[clustermap.NodeID]bool{}
	finished := make(chan clustermap.NodeID)
	var current *clustermap.Map
	tell := func(member *clustermap.Member) {
		if member == nil || member.Down || member.ID == self.ID || busy[member.ID] || told[member.ID] {
			return
		}
		told[member.ID], busy[member.ID] = true, true
		hello, timeout := &peer.HelloRequest{From: self.identity(), LeaderMapVersion: current.Version}, current.Lease/2
		l.goroutines.Go(func() {
			_, _ = call(ctx, self, member.Address, timeout, peer.PeerClient.Hello, hello)
			select {
			case finished <- member.ID:
			case <-ctx.Done():
			}
		})
	}
	// rested is nil unless the pause after an announcement is running, and maps is nil while it is.
	var rested <-chan time.Time
	maps := l.toAnnounce
	for {
		select {
		case <-ctx.Done():
			return
		case id := <-finished:
			delete(busy, id)
			tell(current.Member(id))
		case <-rested:
			maps, rested = l.toAnnounce, nil
		case current = <-maps:
			maps, rested = nil, time.After(coordinator.AnnouncePause(current))
			l.voter.leader.observe(self.Address, current.Version)
			clear(told)
			for i := range current.Members {
				tell(&current.Members[i])
			}
		}
	}
}

// logChanges tells the operator which nodes have joined, failed, come back or gone between two maps, and of a new protocol.
func logChanges(log *slog.Logger, before, after *clustermap.Map) {
	if before.Protocol != after.Protocol {
		log.Info("the cluster uses another version of the protocol", "protocol", after.Protocol)
	}
	for _, member := range after.Members {
		switch was := before.Member(member.ID); {
		case was == nil:
			log.Info("a node joined", "node", member.Address, "incarnation", member.ID)
		case member.Down && !was.Down:
			log.Warn("a node is down: its lease ended", "node", member.Address, "incarnation", member.ID)
		case was.Down && !member.Down:
			log.Info("a node is back", "node", member.Address, "incarnation", member.ID)
		}
	}
	for _, member := range before.Members {
		if after.Member(member.ID) == nil {
			log.Info("a node was removed", "node", member.Address, "incarnation", member.ID)
		}
	}
}
