package replication

import (
	"slices"
	"sync/atomic"
	"testing"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
)

func TestASilentLearnerIsWaitedForOnlyWhereItsCopyIsComplete(t *testing.T) {
	const learner = 2
	const failed, copying, complete = 0, 1, 2
	entry := &clustermap.Partition{Replicas: []clustermap.NodeID{1}, Epoch: 1, Learner: learner, LearnerSince: 1}
	// A refusal concerns only its own partition.
	for result, stillCopying := range map[error]bool{ErrNoAnswer: false, request.ErrMoved: true} {
		s, silent := &sender{nodeState: &nodeState{partitions: make([]partitionState, 3)}}, new(atomic.Bool)
		write := func(number int) *update {
			return newUpdate(partitionEpoch{number, 1}, request.RoundWrite, "k", request.WriteID{})
		}
		for number := range s.partitions {
			s.partitions[number].progress.Store(&learnerProgress{learner: learner, epoch: 1, since: 1, complete: number == complete, silent: silent})
		}
		s.handleAck(write(failed), learner, result, 0)
		for number, want := range map[int]bool{failed: false, copying: stillCopying, complete: true} {
			sent := slices.Contains(s.followers(entry, write(number)), learner)
			// A learner that is not sent a write must lose its progress, or it would become a replica without that write.
			if kept := s.partitions[number].progressOf(entry) != nil; sent != want || kept != want {
				t.Errorf("after %q, partition %d sends to the learner: %v, and keeps its progress: %v", result, number, sent, kept)
			}
		}
	}
}
