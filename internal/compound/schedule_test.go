package compound

import (
	"testing"
	"time"
)

func TestPassesThinOutOnlyWhileANodeIsQuiet(t *testing.T) {
	var s schedule
	now := time.Unix(0, 0)
	// passes counts the passes in some seconds.
	passes := func(seconds int, settled bool, fullReplies uint64) (count int) {
		for range seconds {
			now = now.Add(time.Second)
			s.observe(now, settled, fullReplies)
			if s.isDue(now) {
				s.begin(now)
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
	want("the time before an owner expires", passes(10, true, 0), 0)
	want("the second after that", passes(1, true, 0), 1)
	want("the time after a refused write", passes(5, true, 1), 5)
}
