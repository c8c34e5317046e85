package tests

import (
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/layout"
	"github.com/remotedram/remotedram/internal/testbed"
	"github.com/remotedram/remotedram/internal/testbed/history"
)

// race has three processes of two racers each loose on a new node, and checks their history.
func race(t *testing.T, build string, path testbed.Path, seed uint64) error {
	t.Helper()
	node := path.Serve(t, fmt.Sprint("--memory=", history.NodeMemory))
	defer node.Kill()
	var actors []*testbed.Process
	for id := range 3 {
		actor := startActor(t, build, path, node)
		defer actor.Kill()
		actors = append(actors, actor)
		actor.Send("race", seed, fewerInVM(500, 160), id+1)
	}
	// A process that is stopped for a moment is often in the middle of a read.
	random := rand.New(rand.NewPCG(seed, 0))
	busy := func(p *testbed.Process) bool { return !p.Answered() }
	for start := time.Now(); slices.ContainsFunc(actors, busy) && time.Since(start) < testbed.Patience; {
		actor := actors[random.IntN(len(actors))]
		actor.Signal(syscall.SIGSTOP)
		time.Sleep(time.Duration(random.IntN(3000)) * time.Microsecond)
		actor.Resume()
	}
	var all []history.Op
	for _, actor := range actors {
		var ops []history.Op
		if line := actor.Line(); json.Unmarshal([]byte(line), &ops) != nil {
			return fmt.Errorf("a racer failed: %s", line)
		}
		all = append(all, ops...)
	}
	if s := testbed.Status(t, node.Addr); s.GetMemory().GetIndexBytes() <= layout.SegmentSize || s.GetPool().GetMovedBytes() == 0 {
		t.Fatalf("the index did not grow, or the pool did not compact: %v", s)
	}
	return history.Check(all, testbed.Patience)
}

func TestHistoriesAreLinearizable(t *testing.T) {
	testbed.Run(t, func(t *testing.T, path testbed.Path) {
		seed := testbed.Seed(t)
		for round := range fewerInVM(2, 1) {
			must(t, race(t, "actor", path, seed+uint64(round)))
		}
	})
}

func TestHistoriesWithoutValidationAreNot(t *testing.T) {
	testbed.Run(t, func(t *testing.T, path testbed.Path) {
		seed := testbed.Seed(t)
		for round := range uint64(30) {
			t.Setenv("RDRAM_TEST_PLANTED", "no-validation")
			err := race(t, "planted_actor", path, seed+round)
			if t.Log(err); errors.Is(err, history.ErrNotLinearizable) {
				return
			}
		}
		t.Error("reads that were never validated passed the check")
	}, testbed.Shm, testbed.Emulated)
}
