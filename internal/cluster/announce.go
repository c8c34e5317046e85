package cluster

import (
	"context"
	"sync"

	"github.com/remotedram/remotedram/internal/partition"
	"github.com/remotedram/remotedram/proto/peer"
)

// announce tells the members of each new map, so that none waits for its next renewal.
func (m *Member) announce(ctx context.Context, news <-chan *partition.Map) {
	var calls sync.WaitGroup
	defer calls.Wait()
	// A member that is slow to answer gets no second call meanwhile.
	var busy sync.Map
	for {
		select {
		case <-ctx.Done():
			return
		case current := <-news:
			m.hear(m.config.Address, current.Version)
			hello := &peer.HelloRequest{From: m.identity(), Leads: current.Version}
			for _, member := range current.Members {
				if member.Down || member.ID == m.id {
					continue
				} else if _, isBusy := busy.LoadOrStore(member.ID, true); isBusy {
					continue
				}
				calls.Go(func() {
					defer busy.Delete(member.ID)
					ctx, cancel := context.WithTimeout(ctx, current.Lease/2)
					defer cancel()
					_, _ = call(ctx, &m.calls, member.Address, peer.PeerClient.Hello, hello)
				})
			}
		}
	}
}

func (m *Member) logChanges(before, after *partition.Map) {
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
