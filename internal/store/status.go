package store

import (
	"fmt"
	"strings"
	"time"

	"github.com/remotedram/remotedram/proto"
)

// Keys returns how many the node has, resident or not.
func (s *Store) Keys() uint64 {
	if s.disk == nil {
		return s.table.Stats().Keys
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return uint64(s.budget.keys)
}

// Status returns nil without a disk.
func (s *Store) Status() *proto.DiskStatus {
	if s.disk == nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	status := &proto.DiskStatus{
		Durability: Durabilities[s.config.Durability], LimitBytes: uint64(min(s.budget.limit, s.budget.physical)), UsedBytes: uint64(s.budget.used),
		ColdKeys: uint64(s.coldKeys()), PendingWrites: uint64(len(s.journal.queue)),
		SpilledBytes: s.spilled.Load(), LoadedBytes: s.loaded.Load(), DamagedReads: s.damaged.Load(), ScrubbedBytes: s.scrubbed.Load(),
		Unlistable: s.unlistable.Load(),
	}
	if s.journal.problem != nil {
		status.Problem = strings.ToValidUTF8(s.journal.problem.Error(), "?")
	} else if s.disk.Stalled() {
		status.Problem = "no space is left on its device"
	} else if stuck := s.disk.Stuck(); stuck > MaxWait {
		status.Problem = fmt.Sprintf("it has not answered for %v", stuck.Round(time.Second))
	}
	return status
}
