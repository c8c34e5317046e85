package membership

import (
	"time"

	"github.com/remotedram/remotedram/kvstore"
)

// repeat runs a chore after each new map and each takeover, and again after the wait that it returns.
func (m *Member) repeat(chore func() (wait time.Duration)) {
	for m.alive.Err() == nil {
		news := *m.world.news.Load()
		m.world.sleepUnless(m.alive, news, chore())
	}
}

// idle returns the wait of a chore that found nothing to do. Only a new map gives a node that is alone any.
func (m *Member) idle() time.Duration {
	if m.alone() {
		return time.Minute
	}
	return m.Lease() / 4
}

func (m *Member) alone() bool {
	current := m.Map()
	return current != nil && len(current.Members) == 1
}

func (m *Member) tend() {
	var wasBusy bool
	m.repeat(func() time.Duration {
		if m.UpdateRoles(m.alive) {
			wasBusy = true
			// Another chore may just have had a partition's lock, so the next try comes soon however long the lease is.
			return min(m.Lease()/100, 15*time.Millisecond)
		}
		if wasBusy {
			// The other chores have passed over the partitions that were not served yet.
			wasBusy = false
			m.world.wakeSleepers()
		}
		return m.idle()
	})
}

func (m *Member) sweep() {
	m.repeat(func() time.Duration {
		// Keys that are not counted yet would not be swept.
		if err := m.config.Store.Count(m.alive); err != nil {
			return time.Second
		} else if m.DropStaleCopies(m.alive) {
			return m.Lease() / 10
		}
		return 2 * m.idle()
	})
}

func (m *Member) expire() {
	m.repeat(func() time.Duration {
		if m.Expire(m.alive) {
			return 100 * time.Millisecond
		}
		return time.Second
	})
}

// keyCost is what a key counts for in the copy rate, beside its bytes: small ones cost time, not bandwidth.
const keyCost = 2 << 10

// limiter spreads work over time.
type limiter struct {
	member *Member
	// rate is in bytes a second, and due is when the work so far has been paid for.
	rate int64
	due  time.Time
}

// spend returns once work of that size, which has just been done, has taken its time.
func (l *limiter) spend(bytes int64) {
	cost := time.Duration(float64(bytes) / float64(l.rate) * float64(time.Second))
	// The work itself took some of its time. Idle time is not saved up.
	if earliest := time.Now().Add(-cost); l.due.Before(earliest) {
		l.due = earliest
	}
	l.due = l.due.Add(cost)
	// A shorter pause would cost more than it saves, and is made up for later.
	if wait := time.Until(l.due); wait > time.Millisecond {
		l.member.pause(wait)
	}
}

func (m *Member) teach() {
	limit := limiter{member: m, rate: m.config.CopyRate}
	pace := func(keys int, bytes int64) {
		m.copied.Add(uint64(bytes))
		limit.spend(bytes + int64(keys)*keyCost)
	}
	var rest time.Duration
	m.repeat(func() time.Duration {
		switch found, taught := m.Backfill(m.alive, pace); {
		case !found:
			rest = m.idle()
		case taught > 0:
			rest = 0
		default:
			rest = min(max(2*rest, m.retryWait(100)), m.Lease()/2)
		}
		return rest
	})
}

// heal looks for lost keys when one is found, after each new map, and now and then for as long as any is left.
func (m *Member) heal() {
	for rest := time.Duration(0); m.alive.Err() == nil; {
		news := *m.world.news.Load()
		var again <-chan time.Time
		switch lost, unanswered := m.RecoverLostKeys(m.alive); {
		case unanswered:
			rest = min(max(2*rest, m.retryWait(20)), 4*m.Lease())
			again = time.After(rest)
		case lost:
			rest, again = 0, time.After(4*m.Lease())
		default:
			rest = 0
		}
		select {
		case <-news:
		case <-m.world.losses:
		case <-again:
		case <-m.alive.Done():
		}
	}
}

const (
	// firstScrubAfter lets a node that has just started load its memory first.
	firstScrubAfter = 5 * time.Second
	// After a pass the scrub rests ten times as long as that took, within these bounds.
	minScrubRest, maxScrubRest = 30 * time.Second, 24 * time.Hour
)

// scrub reads the whole disk again and again, so that damage is healed while another node still has the value.
func (m *Member) scrub() {
	if !m.config.Store.Durable() {
		return
	}
	limit := limiter{member: m, rate: m.config.ScrubRate}
	pace := func(bytes int64) { limit.spend(bytes + keyCost) }
	damaged := func(key string, generation kvstore.Generation) { m.FoundDamage(m.alive, key, generation) }
	for rest := firstScrubAfter; m.pause(rest); {
		if m.Map() == nil {
			continue
		}
		began := time.Now()
		if err := m.config.Store.Scrub(m.alive, pace, damaged); err != nil {
			m.FoundUnlistable(err)
		}
		rest = min(max(10*time.Since(began), minScrubRest), maxScrubRest)
	}
}
