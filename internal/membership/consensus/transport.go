package consensus

import (
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
)

// transport is Raft's network transport, except that a leader keeps retrying to send entries to a voter that is away.
// Raft itself would back off for up to ten seconds, so a voter that came back might wait that long for its entries.
type transport struct {
	*raft.NetworkTransport
	group *Group
}

// AppendEntries retries at a fixed interval. It returns an error only for a heartbeat, or once this server no longer
// leads that voter in the request's term.
func (t transport) AppendEntries(id raft.ServerID, to raft.ServerAddress, request *raft.AppendEntriesRequest, response *raft.AppendEntriesResponse) error {
	g := t.group
	voter, _ := splitAddress(to)
	isHeartbeat := request.PrevLogEntry == 0 && len(request.Entries) == 0
	for {
		err := t.NetworkTransport.AppendEntries(id, to, request, response)
		if err == nil || isHeartbeat {
			return err
		}
		<-g.started
		_ = retry.Sleep(g.streams.alive, g.timeout()/4) // a halted server has no term, which ends the loop
		if g.Term() != request.Term || !slices.Contains(g.Voters(), voter) {
			return err
		}
	}
}

// dropFormerVoters runs until the server is halted, and frees the streams that Raft has pooled for servers that no
// longer vote. Raft never does, so its pools would grow with every restart of another node. A follower calls nobody, so it
// frees all that it has from its elections and terms as the leader. Each has half a MiB of buffers.
func (t transport) dropFormerVoters() {
	g := t.group
	for retry.Sleep(g.streams.alive, 5*time.Second) == nil {
		var needed []clustermap.NodeID
		if g.raft.State() != raft.Follower {
			needed = g.Voters()
		}
		for _, to := range g.streams.keepOnly(needed) {
			// Only a failed call takes a stream and its buffers out of the pool. This call fails on the closed stream,
			// and is harmless if it gets a new one, since any server refuses an empty request.
			_ = t.NetworkTransport.AppendEntries("", to, &raft.AppendEntriesRequest{}, &raft.AppendEntriesResponse{})
		}
	}
}
