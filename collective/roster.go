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

// roster is the value of the roster key, the only key of a group whose name every rank knows in advance.
//
// Ranks meet under a name that a crashed job may have used, so no key that is already there can be trusted. The join
// protocol therefore has both sides prove that they are live:
//
//  1. Rank 0 draws a random incarnation, and writes an open roster with it. All other keys of the group lie under the
//     incarnation, so they cannot be confused with the keys of an earlier job.
//  2. Each rank registers in whatever open roster it sees, by writing its member key. That key carries the rank's
//     random owner ID. If the roster is replaced by another open one, the rank registers again.
//  3. Rank 0 waits for all member keys, and then closes the roster by writing it again with their owner IDs.
//  4. A rank accepts a closed roster only if its own ID is in it, which proves that a live rank 0 has seen this
//     process.
//
// The roster also gives rank 0's options to all ranks. Its JSON field names are part of the protocol.
type roster struct {
	Version     int
	Incarnation string `json:"Run"`
	Size        int
	SlotBytes   int
	Liveness    time.Duration

	// A closed roster has either Owners, the owner ID of each rank, or Failure, which says how the ranks disagree.
	Owners  []string
	Failure *failureNotice
	// SharedMemory is whether all ranks have attached the same window. It is set along with Owners.
	SharedMemory bool `json:"Together"`
}

// version is the version of the protocol. Raise it with any change to the keys, to the layout of a window, or to the
// selection of algorithms.
const version = 1

func (r *roster) isOpen() bool { return r.Owners == nil && r.Failure == nil }

// isValid checks the bounds of a roster that was read from the store, before anything is sized or timed by it.
func (r *roster) isValid() bool {
	return len(r.Incarnation) <= 64 && r.Liveness >= minLiveness && r.Liveness <= maxLiveness && r.Size <= maxSize &&
		r.SlotBytes >= r.Size*cellAlign && r.SlotBytes <= maxScratch/slots && r.SlotBytes%cellAlign == 0
}

// checkMember returns [ErrMismatch] if a rank disagrees with the roster on the version or the size.
func (r *roster) checkMember(rank int, m member) error {
	if m.Version != r.Version {
		return fmt.Errorf("%w: rank %d has version %d of the protocol, and rank 0 version %d; upgrade the older one", ErrMismatch, rank, m.Version, r.Version)
	}
	if m.Size != r.Size {
		return fmt.Errorf("%w: rank %d joined a group of %d, and rank 0 one of %d", ErrMismatch, rank, m.Size, r.Size)
	}
	return nil
}

// member is the label of a member key, which has no value. A rank keeps that key alive for as long as it is in the
// group.
type member struct {
	Version, Size int
	// Window is the ID of the window that the rank has attached, or 0.
	Window uint64
	// Left is set once the rank has closed the group without an error, and will read nothing more.
	Left bool
}

func memberOf(info kvstore.Info) (m member) {
	_ = json.Unmarshal(labelOf(info), &m) // a malformed label leaves m zero, which matches no roster
	return m
}

func (g *Group) rosterKey() string { return g.name + "/.group/roster" }

// keyPrefix returns the prefix of all keys of the current incarnation.
//
// No such key has a bare number as its last path element. It would look like a chunk of a Zarr array, and the client
// would then search for the array's metadata at each put with a TTL.
func (g *Group) keyPrefix() string { return g.name + "/.group/" + g.roster.Incarnation + "/" }

func (g *Group) memberKey(rank int) string { return fmt.Sprint(g.keyPrefix(), "member-", rank) }

// gaveUpKey returns the key that a rank writes when its join fails. It lets the other ranks tell a rank that gave up
// waiting from a rank that never came.
func (g *Group) gaveUpKey(rank int) string { return fmt.Sprint(g.keyPrefix(), "quitter-", rank) }

// register writes this rank's member key in the incarnation of r, and abandons any earlier incarnation. It first tries
// to attach the incarnation's window, so that the member key can tell rank 0 whether that worked.
func (g *Group) register(ctx context.Context, r roster) error {
	g.scratch.forget(g.memberKey(g.rank))
	g.window.close()
	g.roster, g.window = r, nil
	m := member{Version: version, Size: g.size}
	if r.checkMember(g.rank, m) == nil {
		g.window = attachWindow(ctx, g.client, g.keyPrefix()+"window", g.rank, g.size, r.SlotBytes)
	}
	if g.window != nil {
		m.Window = g.window.id
	}
	g.startRenewing(r.Liveness)
	return g.scratch.put(ctx, g.memberKey(g.rank), nil, encodeJSON(m), r.Liveness)
}

// leadJoin is rank 0's side of the join protocol. If the ranks disagree, it closes the roster with the reason.
func (g *Group) leadJoin(ctx context.Context) error {
	r := roster{Version: version, Incarnation: rand.Text(), Size: g.size, SlotBytes: g.options.slotBytes(), Liveness: g.options.liveness}
	// The roster key is renewed only during the join, and expires some time after it.
	defer g.scratch.forget(g.rosterKey())
	if err := g.register(ctx, r); err != nil {
		return err
	}
	if err := g.scratch.put(ctx, g.rosterKey(), encodeJSON(r), []byte("open"), r.Liveness); err != nil {
		return err
	}
	err := g.collectMembers(ctx, &r)
	if errors.Is(err, ErrMismatch) {
		r.Failure = new(newFailureNotice(0, err))
	} else if err != nil {
		return err
	}
	g.roster = r
	return errors.Join(err, g.scratch.put(ctx, g.rosterKey(), encodeJSON(r), []byte("closed"), 3*r.Liveness))
}

