package cluster

import "time"

// repeat runs a chore after each new map, and again after the wait that it returns.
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
	m.repeat(func() time.Duration {
		if m.Tend(m.alive) {
			return m.Lease() / 100
		}
		return m.idle()
	})
}

func (m *Member) sweep() {
	m.repeat(func() time.Duration {
		// Keys that are not counted yet would not be swept.
		if err := m.config.Store.Count(m.alive); err != nil {
			return time.Second
		} else if m.Sweep(m.alive) {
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

func (m *Member) teach() {
	var due time.Time
	pace := func(keys int, bytes int64) {
		m.copied.Add(uint64(bytes))
		cost := time.Duration(float64(bytes+int64(keys)*keyCost) / float64(m.config.CopyRate) * float64(time.Second))
		// The copy itself took some of its time. Idle time is not saved up.
		if earliest := time.Now().Add(-cost); due.Before(earliest) {
			due = earliest
		}
		due = due.Add(cost)
		m.pause(time.Until(due))
	}
	var rest time.Duration
	m.repeat(func() time.Duration {
		switch found, taught := m.Teach(m.alive, pace); {
		case !found:
			rest = m.idle()
		case taught > 0:
			rest = 0
		default:
			rest = min(max(2*rest, m.Lease()/100), m.Lease()/2)
		}
		return rest
	})
}
