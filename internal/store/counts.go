package store

import (
	"context"
	"errors"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/store/quota"
	"github.com/remotedram/remotedram/kvstore"
)

// ErrQuotaUnknown refuses a write until the node has counted a quota's keys, or has heard from the leader again.
var ErrQuotaUnknown = quota.ErrUnknown

// Fingerprint returns what one write adds to the digest of a [Count].
func Fingerprint(generation kvstore.Generation) uint64 { return quota.Fingerprint(generation) }

// Counts returns the counts of the store's keys.
func (s *Store) Counts() *Counts { return &s.counts }

// SetMap gives the store the cluster map, whose partitions and policies the keys are counted by. The disk keeps the map
// too. SetMap must come before the first change, and before any change that follows from a newer map.
func (s *Store) SetMap(self clustermap.NodeID, m *clustermap.Map) {
	empty := s.table.Keys() == 0 && !s.hasCold.Load()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ledger.Map() == nil {
		s.queue.mapVersion = 0 // a newer map on the disk is of an era that never began
	}
	s.ledger.SetMap(self, m, empty)
	s.queue.enqueueMap(m)
}

// CountKeys counts the keys that are older than their prefix's count: after a restart, or for a new policy. A count that
// meets damage stays incomplete. Only one goroutine may call it.
func (s *Store) CountKeys(ctx context.Context) error {
	for ctx.Err() == nil {
		s.mu.Lock()
		tally, q := s.ledger.BeginPage(s.queue.staged)
		s.mu.Unlock()
		if tally == nil {
			return nil
		}
		page, err := s.page(Wait{Context: ctx}, q, keepAll)
		s.mu.Lock()
		s.ledger.EndPage(tally, page, err)
		s.mu.Unlock()
		if err != nil && !errors.Is(err, kvstore.ErrDataLost) {
			return err
		}
	}
	return ctx.Err()
}
