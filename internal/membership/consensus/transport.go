package consensus

import (
	"slices"
	"time"

	"github.com/hashicorp/raft"
)

// transport is Raft's own, except that a leader keeps trying to send entries to a voter that is away.
// Raft would back off for up to ten seconds, and a voter that came back would get no entry for so long.
type transport struct {
	*raft.NetworkTransport
	group *Group
}

// AppendEntries returns an error only for a heartbeat, or once this server no longer leads that voter in that term.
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
		select {
		case <-time.After(g.timeout() / 4):
		case <-g.Done():
		}
		if g.Term() != request.Term || !slices.Contains(g.Voters(), voter) {
			return err
		}
	}
}

// dropFormerVoters empties Raft's pools of streams, which would grow with every restart of another node.
func (t transport) dropFormerVoters() {
	g := t.group
	ticks := time.NewTicker(5 * time.Second)
	defer ticks.Stop()
	for {
		select {
		case <-ticks.C:
		case <-g.Done():
			return
		}
		for _, to := range g.streams.keepOnly(g.Voters()) {
			// Only a failed call takes a stream and its buffers from the pool. Any server would refuse this one.
			_ = t.NetworkTransport.AppendEntries("", to, &raft.AppendEntriesRequest{}, &raft.AppendEntriesResponse{})
		}
	}
}
