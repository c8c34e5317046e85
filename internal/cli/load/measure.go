package load

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
)

// The values of [Workload.Op]. In Mixed, one call in ten is a put and the others are gets.
const (
	Get   = "get"
	Put   = "put"
	Mixed = "mixed"
)

// Workload says what to do with a set.
type Workload struct {
	Op string
	// Batch is the number of keys in one call, at least 1.
	Batch    int
	Zipf     bool
	Duration time.Duration
}

// Result is what [Set.Measure] found.
type Result struct {
	// Operations counts keys, and Rate is keys per second. P50 and P99 are latencies of whole calls, so of batches.
	Operations int64
	Rate       float64
	P50, P99   time.Duration
}

const (
	// maxSamples bounds the latencies that one worker keeps.
	maxSamples = 1 << 16
	// maxFullCheck is the longest value whose every byte a timed get compares. For a longer value, the comparison
	// would take most of the measured time.
	maxFullCheck = 4 << 10
	// The workers together draw about drawnKeys keys at once, and each at least minDrawnKeys. If each of many workers drew
	// more, a short run would spend much of its time on keys that it never uses.
	drawnKeys, minDrawnKeys = 256, 16
)

// worker is the state of one goroutine of [Set.Measure].
type worker struct {
	Caller
	calls int64
	// drawSize is how many keys the worker draws at once, a multiple of the batch.
	drawSize int
	// drawing is the time spent on choosing keys, which should not count against the store.
	drawing time.Duration
	// samples has the latency of one call in every stride, which is a power of two.
	samples []time.Duration
	stride  int64
}

// loop makes calls until load.Duration has passed since start, and at least one. It reads the clock once per call:
// the end of one call is the start of the next.
func (w *worker) loop(ctx context.Context, s *Set, load Workload, start time.Time) (err error) {
	var drawn, call Call
	for next, before := 0, time.Since(start); err == nil && (before < load.Duration || w.calls == 0); next += load.Batch {
		if next == len(drawn.Keys) {
			s.drawMany(&drawn, w.drawSize, load.Zipf)
			now := time.Since(start)
			w.drawing += now - before
			next, before = 0, now
		}
		call.Numbers, call.Keys = drawn.Numbers[next:][:load.Batch], drawn.Keys[next:][:load.Batch]
		if load.Op == Put || load.Op == Mixed && rand.IntN(10) == 0 {
			err = s.put(ctx, w.Caller, &call)
		} else {
			err = s.get(ctx, w.Caller, &call, len(s.pattern) <= maxFullCheck)
		}
		after := time.Since(start)
		w.record(after - before)
		before = after
	}
	return err
}

// record counts a call, and keeps its latency if it falls on the stride. When the samples are full, it drops every
// other one and doubles the stride, so that they stay spread evenly over the whole run.
func (w *worker) record(latency time.Duration) {
	w.calls++
	if (w.calls-1)&(w.stride-1) != 0 {
		return
	}
	if len(w.samples) == maxSamples {
		for i := range maxSamples / 2 {
			w.samples[i] = w.samples[2*i]
		}
		w.samples = w.samples[:maxSamples/2]
		w.stride *= 2
	}
	w.samples = append(w.samples, latency)
}

// Measure runs a workload on all callers at once. The set must have been filled.
func (s *Set) Measure(ctx context.Context, callers []Caller, load Workload) (result Result, err error) {
	workers := make([]*worker, len(callers))
	for i, c := range callers {
		drawnCalls := max(max(drawnKeys/len(callers), minDrawnKeys)/load.Batch, 1)
		s.prepare(c, load.Batch)
		workers[i] = &worker{Caller: c, drawSize: drawnCalls * load.Batch, stride: 1}
	}
	group, ctx := errgroup.WithContext(ctx)
	start := time.Now()
	for _, w := range workers {
		group.Go(func() error { return w.loop(ctx, s, load, start) })
	}
	if err := group.Wait(); err != nil {
		return result, err
	}
	elapsed, stride := time.Since(start), int64(1)
	if len(workers) == 1 {
		elapsed -= workers[0].drawing // with several workers, the others keep the store busy meanwhile
	}
	for _, w := range workers {
		result.Operations += w.calls * int64(load.Batch)
		stride = max(stride, w.stride)
	}
	// Thin all samples to the largest stride, so that every call has the same weight.
	var samples []time.Duration
	for _, w := range workers {
		for i := 0; i < len(w.samples); i += int(stride / w.stride) {
			samples = append(samples, w.samples[i])
		}
	}
	slices.Sort(samples)
	result.Rate = float64(result.Operations) / elapsed.Seconds()
	result.P50, result.P99 = samples[len(samples)/2], samples[len(samples)*99/100]
	return result, nil
}
