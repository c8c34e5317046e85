package collective

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/remotedram/remotedram/kvstore"
)

// Ranks meet under a name that a crashed job may have used, so nothing that is there already counts. Rank 0
// opens a roster with a random run. Each rank answers whatever open roster it sees, with a member key within that run.
// Rank 0 closes the roster with the owners of those keys, and a rank believes only one that has its own.
type roster struct {
	Version   int
	Run       string
	Size      int
	SlotBytes int
	Liveness  time.Duration

	// One of these two closes it.
	Owners   []string
	Failure  *notice
	Together bool
}

// version changes whenever keys, windows or the choice of algorithms do.
const version = 1

// member is the label of a member key.
type member struct {
	Version, Size int
	Window        uint64
	Left          bool
}

func memberOf(info kvstore.Info) (m member) {
	_ = json.Unmarshal(labelOf(info), &m) // garbage agrees with no roster
	return m
}

func (g *Group) folder() string    { return g.name + "/.group/" + g.roster.Run + "/" }
func (g *Group) rosterKey() string { return g.name + "/.group/roster" }

// No key of a group ends in a bare number. That could be the chunk of an array, which each put with a TTL would look for.
func (g *Group) memberKey(rank int) string { return fmt.Sprint(g.folder(), "member-", rank) }

// quitterKey tells a rank that gave up joining from one that never came.
func (g *Group) quitterKey(rank int) string { return fmt.Sprint(g.folder(), "quitter-", rank) }

func (g *Group) ofAllRanks(key func(rank int) string) (keys []string) {
	for rank := range g.size {
		keys = append(keys, key(rank))
	}
	return keys
}

func (g *Group) disagreement(rank int, m member, r roster) error {
	if m.Version != r.Version {
		return fmt.Errorf("%w: rank %d has version %d of the protocol, and rank 0 version %d; upgrade the older one", ErrMismatch, rank, m.Version, r.Version)
	} else if m.Size != r.Size {
		return fmt.Errorf("%w: rank %d joined a group of %d, and rank 0 one of %d", ErrMismatch, rank, m.Size, r.Size)
	}
	return nil
}

// answer enters a run, and leaves any earlier one.
func (g *Group) answer(ctx context.Context, r roster) error {
	g.scratch.forget(g.memberKey(g.rank))
	g.window.close()
	g.roster, g.window = r, nil
	m := member{Version: version, Size: g.size}
	if g.disagreement(g.rank, m, r) == nil && !g.options.apart {
		if g.window = attachWindow(ctx, g.scratch.store, g.folder()+"window", g.rank, g.size, r.SlotBytes); g.window != nil {
			m.Window = g.window.id
		}
	}
	g.renewEvery(r.Liveness)
	return g.scratch.put(ctx, g.memberKey(g.rank), nil, encode(m), r.Liveness)
}

// lateComers is how long a roster that has failed stays open, so that more ranks hear why.
const lateComers = 2 * time.Second

func (g *Group) lead(ctx context.Context) error {
	r := roster{Version: version, Run: rand.Text(), Size: g.size, SlotBytes: g.options.slotBytes(), Liveness: g.options.liveness}
	defer g.scratch.forget(g.rosterKey())
	if err := g.answer(ctx, r); err != nil {
		return err
	} else if err := g.scratch.put(ctx, g.rosterKey(), encode(r), []byte("open"), r.Liveness); err != nil {
		return err
	}
	err := g.muster(ctx, &r)
	if errors.Is(err, ErrMismatch) {
		r.Failure = new(noticeOf(0, err))
	} else if err != nil {
		return err
	}
	g.roster = r
	return errors.Join(err, g.scratch.put(ctx, g.rosterKey(), encode(r), []byte("closed"), 3*r.Liveness))
}

