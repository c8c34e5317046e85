package memory

import (
	"context"
	"os"
	"runtime"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

// Each calls work for each of count equal pieces of the space, which are numbered from its start. It uses a thread for
// each of the placement's CPUs. A call runs on the CPUs for its piece, and node is the NUMA node that those work for.
//
// After an error, or once ctx has ended, Each begins no more pieces. It waits for those under way, and returns the first error.
func (p Placement) Each(ctx context.Context, count int, work func(piece, node int) error) error {
	threads, ctx := errgroup.WithContext(ctx)
	for _, s := range p.divide(count) {
		var taken atomic.Int64
		takePieces := func() error {
			for {
				i := int(taken.Add(1)) - 1
				if i >= s.count {
					return nil
				}
				if err := ctx.Err(); err != nil {
					return err
				}
				if err := work(s.first+i*s.step, s.node); err != nil {
					return err
				}
			}
		}
		for range min(len(s.cpus), s.count) {
			threads.Go(func() error { return p.runFor(s.team, takePieces) })
		}
	}
	return threads.Wait()
}

// runFor calls work on a thread that is set up for a team.
func (p Placement) runFor(t team, work func() error) error {
	if !p.bind {
		return work()
	}
	return onDisposableThread(func() error {
		// A sandbox may refuse this, or the cpuset may have shrunk. The work is then only further from its pages.
		_ = unix.SchedSetaffinityDynamic(0, cpuMaskOf(t.cpus))
		if p.interleave {
			if err := preferNUMANode(t.node); err != nil {
				return err
			}
		}
		return work()
	})
}

// cpuMaskOf returns a set of CPUs in the kernel's form. A [unix.CPUSet] has room for only the first 1,024.
func cpuMaskOf(cpus []int) unix.CPUSetDynamic {
	mask := unix.NewCPUSet(maxCPUs)
	for _, cpu := range cpus {
		mask.Set(cpu)
	}
	return mask
}

// canPreferNodes reports whether a thread may choose the NUMA node from which it takes pages.
func (p Placement) canPreferNodes() bool {
	err := onDisposableThread(func() error { return preferNUMANode(p.teams[0].node) })
	return err == nil
}

// onDisposableThread calls work on a thread that ends afterwards, so that no other goroutine inherits the affinity or the
// memory policy that work gives it.
func onDisposableThread(work func() error) error {
	result := make(chan error)
	go func() {
		// Go ends the thread of a goroutine that returns while locked to it.
		runtime.LockOSThread()
		if unix.Gettid() != os.Getpid() {
			result <- work()
			return
		}
		// The main thread cannot end, and its affinity counts as the process's. Holding it makes the next try get another.
		defer runtime.UnlockOSThread()
		result <- onDisposableThread(work)
	}()
	return <-result
}
