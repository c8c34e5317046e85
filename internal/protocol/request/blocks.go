package request

import (
	"github.com/remotedram/remotedram/internal/protocol/block"
	"github.com/remotedram/remotedram/internal/protocol/wire"
)

// MaxBlockUses is the most blocks that one [UseBlocks] names.
const MaxBlockUses = 1024

// UseBlocks raises the priorities of the blocks that a node has, as a primary or as a follower, and ignores any others. It also
// reports what a client's cache has done, since no node sees a one-sided read.
type UseBlocks struct {
	Namespace string
	Uses      []BlockUse
	Counts    BlockCounts
}

// BlockUse is one use of one block.
type BlockUse struct {
	ID       block.ID
	Priority block.Priority
}

// BlockCounts is what caches of blocks have done.
type BlockCounts struct {
	// Hits counts the blocks that were loaded, and Misses those that a match or a load asked for in vain.
	Hits, Misses             uint64
	LoadedBytes, StoredBytes uint64
}

// Add adds other to c.
func (c *BlockCounts) Add(other BlockCounts) {
	c.Hits += other.Hits
	c.Misses += other.Misses
	c.LoadedBytes += other.LoadedBytes
	c.StoredBytes += other.StoredBytes
}

func (*UseBlocks) op() op { return opUseBlocks }

func (r *UseBlocks) code(c wire.Coder) wire.Coder {
	codeKey(&c, &r.Namespace)
	c.Uints(&r.Counts.Hits, &r.Counts.Misses, &r.Counts.LoadedBytes, &r.Counts.StoredBytes)
	count := c.Uint(uint64(len(r.Uses)))
	c.Require(count <= MaxBlockUses)
	if c.Decoding() && !c.Failed() && count > 0 {
		r.Uses = make([]BlockUse, count)
	}
	for i := range r.Uses {
		c.Fixed((*uint64)(&r.Uses[i].ID))
		codePriority(&c, &r.Uses[i].Priority)
	}
	return c
}

// FollowEviction tells a node that another has evicted blocks. It then evicts its own blocks that may have followed those in a
// prompt. Only nodes may send it.
type FollowEviction struct {
	Namespace string
	Horizon   block.Horizon
	// ForQuota says that the room was needed under a quota, and not on the sender.
	ForQuota bool
}

func (*FollowEviction) op() op { return opFollowEviction }

func (r *FollowEviction) code(c wire.Coder) wire.Coder {
	codeKey(&c, &r.Namespace)
	wire.Enum(&c, &r.Horizon.Classes, block.Classes)
	for i := range r.Horizon.Bounds {
		codePriority(&c, &r.Horizon.Bounds[i])
	}
	c.Bool(&r.ForQuota)
	return c
}

func codePriority(c *wire.Coder, r *block.Priority) {
	wire.Int(c, &r.UsedAt)
	c.Require(r.UsedAt >= 0)
	wire.Int(c, &r.Depth)
	wire.Enum(c, &r.Class, block.Reused)
}
