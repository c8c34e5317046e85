package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"runtime/pprof"
	"time"

	"github.com/remotedram/remotedram/internal/testutil/jobs"
)

// jobsTimeout is shorter than a test's patience, so that a job which hangs can say where.
const jobsTimeout = 100 * time.Second

// startJobs does the work of a round of package jobs. The file at path has a [jobs.Cluster] as JSON.
func (a *actor) startJobs(ctx context.Context, path string, round uint64) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	var cluster jobs.Cluster
	if err := json.Unmarshal(text, &cluster); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, jobsTimeout)
	defer cancel()
	a.jobs, err = jobs.Work(ctx, a.Client, cluster, round)
	return err
}

// checkJobs ends the round that startJobs began.
func (a *actor) checkJobs(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, jobsTimeout)
	defer cancel()
	round := a.jobs
	a.jobs = nil
	return round.Check(ctx)
}

// collectGarbage returns all free memory to the system. Its answer is this process's goroutines and the bytes of its live heap.
// It also writes profiles of both, to files whose paths start with prefix.
func collectGarbage(prefix string) (answer string, _ error) {
	// It takes two collections to empty the pools of buffers. FreeOSMemory makes the second.
	runtime.GC()
	debug.FreeOSMemory()
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	answer = fmt.Sprint(runtime.NumGoroutine(), memory.HeapAlloc)
	for _, name := range []string{"heap", "goroutine"} {
		var profile bytes.Buffer
		_ = pprof.Lookup(name).WriteTo(&profile, 0) // a buffer takes every write
		if err := os.WriteFile(prefix+name, profile.Bytes(), 0o600); err != nil {
			return "", err
		}
	}
	return answer, nil
}
