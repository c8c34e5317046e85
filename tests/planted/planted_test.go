package main

import (
	"os"
	"os/exec"
	"testing"
)

// Without cgo, the packages compile on any machine, and share the build cache with `make lint-go`.
func TestEveryBugAppliesAndCompiles(t *testing.T) {
	t.Chdir("../..")
	for _, b := range bugs {
		t.Run(b.name, func(t *testing.T) {
			overlay, err := b.writeOverlay(t.TempDir())
			if err != nil {
				t.Fatal(err)
			}
			build := exec.Command("go", "build", "-trimpath", "-overlay", overlay, "./"+b.dir)
			build.Env = append(os.Environ(), "CGO_ENABLED=0")
			if output, err := build.CombinedOutput(); err != nil {
				t.Fatalf("%v:\n%s", err, output)
			}
		})
	}
}

func TestAnEditNeedsExactlyOneMatch(t *testing.T) {
	const code = "// a < b\nif a < // why\n\tb {\n\tf(aa)\n\tf(aa)\n}\n"
	for old, want := range map[string]string{
		"a < b": "// a < b\nif X {\n\tf(aa)\n\tf(aa)\n}\n",
		"f(aa)": "", // occurs twice
		"f(a":   "", // is only part of a token
	} {
		sources := map[string]string{"file.go": code}
		_, err := edit{old: old, new: "X"}.apply(sources)
		if (err != nil) != (want == "") || err == nil && sources["file.go"] != want {
			t.Errorf("replacing %q gave %q, %v", old, sources["file.go"], err)
		}
	}
}
