package store

import (
	"fmt"
	"strings"
	"time"

	"github.com/remotedram/remotedram/internal/store/memtable"
	"github.com/remotedram/remotedram/proto"
)

// Capacity returns how many bytes the node is meant to store: its disk's limit, or else its memory.
func (s *Store) Capacity() uint64 {
	if s.disk != nil {
		return uint64(s.budget.limit)
	}
	return s.Geometry().Size
}

// SpaceUsage returns about how many bytes the keys take, and how many more would fit. What may be evicted counts as free.
func (s *Store) SpaceUsage() (used, free int64) {
	pool := s.table.Stats().Pool
	s.mu.Lock()
	defer s.mu.Unlock()
	used, capacity := int64(pool.Used), int64(pool.Capacity)
	if s.disk != nil {
		used, capacity = s.budget.used, min(s.budget.limit, s.budget.physical.Load())
	}
	used = max(used-s.counts.Evictable(""), 0)
	return used, max(capacity-used, 0)
}

// SavedChanges returns how many changes of keys the folder has committed, in all its incarnations.
func (s *Store) SavedChanges() uint64 { return s.queue.savedChanges.Load() }

// Stuck returns for how long the disk has had work and has finished none of it.
func (s *Store) Stuck() time.Duration {
	if s.disk == nil {
		return 0
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.queue.problem != nil {
		return time.Since(s.queue.problemSince)
	}
	return s.disk.Stuck()
}

// Stats is what a store tells an operator about itself.
type Stats struct {
	// Keys counts all keys, resident or not.
	Keys   uint64
	Memory memtable.Stats
	// Disk is nil without a disk.
	Disk *proto.DiskStatus
}

// Stats returns the store's statistics.
func (s *Store) Stats() Stats {
	memory := s.table.Stats()
	if s.disk == nil {
		return Stats{Keys: memory.Keys, Memory: memory}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	status := &proto.DiskStatus{
		Durability: Durabilities[s.config.Durability], Unlistable: s.unlistable.Load(), DamagedReads: s.damagedReads.Load(),
		LimitBytes: uint64(min(s.budget.limit, s.budget.physical.Load())), UsedBytes: uint64(s.budget.used),
		ColdKeys: uint64(s.budget.coldKeys()), PendingWrites: uint64(len(s.queue.entries)),
		SpilledBytes: s.spilledBytes.Load(), LoadedBytes: s.loadedBytes.Load(), ScrubbedBytes: s.scrubbedBytes.Load(),
	}
	if s.queue.problem != nil {
		status.Problem = strings.ToValidUTF8(s.queue.problem.Error(), "?")
	} else if s.disk.Stalled() {
		status.Problem = "no space is left on its device"
	} else if stuck := s.disk.Stuck(); stuck > MaxWait {
		status.Problem = fmt.Sprintf("it has not answered for %v", stuck.Round(time.Second))
	}
	return Stats{Keys: uint64(s.budget.keys), Memory: memory, Disk: status}
}
