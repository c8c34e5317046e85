package quota

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/kvstore"
)

// A quota bounds the bytes under a prefix in the whole cluster, and each key counts at its primary. No write asks another
// node. Instead each node reports its own bytes when it renews its lease, and the leader answers with those of the others.
// Between two such reports a node adds only a small part of the quota, so together they overshoot it by little.

const (
	// Between two reports, all nodes together add no more than 1/slack of a quota, or one write each.
	slack = 32
	// countWait is how long writes under a quota wait for its count. After that, the count so far is taken for the whole.
	countWait = 2 * time.Second
)

// ErrUnknown refuses a write until the node has counted a quota's keys, or has heard from the leader again.
var ErrUnknown = errors.New("the use of a quota is not known yet")

// LimitError is the [kvstore.ErrFull] of a write that would pass a quota or the disk's limit.
type LimitError struct {
	// Quota says that the limit is the quota of Prefix.
	Quota  bool
	Prefix string
	// Limit names the limit, for the message.
	Limit string
	// Bytes is by how much the write would pass it.
	Bytes int64
	// ValueTooLarge means that the value alone would pass it, so no eviction can help.
	ValueTooLarge bool
}

func (e *LimitError) Error() string {
	return fmt.Sprintf("%v: the write would pass %s by %s", kvstore.ErrFull, e.Limit, humanize.IBytes(uint64(e.Bytes)))
}

func (e *LimitError) Unwrap() error { return kvstore.ErrFull }

// Promise is the bytes that one write has set aside in the quotas of its key. The zero Promise has none.
type Promise struct {
	tallies []*Tally
	bytes   int64
}

// Release gives the bytes back.
func (p *Promise) Release() {
	for _, t := range p.tallies {
		t.mu.Lock()
		t.promised -= p.bytes
		t.mu.Unlock()
	}
	p.tallies = nil
}

// charge adds bytes to what the node has of a quota. It releases the promise of them in the same step, so that no other
// write sees them twice, or not at all.
func (t *Tally) charge(bytes int64, p *Promise) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.own += bytes
	t.unreported += bytes
	if i := slices.Index(p.tallies, t); i >= 0 {
		t.promised -= p.bytes
		p.tallies = slices.Delete(p.tallies, i, i+1)
	}
}

// usable reports whether writes may go by the tally's count.
func (t *Tally) usable() bool { return t.counted.Load() || time.Since(t.created) > countWait }

// Promise sets aside, in p, the bytes by which a write makes a key's payload grow. It may return [ErrUnknown] or a
// [LimitError]. The caller must release p in any case. The write may pass a quota by credit, but by no more than its size.
//
// A lease always passes, since reading and replacing need one, and both work under a full quota.
func (l *Ledger) Promise(p *Promise, key string, oldPayload, newPayload, credit int64) error {
	v, growth := l.view.Load(), newPayload-oldPayload
	if !v.hasQuota || growth <= 0 || hidden.IsLease(key) {
		return nil
	}
	for i := range v.policies {
		if quota := &v.policies[i]; quota.Quota > 0 && strings.HasPrefix(key, quota.Prefix) {
			if err := quota.promise(growth, newPayload, credit, int64(len(v.m.Members))); err != nil {
				return err
			}
			p.tallies, p.bytes = append(p.tallies, quota.tally), growth
		}
	}
	return nil
}

// HasQuota reports whether any policy has a quota.
func (l *Ledger) HasQuota() bool { return l.view.Load().hasQuota }

// promise sets bytes aside in one quota, for a value with this payload in a cluster of so many nodes.
func (p *policy) promise(growth, payload, credit, nodes int64) error {
	t := p.tally
	t.mu.Lock()
	defer t.mu.Unlock()
	if nodes == 1 {
		t.setRemote(0)
	}
	// A node's first write after a report always passes this check, however large it is. Later ones must fit in its slack.
	added := max(t.unreported, 0) + t.promised
	if !t.usable() || !t.remoteKnown || nodes > 1 && added > 0 && added+growth > p.Quota/slack/nodes {
		return ErrUnknown
	} else if over := t.own + t.remote + t.promised + growth - p.Quota - min(credit, p.Quota); over > 0 {
		limit := fmt.Sprintf("the quota of %s for prefix %.200q", humanize.IBytes(uint64(p.Quota)), p.Prefix)
		return &LimitError{Quota: true, Prefix: p.Prefix, Limit: limit, Bytes: over, ValueTooLarge: payload > p.Quota}
	}
	t.promised += growth
	return nil
}

// setRemote takes a report of what the other nodes have. It needs mu.
func (t *Tally) setRemote(bytes int64) {
	t.remote, t.unreported, t.remoteKnown = max(bytes, 0), 0, true
}
