package chaos

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/history"
	"github.com/remotedram/remotedram/internal/testutil/seed"
)

// stripeAbove makes the clients stripe the two longest sizes of their values.
const stripeAbove, versionedName = 64 << 10, "versions"

// A striped put makes at most putWrites writes: its lease, its pieces, its manifest, the end of its lease, and the delete of the
// old pieces. A commit also writes a page.
const putWrites, commitWrites = 5, 6

// killWriters keeps starting writers that die at each of their writes in turn, until running ends and each has died once.
// It returns the puts, whose outcomes nobody knows.
func (c *chaos) killWriters(running context.Context, runSeed uint64) (puts []history.Op, _ error) {
	const steps = putWrites + commitWrites
	died := map[int]bool{}
	for n := 0; running.Err() == nil || len(died) < steps; n++ {
		step := n%steps + 1
		if running.Err() != nil && died[step] {
			continue
		} else if n > 1000*steps {
			return nil, fmt.Errorf("writers have died only at the steps %v", died)
		}
		line := fmt.Sprintln("commit-until-killed", versionedName, step-putWrites)
		if step <= putWrites {
			put := history.Op{Kind: history.Write, Key: fmt.Sprint(history.Prefix, runSeed, "/shared", n%8), Value: 1<<60 + uint64(n), Unknown: true, Call: history.Now()}
			puts, line = append(puts, put), fmt.Sprintln("put-until-killed", put.Key, step, put.Value)
		}
		writer := c.program(c.place(outside), "actor", c.seeds(), "tcp", "none", strconv.Itoa(stripeAbove))
		writer.Stdin = strings.NewReader(line)
		output, err := writer.CombinedOutput()
		if bytes.Contains(output, []byte("DATA RACE")) {
			return nil, fmt.Errorf("%s", output)
		}
		// A fault may end the writer before its step.
		if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.Sys().(syscall.WaitStatus).Signal() == syscall.SIGKILL {
			died[step] = true
		}
		time.Sleep(200 * time.Millisecond)
	}
	return puts, nil
}

func TestChaosWithStripesAndVersions(t *testing.T) { endureWithCompoundValues(t, "") }

func TestChaosWithStripesAndVersionsOnDisks(t *testing.T) {
	if !seed.Long() {
		t.Skip("this test runs in `make test-long`")
	}
	endureWithCompoundValues(t, "replicated")
}

func endureWithCompoundValues(t *testing.T, durability string) {
	runSeed, names := testutil.Seed(t), slices.Repeat(someOf(allFaults, "kill", "isolate", "drain"), seed.Runs())
	c := newChaos(t, "", "tcp", durability, runSeed, names)
	c.actorArguments = []string{strconv.Itoa(stripeAbove)}
	c.startAll(runSeed)
	followers := c.actors[2:]
	for _, follower := range followers {
		follower.Send("follow", versionedName)
		follower.Expect("ok")
	}
	running, stop := context.WithCancel(t.Context())
	defer stop()
	var killed []history.Op
	var killer errgroup.Group
	killer.Go(func() (err error) {
		killed, err = c.killWriters(running, runSeed)
		return err
	})
	c.inject(names)
	stop()
	must(t, killer.Wait())
	for _, follower := range followers {
		follower.Send("followed")
		answer := follower.Line()
		if checked, _ := strconv.Atoi(answer); checked == 0 {
			t.Fatalf("a follower of the versions said: %s", answer)
		}
		t.Logf("%s snapshots were checked", answer)
	}
	all := append(c.gather(), killed...)
	striped := acknowledged(slices.DeleteFunc(slices.Clone(all), func(op history.Op) bool { return op.Size <= stripeAbove }))
	t.Logf("%d operations, %d acknowledged striped puts, %d puts that were to be killed", len(all), striped, len(killed))
	if striped < 10 {
		t.Fatal("too little was written for the history to show anything")
	}
	must(t, checkHistory(all))

	testutil.Await(t, "the pieces of the dead writers to go", func() bool {
		time.Sleep(time.Second)
		c.actors[0].Send("garbage")
		return c.actors[0].Line() == "0"
	})
	// The count above sees only the pieces, and only on their primaries.
	must(t, c.command("rm", "--all").Run())
	testutil.Await(t, "the nodes to be empty", func() bool {
		time.Sleep(time.Second)
		status, err := c.command("status", "--json").Output()
		return err == nil && !regexp.MustCompile(`"(payload|staged|retained)_bytes":[1-9]`).Match(status)
	})
}
