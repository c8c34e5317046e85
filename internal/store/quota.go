package store

import (
	"errors"
	"fmt"
	"strings"

	"github.com/dustin/go-humanize"
)

// SetRemoteUsage says what other nodes have of a prefix's quota.
func (s *Counts) SetRemoteUsage(prefix string, bytes int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, t := range s.ledger.tallies {
		if t.Prefix == prefix {
			t.elsewhere, t.unreported, t.heard = max(bytes, 0), 0, true
		}
	}
}

// ErrQuotaUnknown refuses a write until the node has counted a quota's keys, or has heard from the leader again.
var ErrQuotaUnknown = errors.New("the use of a quota is not known yet")

// quotaSlack: all nodes together add no more than this part of a quota, or a write each, between two reports.
const quotaSlack = 32

func (l *ledger) promise(c *Change) error {
	growth, nodes := c.growth(), int64(len(l.m.Members))
	for _, t := range l.tallies {
		if t.Quota == 0 || growth <= 0 || !strings.HasPrefix(c.Key, t.Prefix) {
			continue
		}
		if nodes == 1 {
			t.elsewhere, t.unreported, t.heard = 0, 0, true
		}
		added := max(t.unreported, 0) + t.promised
		if !t.usable() || !t.heard || nodes > 1 && added > 0 && added+growth > t.Quota/quotaSlack/nodes {
			return ErrQuotaUnknown
		} else if over := t.led.Bytes + t.elsewhere + t.promised + growth - t.Quota; over > 0 {
			limit := fmt.Sprintf("the quota of %s for prefix %.200q", humanize.IBytes(uint64(t.Quota)), t.Prefix)
			return &LimitError{Quota: true, Prefix: t.Prefix, Bytes: over, ValueTooLarge: c.next().Payload > t.Quota, limit: limit}
		}
		t.promised, c.quotas = t.promised+growth, append(c.quotas, t)
	}
	return nil
}
