package compound

import "time"

// schedule spaces out a collector's passes while nothing happens on its node. A pass asks the primary of every owner, so
// without this a node that merely keeps pieces would keep a session with all those nodes.
//
// The only garbage that then waits is that of an owner which has changed on another node without its client's sweep. It waits
// for at most an eighth of the time for which the node has been quiet, and never once the node lacks room.
type schedule struct {
	// quietSince is when the node last had keys to sweep, or lacked room. lastPass is when the latest pass began.
	quietSince, lastPass time.Time
	shortages            uint64
	// firstExpiry is the earliest time at which an owner of the latest pass expires, or zero.
	firstExpiry time.Time
	// incomplete is whether the latest pass has missed some owner, whose expiry is then unknown.
	incomplete bool
}

// maxQuietRest is the longest time between two passes.
const maxQuietRest = 5 * time.Minute

// observe is told what the node's state is now.
func (s *schedule) observe(now time.Time, settled bool, shortages uint64) {
	if !settled || shortages != s.shortages {
		s.quietSince, s.shortages = now, shortages
	}
}

func (s *schedule) isDue(now time.Time) bool {
	expired := !s.firstExpiry.IsZero() && now.After(s.firstExpiry)
	return expired || s.incomplete || now.Sub(s.lastPass) >= min(now.Sub(s.quietSince)/8, maxQuietRest)
}

// begin records the start of a pass.
func (s *schedule) begin(now time.Time) {
	s.lastPass, s.firstExpiry, s.incomplete = now, time.Time{}, true
}

// end records whether the pass has reached all owners. A pass that never ends has not.
func (s *schedule) end(complete bool) { s.incomplete = !complete }

// noteExpiry is given the expiry of each owner in a pass, which is zero if it has none.
func (s *schedule) noteExpiry(expires time.Time) {
	if !expires.IsZero() && (s.firstExpiry.IsZero() || expires.Before(s.firstExpiry)) {
		s.firstExpiry = expires
	}
}
