package compound

import (
	"context"
	"log/slog"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/remotedram/remotedram/kvstore"
)

func TestPassesThinOutOnlyWhileANodeIsQuiet(t *testing.T) {
	var s schedule
	now := time.Unix(0, 0)
	// passes counts the passes in some seconds.
	passes := func(seconds int, settled bool, shortages uint64) (count int) {
		for range seconds {
			now = now.Add(time.Second)
			s.observe(now, settled, shortages)
			if s.isDue(now) {
				s.begin(now)
				s.end(true)
				count++
			}
		}
		return count
	}
	want := func(what string, got, want int) {
		t.Helper()
		if got != want {
			t.Errorf("%s has %d passes, want %d", what, got, want)
		}
	}
	want("a node with keys to sweep", passes(100, false, 0), 100)
	passes(3600, true, 0)
	want("the second quiet hour", passes(3600, true, 0), 12)

	s.begin(now)
	s.noteExpiry(now.Add(time.Hour))
	s.noteExpiry(now.Add(10 * time.Second))
	s.noteExpiry(time.Time{})
	s.end(true)
	want("the time before an owner expires", passes(10, true, 0), 0)
	want("the second after that", passes(1, true, 0), 1)
	want("the time after a refused write", passes(5, true, 1), 5)
}

// quietNode has one owner, and nothing to sweep.
type quietNode struct{ Node }

func (quietNode) Owners() map[string]uint64 { return map[string]uint64{"owner": 1} }
func (quietNode) Shortages() uint64         { return 0 }
func (quietNode) List(context.Context, kvstore.Query) (kvstore.Page, error) {
	return kvstore.Page{}, nil
}

// outageAtExpiry has a value until expires, and is out of reach for some seconds from then on.
type outageAtExpiry struct {
	Store
	expires time.Time
	// seenGone is set once a read has been told that the value is gone.
	seenGone atomic.Bool
}

func (s *outageAtExpiry) Read(_ context.Context, batch []Read) error {
	switch late := time.Since(s.expires); {
	case late < 0:
		batch[0].Info.Expires = s.expires
	case late < 5*time.Second:
		batch[0].Err = kvstore.ErrUnavailable
	default:
		batch[0].Err = kvstore.ErrNotFound
		s.seenGone.Store(true)
	}
	return batch[0].Err
}

func TestAPassThatFailsIsRepeatedSoon(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &outageAtExpiry{expires: time.Now().Add(time.Hour)}
		ctx, cancel := context.WithDeadline(t.Context(), s.expires.Add(15*time.Second))
		defer cancel()
		connect := func(context.Context) (Store, error) { return s, nil }
		new(Collector).Run(ctx, quietNode{}, connect, slog.Default())
		if !s.seenGone.Load() {
			t.Error("the collector has not noticed that the owner has expired")
		}
	})
}
