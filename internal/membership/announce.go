package membership

import (
	"context"
	"sync"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto/peer"
)

// announce tells the members of each new map, so that none waits for its next renewal.
func (m *Member) announce(ctx context.Context, news <-chan *clustermap.Map) {
	var calls sync.WaitGroup
	defer calls.Wait()
	// A member gets one call at a time. told has those that were sent the current map's version, and busy those with a call under way.
	told, busy := map[clustermap.NodeID]bool{}, map[clustermap.NodeID]bool{}
	answered := make(chan clustermap.NodeID)
	var current *clustermap.Map
	tell := func(member *clustermap.Member) {
		if member == nil || member.Down || member.ID == m.id || busy[member.ID] || told[member.ID] {
			return
		}
		told[member.ID], busy[member.ID] = true, true
		hello := &peer.HelloRequest{From: m.Identity(), LeaderMapVersion: current.Version}
		patience := current.Lease / 2
		calls.Go(func() {
			bounded, cancel := context.WithTimeout(ctx, patience)
			defer cancel()
			_, _ = call(bounded, &m.calls, member.Address, peer.PeerClient.Hello, hello)
			select {
			case answered <- member.ID:
			case <-ctx.Done():
			}
		})
	}
	for {
		select {
		case <-ctx.Done():
			return
		case id := <-answered:
			delete(busy, id)
			tell(current.Member(id))
		case current = <-news:
			m.hear(m.config.Address, current.Version)
			clear(told)
			for i := range current.Members {
				tell(&current.Members[i])
			}
		}
	}
}

func (m *Member) logChanges(before, after *clustermap.Map) {
	log := m.config.Logger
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
