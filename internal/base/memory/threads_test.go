package memory

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// cpusOf returns the CPUs on which a thread may run, or nil if it has ended. Thread 0 is the caller's.
func cpusOf(thread int) (cpus []int) {
	var mask unix.CPUSet
	if err := unix.SchedGetaffinity(thread, &mask); err != nil {
		return nil
	}
	for cpu := range maxCPUs {
		if mask.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	return cpus
}

// eventually polls until done returns true, and reports whether it has within a minute.
func eventually(done func() bool) bool {
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
	}
	return true
}

func TestPiecesRunAtOnceOnTheirCPUsAndNoThreadStaysBound(t *testing.T) {
	usable := cpusOf(os.Getpid())
	if len(usable) < 2 {
		t.Skip("this needs two CPUs")
	}
	p := Placement{teams: []team{{0, usable[:1]}, {1, usable[1:]}}, bind: true}
	// Several rounds make it likely that a goroutine starts on the main thread.
	for range 20 {
		var begun atomic.Int64
		err := p.Each(t.Context(), len(usable), func(piece, node int) error {
			if cpus := cpusOf(0); node != min(piece, 1) || !slices.Equal(cpus, p.teams[node].cpus) {
				t.Errorf("piece %d ran for node %d on CPUs %v", piece, node, cpus)
			}
			begun.Add(1)
			if !eventually(func() bool { return begun.Load() == int64(len(usable)) }) {
				return errors.New("the pieces did not run at once")
			}
			return nil
		})
		if err != nil {
			t.Fatal(err)
		}
	}
	isBound := func(task string) bool {
		thread, _ := strconv.Atoi(filepath.Base(task))
		cpus := cpusOf(thread)
		return cpus != nil && !slices.Equal(cpus, usable)
	}
	noneIsBound := func() bool {
		tasks, _ := filepath.Glob("/proc/self/task/*")
		return len(tasks) > 0 && !slices.ContainsFunc(tasks, isBound)
	}
	if !eventually(noneIsBound) {
		t.Error("a thread has kept its team's CPUs")
	}
}

func TestAnErrorOrTheContextStopsThePieces(t *testing.T) {
	p := Placement{teams: []team{{0, cpusOf(os.Getpid())[:1]}}, bind: true}
	for _, want := range []error{unix.ENOMEM, context.Canceled} {
		ctx, cancel := context.WithCancel(t.Context())
		var calls int
		err := p.Each(ctx, 10, func(int, int) error {
			calls++
			if errors.Is(want, context.Canceled) {
				cancel()
				return nil
			}
			return want
		})
		cancel()
		if !errors.Is(err, want) || calls != 1 {
			t.Errorf("got %v after %d pieces, want %v after one", err, calls, want)
		}
	}
}
