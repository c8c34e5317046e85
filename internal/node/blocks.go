package node

import (
	"time"

	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/protocol/request"
)

// This file has the node's part in KV caches, which package block and replication/evict_blocks.go explain.

// useBlocks raises the priorities of a client's blocks, and counts its hits and misses. A node without a lease then refuses the
// request, by which the client knows that it cannot serve.
func (f *frame) useBlocks(r *request.UseBlocks) error {
	f.node.store.Blocks().Use(r.Namespace, r.Uses)
	if m := f.node.replicator.Map(); m != nil && r.Counts != (request.BlockCounts{}) {
		f.node.counters.Blocks.Add(m.Policies, r.Namespace, r.Counts)
	}
	if f.node.replicator.LeaseLeft() <= 0 {
		return f.conclude(request.Reply{Err: request.ErrMoved})
	}
	return f.conclude(request.Reply{})
}

// followEviction takes another node's announcement that it has evicted blocks.
func (f *frame) followEviction(r *request.FollowEviction) error {
	f.node.replicator.Evictor.HandleFollowEviction(r)
	return f.conclude(request.Reply{})
}

// announcePause is the pause between two announcements, for each member of the cluster. So a node gets at most 1,000 a second.
const announcePause = time.Millisecond

// announceEvictions tells the other nodes of the blocks that this one has evicted.
func (p *peers) announceEvictions() {
	p.onEvictedBlocks(func() {
		p.replicator.Evictor.Announce(p.alive)
		if m := p.replicator.Map(); m != nil {
			_ = retry.Sleep(p.alive, time.Duration(len(m.Members))*announcePause) // it fails only when the node closes
		}
	})
}

// followEvictions evicts the blocks that other evictions have made useless. It is a task of its own, so that it does not wait
// for a node that is slow to take an announcement.
func (p *peers) followEvictions() {
	p.onEvictedBlocks(func() { p.replicator.Evictor.Follow(p.alive) })
}

// onEvictedBlocks runs step again whenever blocks have been evicted, here or elsewhere, since it last began.
func (p *peers) onEvictedBlocks(step func()) {
	for p.alive.Err() == nil {
		evicted := p.blocksEvicted.Next()
		step()
		select {
		case <-evicted:
		case <-p.alive.Done():
		}
	}
}
