package collective

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/kvstore"
)

var must, wantError = testutil.Must, testutil.WantError

// fixture runs all ranks of a group in this process. They use a window if sharedMemory is set, and keys otherwise.
type fixture struct {
	*testing.T
	// client uses shared memory. leader is the client of rank 0, which is the same one if sharedMemory is set. Otherwise
	// it uses gRPC, so rank 0 cannot attach a window, and the whole group falls back to keys.
	client, leader *client.Client
	address        string
	sharedMemory   bool
}

func newFixture(t *testing.T, address string, sharedMemory bool) fixture {
	c := testutil.Shm.Dial(t, address)
	f := fixture{t, c, c, address, sharedMemory}
	if !sharedMemory {
		f.leader = testutil.GRPC.Dial(t, address)
	}
	return f
}

func forEachMedium(t *testing.T, test func(fixture), flags ...string) {
	for _, sharedMemory := range []bool{true, false} {
		t.Run(fmt.Sprint("sharedMemory=", sharedMemory), func(t *testing.T) {
			t.Parallel()
			node := testutil.Shm.Serve(t, append(slices.Clip(flags), "--memory=64MiB")...)
			test(newFixture(t, node.Addr, sharedMemory))
		})
	}
}

func (f fixture) clientOf(rank int) *client.Client {
	if rank == 0 {
		return f.leader
	}
	return f.client
}

func onEach(ranks int, call func(rank int) error) []error {
	errs := make([]error, ranks)
	parallel.Each(ranks, func(rank int) { errs[rank] = call(rank) })
	return errs
}

func (f fixture) join(ranks int, opts ...Option) []*Group {
	f.Helper()
	groups := make([]*Group, ranks)
	must(f, errors.Join(onEach(ranks, func(rank int) (err error) {
		groups[rank], err = Join(f.Context(), f.clientOf(rank), "job", ranks, rank, opts...)
		return err
	})...))
	f.Cleanup(func() { closeAll(groups) })
	if groups[0].exchange.sharedMemory != f.sharedMemory {
		f.Fatal("the group has the wrong medium")
	}
	return groups
}

func closeAll(groups []*Group) {
	onEach(len(groups), func(rank int) error { return groups[rank].Close() })
}

func (f fixture) keys() (keys []string) {
	page, err := f.client.List(f.Context(), kvstore.Query{Prefix: "job/"})
	must(f, err)
	for _, entry := range page.Entries {
		keys = append(keys, entry.Key)
	}
	return keys
}

func (f fixture) timeout(d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(f.Context(), d)
	f.Cleanup(cancel)
	return ctx
}

func wantRanks(t testing.TB, err error, text string, ranks ...int) {
	t.Helper()
	if rankErr, ok := errors.AsType[*RankError](err); !ok || !slices.Equal(rankErr.Ranks, ranks) || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want ranks %v and %q", err, ranks, text)
	}
}

// This test must not be parallel, because it changes the algorithms of the whole process.
func TestEveryAlgorithmAgainstAPlainLoop(t *testing.T) {
	for _, a := range algorithms {
		t.Run(a.name, func(t *testing.T) {
			t.Cleanup(forceAlgorithm(a.name))
			forEachMedium(t, func(f fixture) { f.compareWithAPlainLoop(a) })
		})
	}
}

func (f fixture) compareWithAPlainLoop(a *algorithm) {
	seed, trials := testutil.Seed(f.T), 10
	if f.sharedMemory {
		trials = 100
	}
	for ranks := 1; ranks <= 9; ranks++ {
		// With this little scratch space, most calls reuse each slot several times.
		groups := f.join(ranks, WithScratch(slots*cellAlign*ranks*(1+int(seed%3))))
		var chosen []trial
		for ; len(chosen) < trials; seed++ {
			if trial := newTrial(seed, ranks, 120*ranks); a.runs[trial.op] != nil {
				chosen = append(chosen, trial)
			}
		}
		got := make([][]byte, ranks)
		must(f, errors.Join(onEach(ranks, func(rank int) error {
			defer groups[rank].Close()
			for _, trial := range chosen {
				result, err := trial.run(f.Context(), groups[rank])
				got[rank] = append(got[rank], result...)
				if err != nil {
					return fmt.Errorf("%s: %w", a.name, err)
				}
			}
			return nil
		})...))
		if slices.ContainsFunc(got, func(one []byte) bool { return !bytes.Equal(one, got[0]) }) {
			f.Fatalf("%s gave %d ranks different bits", a.name, ranks)
		}
		if ran := groups[0].exchange.name; ran != a.name {
			f.Fatalf("the last call ran %s, not %s", ran, a.name)
		}
	}
	if keys := f.keys(); len(keys) > 1 {
		f.Errorf("closed groups have left more than their roster: %q", keys)
	}
	testutil.AwaitStatus(f, f.address, testutil.NothingHeld)
}