// mismatchGrace is how long rank 0 keeps the roster open after it has seen a mismatch. Only ranks that have registered
// learn why the join failed, so this gives late ranks a chance to.
const mismatchGrace = 2 * time.Second

// collectMembers waits until the member keys of all ranks exist at the same time, and then sets r.Owners and
// r.SharedMemory from them.
func (g *Group) collectMembers(ctx context.Context, r *roster) error {
	graceOver, endGrace := context.WithCancel(context.Background())
	defer endGrace()
	var once sync.Once
	var mismatch error
	noteMismatch := func(rank int, info kvstore.Info) bool {
		if err := r.checkMember(rank, memberOf(info)); err != nil {
			once.Do(func() {
				mismatch = err
				time.AfterFunc(mismatchGrace, endGrace)
			})
		}
		return true
	}
	// Watch all keys at once. If one rank has another size, some other rank may never come, and watching only that
	// rank would hide the mismatch.
	waiter := keyWaiter{client: g.client, key: g.memberKey, ranks: g.size, self: 0, watches: g.size, ready: noteMismatch}
	for {
		missing, err := waiter.await(ctx, graceOver)
		if mismatch != nil || err != nil {
			return errors.Join(mismatch, err)
		}
		if len(missing) > 0 {
			return g.absentRanksError(ctx, missing)
		}
		// Read all keys again, because a rank that came early may since have died or been restarted.
		members, err := statAll(ctx, g.client, g.size, g.memberKey)
		if err != nil {
			return err
		}
		r.Owners, r.SharedMemory = nil, g.window != nil
		for rank, read := range members {
			if m := memberOf(read.Info); read.Err == nil && r.checkMember(rank, m) == nil {
				r.Owners = append(r.Owners, ownerOf(read.Info))
				r.SharedMemory = r.SharedMemory && m.Window == g.window.id
			}
		}
		if len(r.Owners) == g.size {
			return nil
		}
		if members[0].Err != nil {
			// Rank 0's own key is lost, and the waiter above skips it. Wait until the renewal has written it again.
			if _, err := g.client.Wait(ctx, g.memberKey(0), kvstore.Generation{}); err != nil {
				return err
			}
		}
	}
}

// joinRoster is the side of the join protocol that every rank but 0 runs.
func (g *Group) joinRoster(ctx context.Context) error {
	var lastSeen roster
	for {
		// r stays zero if the roster is missing or malformed.
		var r roster
		text, info, err := g.client.Get(ctx, g.rosterKey())
		if err == nil && (json.Unmarshal(text, &r) != nil || !r.isValid()) {
			r = roster{}
		} else if err == nil {
			lastSeen = r
		}
		switch exists, registered := r.Incarnation != "", r.Incarnation == g.roster.Incarnation; {
		case err != nil && !errors.Is(err, kvstore.ErrNotFound): // handled below
		case exists && !r.isOpen() && registered:
			return g.acceptRoster(r)
		case exists && r.isOpen() && !registered:
			err = g.register(ctx, r)
		default:
			// There is no roster, or it belongs to an earlier job, or rank 0 is still waiting for other ranks.
			_, err = g.client.Wait(ctx, g.rosterKey(), info.Generation)
		}
		if err == nil || errors.Is(err, kvstore.ErrNotFound) {
			continue
		}
		if ctx.Err() != nil {
			return g.unfinishedJoinError(ctx, lastSeen)
		}
		return err
	}
}

// acceptRoster adopts the closed roster of the incarnation that this rank has registered in.
func (g *Group) acceptRoster(r roster) error {
	if r.Failure != nil {
		return r.Failure.err()
	}
	if err := r.checkMember(g.rank, member{Version: version, Size: g.size}); err != nil {
		return err
	}
	if slices.Index(r.Owners, g.scratch.owner) != g.rank || r.SharedMemory && g.window == nil {
		return errRankTaken
	}
	g.roster.Owners, g.roster.SharedMemory = r.Owners, r.SharedMemory
	return nil
}

// unfinishedJoinError returns the error of joinRoster once ctx has ended. If this rank is registered in the last roster
// that it saw, the error names the ranks that have no member key. Otherwise it names rank 0.
func (g *Group) unfinishedJoinError(ctx context.Context, lastSeen roster) error {
	what := "did not join"
	if lastSeen.Incarnation != "" && lastSeen.Incarnation == g.roster.Incarnation {
		if absent := g.ranksWithout(ctx, g.memberKey); len(absent) > 0 {
			return g.absentRanksError(ctx, absent)
		}
	} else if lastSeen.Incarnation != "" && lastSeen.Size != g.size {
		what = fmt.Sprintf("last led a group of %d, and did not join one of %d", lastSeen.Size, g.size)
	}
	return missingRanksError(ctx, []int{0}, what)
}

// absentRanksError names the absent ranks that never came. A rank that came, and gave up at an earlier deadline, is
// not the cause of the failure, so such ranks are named only if no other rank is absent.
func (g *Group) absentRanksError(ctx context.Context, absent []int) error {
	neverCame := slices.DeleteFunc(g.ranksWithout(ctx, g.gaveUpKey), func(rank int) bool { return !slices.Contains(absent, rank) })
	if len(neverCame) > 0 {
		absent = neverCame
	}
	return missingRanksError(ctx, absent, "did not join")
}

// ranksWithout returns the other ranks for which key does not exist, or nil if the store does not answer. It is called
// once ctx has ended, so await makes at most its final check.
func (g *Group) ranksWithout(ctx context.Context, key func(rank int) string) []int {
	exists := func(int, kvstore.Info) bool { return true }
	ranks, _ := keyWaiter{client: g.client, key: key, ranks: g.size, self: g.rank, ready: exists}.await(ctx, ctx)
	return ranks
}
