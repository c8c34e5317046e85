package load

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
)

// The operations. One call in ten of Mixed is a put.
const (
	Get   = "get"
	Put   = "put"
	Mixed = "mixed"
)

// Workload says what to do with a set.
type Workload struct {
	Op string
	// Batch is the keys of one call, at least 1.
	Batch    int
	Zipf     bool
	Duration time.Duration
}

// Result is a measurement.
type Result struct {
	// Operations counts keys, and Rate is those of a second. Latencies are of calls.
	Operations int64
	Rate       float64
	P50, P99   time.Duration
}

const (
	// maxSamples bounds the latencies that one worker keeps.
	maxSamples = 1 << 16
	// wholeUpTo is the longest value of which a timed get compares every byte. For longer ones that would be most of the time.
	wholeUpTo = 4 << 10
	drawnKeys = 256
)

type worker struct {
	Caller
	calls int64
	// drawing is the time spent on choosing keys, which is not the store's.
	drawing time.Duration
	// samples has the latency of one call in every stride.
	samples []time.Duration
	stride  int64
}

func (w *worker) loop(ctx context.Context, s *Set, load Workload, start time.Time) (err error) {
	var drawn, call Call
	for next, before := 0, time.Since(start); err == nil && (before < load.Duration || w.calls == 0); next += load.Batch {
		if next == len(drawn.Keys) {
			s.drawMany(&drawn, max(drawnKeys/load.Batch, 1)*load.Batch, load.Zipf)
			now := time.Since(start)
			next, w.drawing, before = 0, w.drawing+now-before, now
		}
		call.Numbers, call.Keys = drawn.Numbers[next:][:load.Batch], drawn.Keys[next:][:load.Batch]
		if load.Op == Put || load.Op == Mixed && rand.IntN(10) == 0 {
			err = s.put(ctx, w.Caller, &call)
		} else {
			err = s.get(ctx, w.Caller, &call, len(s.pattern) <= wholeUpTo)
		}
		after := time.Since(start)
		w.record(after - before)
		before = after
	}
	return err
}

func (w *worker) record(latency time.Duration) {
	if w.calls++; (w.calls-1)&(w.stride-1) != 0 {
		return
	}
	if len(w.samples) == maxSamples {
		for i := range maxSamples / 2 {
			w.samples[i] = w.samples[2*i]
		}
		w.samples, w.stride = w.samples[:maxSamples/2], 2*w.stride
	}
	w.samples = append(w.samples, latency)
}

// Measure runs a workload on all callers at once. The set must have been filled.
func (s *Set) Measure(ctx context.Context, callers []Caller, load Workload) (result Result, err error) {
	workers := make([]*worker, len(callers))
	for i, c := range callers {
		s.prepare(c, load.Batch)
		workers[i] = &worker{Caller: c, stride: 1}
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
		elapsed -= workers[0].drawing // with more, others call meanwhile
	}
	for _, w := range workers {
		result.Operations, stride = result.Operations+w.calls*int64(load.Batch), max(stride, w.stride)
	}
	var samples []time.Duration
	for _, w := range workers {
		for i := 0; i < len(w.samples); i += int(stride / w.stride) {
			samples = append(samples, w.samples[i])
		}
	}
	slices.Sort(samples)
	result.Rate, result.P50, result.P99 = float64(result.Operations)/elapsed.Seconds(), samples[len(samples)/2], samples[len(samples)*99/100]
	return result, nil
}
