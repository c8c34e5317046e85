package simulation

import (
	"flag"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

var hasBug = flag.Bool("has-bug", false, "this build has a planted bug, which the simulation must find")

// foundMark starts the line that a build with a planted bug logs once the simulation has found the bug.
const foundMark = "found the bug"

// TestPlantedBugsAreFound runs, for each bug, a build of these tests that has the bug. `make planted` makes those
// builds from the table in tests/planted.
func TestPlantedBugsAreFound(t *testing.T) {
	folder := os.Getenv("RDRAM_TEST_BUGGY_PROGRAMS")
	if folder == "" && os.Getenv("CI") == "" {
		t.Skip("RDRAM_TEST_BUGGY_PROGRAMS is not set; run this test with make test-simulation")
	}
	bugs := []string{"no-lease-check", "early-ack", "old-epoch", "early-drop", "trust-any-copy", "no-lone-sync", "no-results", "stale-learner"}
	for _, bug := range bugs {
		t.Run(bug, func(t *testing.T) {
			t.Parallel()
			program := filepath.Join(folder, "simulation-"+bug)
			output, err := exec.CommandContext(t.Context(), program, "-has-bug", "-test.v", "-test.run=^TestSomeSeedFindsTheBug$").CombinedOutput()
			if err != nil || !strings.Contains(string(output), foundMark) {
				t.Errorf("%s did not report the bug: %v", program, err)
			}
			t.Logf("%s", output)
		})
	}
}

// TestSomeSeedFindsTheBug is the part of TestPlantedBugsAreFound that runs inside a build with a bug.
func TestSomeSeedFindsTheBug(t *testing.T) {
	if !*hasBug {
		t.Skip("TestPlantedBugsAreFound runs this test in the builds that have a bug")
	}
	for run := range 2000 {
		if _, failure := simulate(rand.Uint64()); failure != nil {
			t.Logf("%s after %d seeds: %.100v", foundMark, run+1, failure)
			return
		}
	}
	t.Fatal("the simulation passed")
}
