package transport

import (
	"testing"
	"time"
)

func TestOnlyALongStintWakesAnotherThread(t *testing.T) {
	var s Stint
	// The time asleep between two stints does not count.
	for range 3 {
		s.Continue()
		if s.relieved {
			t.Fatal("one piece of work has woken a thread")
		}
		s.End()
		time.Sleep(2 * maxUnwatched)
	}
	s.Continue()
	time.Sleep(2 * maxUnwatched)
	s.Continue()
	if !s.relieved {
		t.Error("a long stint has left the network unwatched")
	}
}
