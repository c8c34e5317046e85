// Package load measures a store: it runs one kind of operation for a while,
// checks the bytes, and reports rate and latency.
package load

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	mathrand "math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/kvstore"
)

// Workload says what to measure.
type Workload struct {
	Size int
	// Workers is how many goroutines call at once.
	Workers int
	// Duration is the time for puts, and again for gets.
	Duration time.Duration
	// WorkingSet is about how many bytes of values to cycle through.
	WorkingSet int64
}

// Result is the measurement of one operation.
type Result struct {
	Op         string
	Size       int
	Operations int64
	Elapsed    time.Duration
	P50, P99   time.Duration
}

// Rate returns the operations per second.
func (r Result) Rate() float64 { return float64(r.Operations) / r.Elapsed.Seconds() }

const (
	maxKeys = 100_000
	// maxSamples bounds the latencies that one worker keeps.
	maxSamples  = 1 << 16
	cleanupTime = 10 * time.Second
)

// Run measures puts and then gets, on keys of its own, which it removes.
func Run(ctx context.Context, c *client.Client, w Workload) (results []Result, err error) {
	prefix := "rdram-bench/" + rand.Text()[:8] + "/"
	defer func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanupTime)
		defer cancel()
		err = errors.Join(err, c.DeleteRange(ctx, prefix, kvstore.PrefixEnd(prefix)))
	}()
	keys := make([]string, min(max(w.WorkingSet/int64(max(w.Size, 1)), 1), maxKeys))
	for i := range keys {
		keys[i] = fmt.Sprintf("%s%06d", prefix, i)
	}
	workers := make([]*worker, w.Workers)
	for i := range workers {
		buffer, err := c.Alloc(w.Size)
		if err != nil {
			return nil, err
		}
		defer buffer.Free()
		workers[i] = &worker{client: c, keys: keys, buffer: buffer.Bytes()}
	}
	pattern := make([]byte, w.Size)
	_, _ = rand.Read(pattern) // never fails
	for _, worker := range workers {
		copy(worker.buffer, pattern)
	}
	if err := workers[0].eachKey(ctx, (*worker).put); err != nil {
		return nil, err
	}
	for _, op := range []struct {
		name string
		run  operation
	}{{"put", (*worker).put}, {"get", (*worker).get}} {
		result, err := measure(ctx, workers, w.Duration, op.run)
		if err != nil {
			return nil, err
		}
		result.Op, result.Size = op.name, w.Size
		results = append(results, result)
	}
	return results, workers[0].eachKey(ctx, func(w *worker, ctx context.Context, key int) error { return w.verify(ctx, key, pattern) })
}

type operation func(w *worker, ctx context.Context, key int) error

// worker's values are one random pattern, with the key's number in the first bytes.
type worker struct {
	client  *client.Client
	keys    []string
	buffer  []byte
	count   int64
	samples []time.Duration
}

func stamp(key int) (b [8]byte) {
	binary.LittleEndian.PutUint64(b[:], uint64(key))
	return b
}

func (w *worker) put(ctx context.Context, key int) error {
	number := stamp(key)
	copy(w.buffer, number[:])
	_, err := w.client.Put(ctx, w.keys[key], w.buffer)
	return err
}

// get checks only the length and the stamp, so that it is the store that is timed.
func (w *worker) get(ctx context.Context, key int) error {
	n, _, err := w.client.GetInto(ctx, w.keys[key], w.buffer)
	number := stamp(key)
	if err == nil && (n != len(w.buffer) || !bytes.HasPrefix(w.buffer, number[:min(n, len(number))])) {
		return w.wrong(key)
	}
	return err
}

func (w *worker) verify(ctx context.Context, key int, pattern []byte) error {
	clear(w.buffer)
	if err := w.get(ctx, key); err != nil {
		return err
	}
	if rest := min(len(pattern), len(stamp(key))); !bytes.Equal(w.buffer[rest:], pattern[rest:]) {
		return w.wrong(key)
	}
	return nil
}

func (w *worker) wrong(key int) error {
	return fmt.Errorf("key %s came back with wrong bytes", w.keys[key])
}

func (w *worker) eachKey(ctx context.Context, run operation) error {
	for key := range w.keys {
		if err := run(w, ctx, key); err != nil {
			return err
		}
	}
	return nil
}

func (w *worker) loop(ctx context.Context, start time.Time, duration time.Duration, run operation) error {
	w.count, w.samples = 0, w.samples[:0]
	for before := time.Since(start); before < duration || w.count == 0; {
		if err := run(w, ctx, mathrand.IntN(len(w.keys))); err != nil {
			return err
		}
		after := time.Since(start)
		// Reservoir sampling: each operation is as likely as any other to be kept.
		if w.count++; len(w.samples) < maxSamples {
			w.samples = append(w.samples, after-before)
		} else if i := mathrand.Int64N(w.count); i < maxSamples {
			w.samples[i] = after - before
		}
		before = after
	}
	return nil
}

func measure(ctx context.Context, workers []*worker, duration time.Duration, run operation) (Result, error) {
	group, ctx := errgroup.WithContext(ctx)
	start := time.Now()
	for _, w := range workers {
		group.Go(func() error { return w.loop(ctx, start, duration, run) })
	}
	if err := group.Wait(); err != nil {
		return Result{}, err
	}
	result := Result{Elapsed: time.Since(start)}
	var samples []time.Duration
	for _, w := range workers {
		result.Operations += w.count
		samples = append(samples, w.samples...)
	}
	slices.Sort(samples)
	result.P50, result.P99 = samples[len(samples)/2], samples[len(samples)*99/100]
	return result, nil
}
