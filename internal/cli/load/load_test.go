package load

import (
	"bytes"
	"context"
	"math"
	"slices"
	"testing"
	"time"
)

// flawed is a store in a map that passes what it returns through corrupt.
type flawed struct {
	values  map[string][]byte
	corrupt func([]byte) []byte
}

func (f *flawed) Put(_ context.Context, call *Call) error {
	for i, key := range call.Keys {
		f.values[key] = bytes.Clone(call.Values[i])
	}
	return nil
}

func (f *flawed) Get(_ context.Context, call *Call) error {
	for i, key := range call.Keys {
		call.Values[i] = f.corrupt(bytes.Clone(f.values[key]))
	}
	return nil
}

func TestWrongBytesAreNoticed(t *testing.T) {
	for _, size := range []int{1, 15, 16, 100, 10_000} {
		store, set := &flawed{map[string][]byte{}, bytes.Clone}, NewSet("p/", 50, size)
		caller, gets := Caller{store, make([]byte, 3*size)}, Workload{Op: Get, Batch: 3, Duration: time.Millisecond}
		if err := set.Fill(t.Context(), caller); err != nil || len(store.values) != 50 {
			t.Fatalf("%d keys of 50 were filled: %v", len(store.values), err)
		}
		if result, err := set.Measure(t.Context(), []Caller{caller}, gets); err != nil || result.Operations == 0 || result.Operations%3 != 0 {
			t.Fatalf("right values of %d bytes: %+v, %v", size, result, err)
		}
		for _, at := range []int{0, size / 2, size - 1} {
			store.corrupt = func(b []byte) []byte {
				b[at] ^= 1
				return b
			}
			_, err := set.Measure(t.Context(), []Caller{caller}, gets)
			if timed := size <= maxFullCheck || at != size/2; timed && err == nil || set.Verify(t.Context(), caller) == nil {
				t.Errorf("byte %d of %d was wrong, and passed", at, size)
			}
		}
	}
}

func TestZipfKeysHaveTheirWeights(t *testing.T) {
	const keys, draws = 1000, 400_000
	counts, total, set := make([]int, keys), 0.0, NewSet("", keys, 0)
	for range draws {
		counts[set.draw(true)]++
	}
	slices.Sort(counts)
	for rank := range keys {
		total += math.Pow(float64(rank+1), -zipfExponent)
	}
	for _, rank := range []int{1, 10, 100} {
		if got, want := float64(counts[keys-rank]), draws*math.Pow(float64(rank), -zipfExponent)/total; got < 0.8*want || got > 1.2*want {
			t.Errorf("the key of rank %d was drawn %.0f times, want about %.0f", rank, got, want)
		}
	}
}