func TestSelection(t *testing.T) {
	near, far := layout{2, true, maxWindowSlot}, layout{2, false, 1 << 20}
	for _, c := range []struct {
		op    operation
		bytes int64
		layout
		want *algorithm
	}{
		{barrier, 0, near, &direct}, {broadcast, 8, near, &direct}, {broadcast, 1 << 20, near, &pipelined}, {broadcast, 1 << 20, far, &direct},
		{allGather, 8 << 20, far, &pipelined}, {allReduce, 8, far, &direct}, {allReduce, 8 << 20, far, &scattered},
		{broadcast, 128 << 10, near, &direct}, {allReduce, 1 << 20, far, &direct}, {allReduce, 8 << 10, near, &scattered},
		{allReduce, 1 << 10, near, &direct}, {allReduce, 1 << 10, layout{64, true, maxWindowSlot}, &scattered},
	} {
		if got := planFor(shape{op: c.op, count: c.bytes}, c.layout).algorithm; got != c.want {
			t.Errorf("%+v is given %s", c, got.name)
		}
	}
}

func TestNobodyPassesABarrierBeforeAllHaveCome(t *testing.T) {
	forEachMedium(t, func(f fixture) {
		var arrived atomic.Int64
		groups := f.join(4)
		must(f, errors.Join(onEach(4, func(rank int) error {
			for round := range int64(50) {
				arrived.Add(1)
				if err := groups[rank].Barrier(f.Context()); err != nil || arrived.Load() < 4*(round+1) {
					return errors.Join(err, errors.New("a barrier did not hold"))
				}
			}
			return nil
		})...))
	})
}

func TestRanksThatDisagreeAllGetAnError(t *testing.T) {
	forEachMedium(t, func(f fixture) {
		ctx := f.Context()
		sum := func(g *Group) error { return AllReduce(ctx, g, make([]float32, 4), Sum) }
		from := func(root int) func(*Group) error {
			return func(g *Group) error { return Broadcast(ctx, g, make([]float32, 4), root) }
		}
		for want, calls := range map[string][2]func(*Group) error{
			"a barrier":        {sum, func(g *Group) error { return g.Barrier(ctx) }},
			"(max)":            {sum, func(g *Group) error { return AllReduce(ctx, g, make([]float32, 4), Max) }},
			"of 4 int32":       {sum, func(g *Group) error { return AllReduce(ctx, g, make([]int32, 4), Sum) }},
			"of 0 float32":     {sum, func(g *Group) error { return AllReduce(ctx, g, []float32{}, Sum) }},
			"of 900000 float3": {sum, func(g *Group) error { return AllReduce(ctx, g, make([]float32, 900_000), Sum) }},
			"from rank 1":      {from(0), from(1)},
		} {
			groups := f.join(3)
			for rank, err := range onEach(3, func(rank int) error { return calls[rank%2](groups[rank]) }) {
				if !errors.Is(err, ErrMismatch) || !strings.Contains(err.Error(), want) || !errors.Is(sum(groups[rank]), ErrMismatch) {
					f.Errorf("rank %d got %v, want %q", rank, err, want)
				}
			}
			closeAll(groups)
		}
		for _, sizes := range [][]int{{2, 3}, {3, 2}} {
			for _, err := range onEach(2, func(rank int) error {
				_, err := Join(ctx, f.clientOf(rank), "sizes", sizes[rank], rank)
				return err
			}) {
				wantError(f, err, ErrMismatch)
			}
		}
	})
}

func TestWrongArgumentsEndTheGroupForAll(t *testing.T) {
	forEachMedium(t, func(f fixture) {
		ctx, data := f.Context(), make([]int, 8)
		for want, call := range map[string]func(*Group) error{
			"root 2 is no rank": func(g *Group) error { return Broadcast(ctx, g, data, 2) },
			"is not Sum":        func(g *Group) error { return AllReduce(ctx, g, data, 0) },
			"not 1 for each":    func(g *Group) error { return AllGather(ctx, g, data[:3], data[7:]) },
			"share of rank 1":   func(g *Group) error { return ReduceScatter(ctx, g, []int{0}, data, Sum) },
			"overlap":           func(g *Group) error { return AllGather(ctx, g, data, data[1:5]) },
		} {
			groups := f.join(2)
			if err := call(groups[1]); err == nil || !strings.Contains(err.Error(), want) {
				f.Errorf("got %v, want %q", err, want)
			}
			wantRanks(f, groups[0].Barrier(ctx), want, 1)
			closeAll(groups)
		}
		for _, c := range []struct {
			name       string
			size, rank int
			options    []Option
		}{
			{"", 1, 0, nil}, {"a", 0, 0, nil}, {"a", 1025, 0, nil}, {"a", 2, 2, nil}, {"a", 2, -1, nil},
			{"a", 1, 0, []Option{WithScratch(1)}}, {"a", 1, 0, []Option{WithLiveness(0)}},
		} {
			if _, err := Join(ctx, f.client, c.name, c.size, c.rank, c.options...); !strings.Contains(fmt.Sprint(err), "invalid argument") {
				f.Errorf("%+v gave %v", c, err)
			}
		}
	})
}