// muster waits until all ranks are there at once, and sets who and where they are.
func (g *Group) muster(ctx context.Context, r *roster) error {
	failed, fail := context.WithCancel(context.Background())
	defer fail()
	var once sync.Once
	var mismatch error
	for {
		// It watches all, since a rank that disagrees may mean that another never comes.
		missing, err := roll{g.scratch.store, g.ofAllRanks(g.memberKey), 0, g.size, func(rank int, info kvstore.Info) bool {
			if err := g.disagreement(rank, memberOf(info), *r); err != nil {
				once.Do(func() {
					mismatch = err
					time.AfterFunc(lateComers, fail)
				})
			}
			return true
		}}.await(ctx, failed)
		if mismatch != nil || err != nil {
			return errors.Join(mismatch, err)
		} else if len(missing) > 0 {
			return g.blameAbsent(ctx, missing)
		}
		// One that came early may have died since, or been started again.
		members, err := g.members(ctx)
		if err != nil {
			return err
		}
		r.Owners, r.Together = nil, g.window != nil
		for rank, read := range members {
			if m := memberOf(read.Info); read.Err == nil && g.disagreement(rank, m, *r) == nil {
				r.Owners, r.Together = append(r.Owners, ownerOf(read.Info)), r.Together && m.Window == g.window.id
			}
		}
		if len(r.Owners) == g.size {
			return nil
		} else if members[0].Err != nil {
			// Its own key is written again, like any other rank's.
			if _, err := g.scratch.store.Wait(ctx, g.memberKey(0), kvstore.Generation{}); err != nil {
				return err
			}
		}
	}
}

// members returns each rank's key, of which some may not be found.
func (g *Group) members(ctx context.Context) ([]kvstore.Read, error) {
	batch := make([]kvstore.Read, g.size)
	for rank := range batch {
		batch[rank].Key = g.memberKey(rank)
	}
	return batch, statAll(ctx, g.scratch.store, batch)
}

func (g *Group) follow(ctx context.Context) error {
	for last := (roster{}); ; {
		text, info, err := g.scratch.store.Get(ctx, g.rosterKey())
		var r roster
		if err == nil && (json.Unmarshal(text, &r) != nil || !r.isSane()) {
			r = roster{}
		} else if err == nil {
			last = r
		}
		switch open := r.Owners == nil && r.Failure == nil; {
		case err != nil && !errors.Is(err, kvstore.ErrNotFound):
		case r.Run == "" || !open && r.Run != g.roster.Run:
			err = g.awaitRoster(ctx, info.Generation)
		case !open:
			return g.accept(r)
		case r.Run != g.roster.Run:
			err = g.answer(ctx, r)
		default:
			err = g.awaitRoster(ctx, info.Generation)
		}
		if err != nil && ctx.Err() != nil {
			return g.blameForJoin(ctx, last)
		} else if err != nil {
			return err
		}
	}
}

func (r *roster) isSane() bool {
	return len(r.Run) <= 64 && r.Liveness >= minLiveness && r.Liveness <= maxLiveness && r.Size <= maxSize &&
		r.SlotBytes >= r.Size*cellAlign && r.SlotBytes <= maxScratch/slots && r.SlotBytes%cellAlign == 0
}

func (g *Group) awaitRoster(ctx context.Context, seen kvstore.Generation) error {
	if _, err := g.scratch.store.Wait(ctx, g.rosterKey(), seen); !errors.Is(err, kvstore.ErrNotFound) {
		return err
	}
	return nil
}

// blameForJoin names the ranks that the last roster seen still lacks.
func (g *Group) blameForJoin(ctx context.Context, last roster) error {
	what := "did not join"
	if last.Run != "" && last.Run == g.roster.Run {
		if absent := g.ranksWithout(ctx, g.memberKey); len(absent) > 0 {
			return g.blameAbsent(ctx, absent)
		}
	} else if last.Run != "" && last.Size != g.size {
		what = fmt.Sprintf("last led a group of %d, and did not join one of %d", last.Size, g.size)
	}
	return lateError(ctx, []int{0}, what)
}

// blameAbsent spares ranks whose deadline came first, if there are others that they were waiting for.
func (g *Group) blameAbsent(ctx context.Context, absent []int) error {
	neverCame := slices.DeleteFunc(g.ranksWithout(ctx, g.quitterKey), func(rank int) bool { return !slices.Contains(absent, rank) })
	if len(neverCame) > 0 {
		absent = neverCame
	}
	return lateError(ctx, absent, "did not join")
}

// ranksWithout takes one look once ctx has ended, and returns none if that fails.
func (g *Group) ranksWithout(ctx context.Context, key func(rank int) string) []int {
	present := func(int, kvstore.Info) bool { return true }
	ranks, _ := roll{g.scratch.store, g.ofAllRanks(key), g.rank, 0, present}.await(ctx, ctx)
	return ranks
}

func (g *Group) accept(r roster) error {
	if r.Failure != nil {
		return r.Failure.err()
	} else if err := g.disagreement(g.rank, member{Version: version, Size: g.size}, r); err != nil {
		return err
	} else if slices.Index(r.Owners, g.scratch.owner) != g.rank || r.Together && g.window == nil {
		return errTaken
	}
	g.roster.Owners, g.roster.Together = r.Owners, r.Together
	return nil
}
