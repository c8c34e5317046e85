package collective

import (
	"context"
	"errors"
	"fmt"

	"github.com/remotedram/remotedram/internal/base/memory"
)

// Barrier returns once every rank has called it.
func (g *Group) Barrier(ctx context.Context) error {
	return g.run(ctx, &call{shape: shape{op: barrier}}, nil)
}

// Broadcast copies the data of rank root into the data of every other rank.
func Broadcast[T Number](ctx context.Context, g *Group, data []T, root int) error {
	c := newCall(broadcast, data, data, 0)
	c.root = int32(root)
	if root < 0 || root >= g.size {
		return g.run(ctx, c, fmt.Errorf("root %d is no rank of a group of %d", root, g.size))
	}
	return g.run(ctx, c, nil)
}

// AllGather fills dst with every rank's src, in rank order. src may be the rank's own part of dst, but must not overlap
// it in any other way.
func AllGather[T Number](ctx context.Context, g *Group, dst, src []T) error {
	c := newCall(allGather, dst, src, 0)
	if len(dst) != g.size*len(src) {
		return g.run(ctx, c, fmt.Errorf("dst has %d elements, not %d for each of %d ranks", len(dst), len(src), g.size))
	}
	return g.run(ctx, c, checkOverlap(c.in, c.out, g.rank*len(c.in)))
}

// ReduceScatter combines every rank's src, element by element, and gives each rank its [Group.Share] of the result. dst
// may be that share of src, but must not overlap it in any other way.
func ReduceScatter[T Number](ctx context.Context, g *Group, dst, src []T, r Reduction) error {
	c := newCall(reduceScatter, dst, src, r)
	start, end := g.Share(len(src))
	if len(dst) != end-start {
		return g.run(ctx, c, fmt.Errorf("dst has %d elements, but the share of rank %d is %d", len(dst), g.rank, end-start))
	}
	return g.run(ctx, c, checkOverlap(c.out, c.in, start*c.kind.size()))
}

// AllReduce combines every rank's data, element by element, in place.
func AllReduce[T Number](ctx context.Context, g *Group, data []T, r Reduction) error {
	return g.run(ctx, newCall(allReduce, data, data, r), nil)
}

// Share returns the bounds of this rank's part when length elements are divided among the ranks, in order. The first
// length % size ranks get one element more than the others.
func (g *Group) Share(length int) (start, end int) { return share(length, g.rank, g.size) }

func share(length, rank, ranks int) (start, end int) {
	each, extra := length/ranks, length%ranks
	return rank*each + min(rank, extra), (rank+1)*each + min(rank+1, extra)
}

func newCall[T Number](op operation, out, in []T, r Reduction) *call {
	return &call{shape: shape{op: op, kind: kindOf[T](), reduction: r, count: int64(len(in))}, in: memory.BytesOf(in), out: memory.BytesOf(out)}
}

// checkOverlap returns an error if part overlaps whole, unless it starts exactly offset bytes into whole.
func checkOverlap(part, whole []byte, offset int) error {
	at := int(memory.Address(part) - memory.Address(whole))
	if len(part) > 0 && at != offset && at > -len(part) && at < len(whole) {
		return errors.New("dst and src overlap, other than in this rank's own part")
	}
	return nil
}
