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

	"github.com/remotedram/remotedram/internal/protocol/layout"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/history"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
)

var errTooCalm = errors.New("the index did not grow, or the pool did not compact")

// race calls raceOnce, and tries again if the history was linearizable but the index did not grow or the pool did not
// compact. Whether they do depends on how the racers interleave.
func race(t *testing.T, program string, path testutil.Path, seed uint64, flags ...string) (err error) {
	t.Helper()
	for range 5 {
		err = raceOnce(t, program, path, seed, flags...)
		if !errors.Is(err, errTooCalm) {
			break
		}
		t.Log(err)
	}
	return err
}

// raceOnce runs three processes of the given actor program, with two racers each, against a new node, and checks
// their history. If the flags set a durability, the node gets a new data folder and the racers overflow its memory.
func raceOnce(t *testing.T, program string, path testutil.Path, seed uint64, flags ...string) error {
	t.Helper()
	command := "race"
	if slices.Contains(flags, "--durability") {
		command, flags = "overflow", append(flags, "--data-dir", t.TempDir())
	}
	node := path.Serve(t, append(flags, fmt.Sprint("--memory=", history.NodeMemory))...)
	defer node.Kill()
	if command == "overflow" {
		// The racers' small keys are soon spilled. With these, they outgrow the index's first segment before that.
		c := testutil.Shm.Dial(t, node.Addr)
		putMany(t, c, "idle/", layout.BucketsPerSegment*layout.SlotsPerBucket*3/4-40, pattern.MinSize)
		must(t, c.Close())
	}
	var actors []*testutil.Process
	for id := range 3 {
		actor := startActorBuild(t, program, path, node)
		defer actor.Kill()
		actors = append(actors, actor)
		actor.Send(command, seed, fewerInVM(500, 300), id+1)
	}
	// A process that is stopped for a moment is often in the middle of a read.
	random := rand.New(rand.NewPCG(seed, 0))
	busy := func(p *testutil.Process) bool { return !p.Answered() }
	// The index shrinks again when keys leave memory, so its size at the end does not show that it grew.
	var indexBytes uint64
	for start := time.Now(); slices.ContainsFunc(actors, busy) && time.Since(start) < testutil.Patience; {
		if indexBytes <= layout.SegmentSize && random.IntN(20) == 0 {
			indexBytes = testutil.Status(t, node.Addr).GetMemory().GetIndexBytes()
		}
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
	s := testutil.Status(t, node.Addr)
	t.Logf("%d compactions, %d bytes loaded", s.GetPool().GetCompactions(), s.GetDisk().GetLoadedBytes())
	switch err := history.Check(all, testutil.Patience); {
	case err != nil:
		return err
	case s.GetDisk() != nil && s.GetDisk().GetLoadedBytes() == 0:
		return fmt.Errorf("nothing came back from the disk: %v", s)
	case max(indexBytes, s.GetMemory().GetIndexBytes()) <= layout.SegmentSize || s.GetPool().GetMovedBytes() == 0:
		return fmt.Errorf("%w: %v", errTooCalm, s)
	}
	return nil
}

func TestHistoriesAreLinearizable(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		seed := testutil.Seed(t)
		for round := range fewerInVM(testutil.Repeats(1, 2), 1) {
			must(t, race(t, testutil.Program(t, "actor"), path, seed+uint64(round)))
		}
	})
}

func TestHistoriesAreLinearizableWhileSpilling(t *testing.T) {
	durabilities := map[testutil.Path]string{
		testutil.Shm: "async", testutil.TCP: "none", testutil.UCXOverTCP: "none", testutil.Emulated: "none", testutil.GRPC: "sync",
		testutil.RDMA: "async",
	}
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		must(t, race(t, testutil.Program(t, "actor"), path, testutil.Seed(t), "--durability", durabilities[path]))
	}, testutil.SomeOf(testutil.All, testutil.Shm, testutil.TCP, testutil.GRPC)...)
}

func TestHistoriesWithoutValidationAreNot(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		seed := testutil.Seed(t)
		for round := range uint64(30) {
			err := race(t, testutil.PlantedProgram(t, "actor", "no-validation"), path, seed+round)
			t.Log(err)
			if errors.Is(err, history.ErrNotLinearizable) {
				return
			}
		}
		t.Error("reads that were never validated passed the check")
	}, testutil.Shm, testutil.Emulated)
}
