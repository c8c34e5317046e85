package node

import (
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/kvstore"
)

// The replicator has no goroutine or timer of its own. The tasks in this file call it, each from one goroutine,
// and decide when to call it again.

// startTasks runs the tasks until the node begins to close.
func (p *peers) startTasks(group *sync.WaitGroup) {
	p.copyLimit = p.newPacer(p.config.CopyRate)
	tasks := []func(){
		p.updateRoles, p.backfill, p.moveUnreplicated, p.dropStaleCopies, p.expire, p.announceEvictions, p.followEvictions,
		p.recoverLostKeys, p.scrub, p.tidyStreams,
	}
	for _, task := range tasks {
		group.Go(task)
	}
}

// repeat runs step after each new map and each takeover, and again after the wait that it returns.
func (p *peers) repeat(step func() (wait time.Duration)) {
	for p.alive.Err() == nil {
		changed := p.wake.Next()
		retry.SleepUnless(p.alive, step(), changed)
	}
}

// updateRoles takes over the partitions that the map makes this node the primary of, and hands others over.
func (p *peers) updateRoles() {
	var wasBusy bool
	p.repeat(func() time.Duration {
		if p.replicator.Roles.Update(p.alive) {
			wasBusy = true
			// Another task may just have had a partition's lock, so the next try comes soon however long the lease is.
			return min(p.member.Lease()/100, 15*time.Millisecond)
		}
		if wasBusy {
			// The other tasks have passed over the partitions that were not served yet.
			wasBusy = false
			p.wake.Notify()
		}
		return p.member.IdleWait()
	})
}

// dropStaleCopies removes the keys of partitions that have moved away.
func (p *peers) dropStaleCopies() {
	p.repeat(func() time.Duration {
		// Keys that are not counted yet would be overlooked.
		if err := p.store.CountKeys(p.alive); err != nil {
			return time.Second
		}
		if p.replicator.StaleCopies.Drop(p.alive) {
			return p.member.Lease() / 10
		}
		return 2 * p.member.IdleWait()
	})
}

// tidyStreams closes the streams to other nodes that are of no more use. The pause is longer than an attempt to connect.
func (p *peers) tidyStreams() {
	for retry.Sleep(p.alive, 15*time.Second) == nil {
		p.closeStreams()
	}
}

// expire deletes the keys whose TTLs have ended.
func (p *peers) expire() {
	p.repeat(func() time.Duration {
		if p.replicator.Evictor.Expire(p.alive) {
			return 100 * time.Millisecond
		}
		return time.Second
	})
}

// keyCost is what a key counts for in a rate, beside its bytes. Small keys cost time, not bandwidth.
const keyCost = 2 << 10

// newPacer returns a function that is told of work just done, in bytes, and waits until that fits the rate.
func (p *peers) newPacer(bytesPerSecond int64) (pace func(bytes int64)) {
	// The burst lets the time that a round took count toward its cost, and no idle time beyond that is saved up.
	burst := int(min(max(bytesPerSecond/10, 1), 4<<20))
	limiter := rate.NewLimiter(rate.Limit(bytesPerSecond), burst)
	return func(bytes int64) {
		for left := int(bytes); left > 0 && p.alive.Err() == nil; left -= burst {
			_ = limiter.WaitN(p.alive, min(left, burst)) // it fails only when the node closes
		}
	}
}

// paceCopies is told of keys that have just been sent to another node, and waits until they fit the copy rate.
func (p *peers) paceCopies(keys int, bytes int64) {
	p.copied.Add(uint64(bytes))
	p.copyLimit(bytes + int64(keys)*keyCost)
}

// moveUnreplicated sends successors the values that only this node has.
func (p *peers) moveUnreplicated() {
	p.repeat(func() time.Duration {
		if p.replicator.Unreplicated.Run(p.alive, p.paceCopies) {
			return p.member.Lease() / 10
		}
		return p.member.IdleWait()
	})
}

// backfill brings learners up to date, at no more than the copy rate.
func (p *peers) backfill() {
	backoff := retry.NewBackoff(p.member.RetryWait(100), p.member.Lease()/2)
	p.repeat(func() time.Duration {
		found, finished := p.replicator.Backfiller.Run(p.alive, p.paceCopies)
		if found && finished == 0 {
			return backoff.NextBackOff()
		}
		// The lease may have changed, since a node learns its cluster's only as it joins.
		backoff = retry.NewBackoff(p.member.RetryWait(100), p.member.Lease()/2)
		if found {
			return 0
		}
		return p.member.IdleWait()
	})
}

// recoverLostKeys looks for lost keys when one is found, after each new map, and now and then while any is left.
func (p *peers) recoverLostKeys() {
	backoff := retry.NewBackoff(p.member.RetryWait(20), 4*p.member.Lease())
	for p.alive.Err() == nil {
		changed := p.wake.Next()
		var again <-chan time.Time
		lost, unanswered := p.replicator.LostKeys.Recover(p.alive)
		if unanswered {
			again = time.After(backoff.NextBackOff())
		} else {
			backoff = retry.NewBackoff(p.member.RetryWait(20), 4*p.member.Lease())
			if lost {
				again = time.After(4 * p.member.Lease())
			}
		}
		select {
		case <-changed:
		case <-p.keyLost:
		case <-again:
		case <-p.alive.Done():
		}
	}
}

const (
	// firstScrubAfter lets a node that has just started load its memory first.
	firstScrubAfter = 5 * time.Second
	// After a pass the scrub rests ten times as long as the pass took, within these bounds.
	minScrubRest, maxScrubRest = 30 * time.Second, 24 * time.Hour
)

// scrub reads the whole disk again and again, so that damage is repaired while another node still has the value.
func (p *peers) scrub() {
	if !p.store.Durable() {
		return
	}
	limit := p.newPacer(p.config.ScrubRate)
	pace := func(bytes int64) { limit(bytes + keyCost) }
	damaged := func(key string, g kvstore.Generation) { p.replicator.LostKeys.FoundDamage(p.alive, key, g) }
	for rest := firstScrubAfter; retry.Sleep(p.alive, rest) == nil; {
		if p.replicator.Map() == nil {
			continue
		}
		began := time.Now()
		if err := p.store.Scrub(p.alive, pace, damaged); err != nil {
			p.replicator.LostKeys.FoundUnlistable(err)
		}
		rest = min(max(10*time.Since(began), minScrubRest), maxScrubRest)
	}
}
