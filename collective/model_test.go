package collective

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/x448/float16"

	"github.com/remotedram/remotedram/internal/base/memory"
)

// A trial is one random call. Every rank derives all ranks' inputs from the seed, and checks its result against a plain
// loop.
type trial struct {
	op        operation
	reduction Reduction
	root      int
	count     int
	inPlace   bool
	seed      uint64
	element   int
}

func newTrial(seed uint64, ranks, most int) trial {
	r := rand.New(rand.NewPCG(seed, 0))
	counts := []int{0, 1, r.IntN(ranks + 1), r.IntN(most) | 1, r.IntN(most), r.IntN(most)}
	return trial{
		[]operation{barrier, broadcast, allGather, reduceScatter, reduceScatter, allReduce, allReduce}[r.IntN(7)],
		Sum + Reduction(r.IntN(4)), r.IntN(ranks), counts[r.IntN(len(counts))], r.IntN(2) == 0, seed, r.IntN(len(elements)),
	}
}

// run makes the call and checks the result. If all ranks must get the same result, it returns the bytes that this rank
// got.
func (t trial) run(ctx context.Context, g *Group) ([]byte, error) {
	return elements[t.element](ctx, g, t)
}

var elements = []func(context.Context, *Group, trial) ([]byte, error){
	integers[int], integers[int8], integers[int16], integers[int32], integers[int64],
	integers[uint], integers[uint8], integers[uint16], integers[uint32], integers[uint64],
	floats(func(x float32) float64 { return float64(x) }, func(x float64) float32 { return float32(x) }),
	floats(func(x float64) float64 { return x }, func(x float64) float64 { return x }),
	floats(func(x Float16) float64 { return float64(float16.Frombits(uint16(x)).Float32()) },
		func(x float64) Float16 { return Float16(float16.Fromfloat32(float32(x)).Bits()) }),
	floats(func(x BFloat16) float64 { return float64(math.Float32frombits(uint32(x) << 16)) }, nearestBFloat16),
}

// nearestBFloat16 rounds by a different method than roundBFloat16, so that it can check it. Every bfloat16 is a
// multiple of 2^-133.
func nearestBFloat16(x float64) BFloat16 {
	_, exponent := math.Frexp(x)
	unit := max(exponent-8, -133)
	return BFloat16(math.Float32bits(float32(math.Ldexp(math.RoundToEven(math.Ldexp(x, -unit)), unit))) >> 16)
}

func apply[T integer | float64](r Reduction, a, b T) T {
	return [...]T{a + b, a * b, min(a, b), max(a, b)}[r-Sum]
}

func integers[T integer](ctx context.Context, g *Group, t trial) ([]byte, error) {
	return check(ctx, g, t, func(r *rand.Rand) T { return T(r.Uint64()) }, apply[T], func(a, b T) bool { return a == b })
}

func floats[T Number](widen func(T) float64, round func(float64) T) func(context.Context, *Group, trial) ([]byte, error) {
	special := []float64{0, math.Copysign(0, -1), math.Inf(1), math.Inf(-1), math.NaN(), -math.NaN(), 6e-8, 1e-40, 6e4, 3e38}
	return func(ctx context.Context, g *Group, t trial) ([]byte, error) {
		return check(ctx, g, t, func(r *rand.Rand) T {
			if r.IntN(20) == 0 {
				return round(special[r.IntN(len(special))])
			}
			return round(r.NormFloat64() * 4)
		}, func(r Reduction, a, b T) T { return round(apply(r, widen(a), widen(b))) }, func(a, b T) bool {
			return math.Float64bits(widen(a)) == math.Float64bits(widen(b)) || math.IsNaN(widen(a)) && math.IsNaN(widen(b))
		})
	}
}

func check[T Number](ctx context.Context, g *Group, t trial, draw func(*rand.Rand) T, combine func(Reduction, T, T) T, same func(a, b T) bool) ([]byte, error) {
	inputs := make([][]T, g.Size())
	for rank := range inputs {
		r := rand.New(rand.NewPCG(t.seed, uint64(rank+1)))
		for range t.count {
			inputs[rank] = append(inputs[rank], draw(r))
		}
	}
	want, got := slices.Clone(inputs[0]), slices.Clone(inputs[g.Rank()])
	for _, input := range inputs[1:] {
		for i := range want {
			want[i] = combine(t.reduction, want[i], input[i])
		}
	}
	var err error
	switch src := got; t.op {
	case broadcast:
		want, err = inputs[t.root], Broadcast(ctx, g, got, t.root)
	case allGather:
		want, got = slices.Concat(inputs...), make([]T, g.Size()*t.count)
		if t.inPlace {
			src = append(got[g.Rank()*t.count:][:0], src...)
		}
		err = AllGather(ctx, g, got, src)
	case reduceScatter:
		start, end := g.Share(t.count)
		want, got = want[start:end], src[start:end]
		if !t.inPlace {
			got = make([]T, end-start)
		}
		err = ReduceScatter(ctx, g, got, src, t.reduction)
	case allReduce:
		err = AllReduce(ctx, g, got, t.reduction)
	default:
		return nil, g.Barrier(ctx)
	}
	if err == nil && !slices.EqualFunc(got, want, same) {
		return nil, fmt.Errorf("WRONG RESULT of %+v on %T at rank %d of %d", t, got, g.Rank(), g.Size())
	} else if t.op == reduceScatter {
		return nil, err
	}
	return memory.BytesOf(got), err
}
