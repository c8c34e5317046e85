// Command planted builds programs that each contain one deliberate bug, so that tests can show that they notice it.
//
//	planted FOLDER [GO_BUILD_FLAG...]
//
// It runs at the root of the checkout, usually through `make planted`, and writes FOLDER/PROGRAM-BUG for each entry
// of the tables in bugs.go and releases.go. The checkout never changes: the edited files go into a temporary folder, and the go
// command's -overlay flag makes the compiler read them in place of the originals.
package main

import (
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
)

// buildCommands has, for each program, the go subcommand that builds it, and last its package.
var buildCommands = map[string][]string{
	"actor":      {"build", "./tests/actor"},
	"rdram":      {"build", "./cmd/rdram"},
	"simulation": {"test", "-c", "-vet=off", "./tests/simulation"},
}

func main() {
	log.SetFlags(0)
	if len(os.Args) < 2 {
		log.Fatal("usage: planted FOLDER [GO_BUILD_FLAG...]")
	}
	for _, b := range slices.Concat(bugs, releases) {
		if err := b.build(os.Args[1], os.Args[2:]); err != nil {
			log.Fatalf("cannot plant %s (see tests/planted/bugs.go): %v", b.name, err)
		}
	}
}

// build writes the bug's programs into a folder. The go command leaves alone those that are up to date.
func (b bug) build(folder string, flags []string) error {
	scratch, err := os.MkdirTemp("", "planted-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	overlay, err := b.writeOverlay(scratch)
	if err != nil {
		return err
	}
	for _, program := range b.programs {
		words := buildCommands[program]
		output := filepath.Join(folder, program+"-"+b.name)
		args := slices.Concat(words[:1], flags, []string{"-overlay", overlay, "-o", output}, words[1:])
		if text, err := exec.Command("go", args...).CombinedOutput(); err != nil {
			return fmt.Errorf("building %s: %w\n%s", program, err, text)
		}
	}
	return nil
}
