package compare

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/valkey-io/valkey-go"

	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/kvstore"
)

const cacheMemory = 32 << 20

// trace returns the next key that is asked for.
type trace func(random *rand.Rand, step int) int

// zipf asks for the key of rank r, of a million, with a weight of 1/r^exponent.
func zipf(exponent float64) trace {
	weights, total := make([]float64, 1_000_000), 0.0
	for rank := range weights {
		total += math.Pow(float64(rank+1), -exponent)
		weights[rank] = total
	}
	return func(random *rand.Rand, _ int) int {
		rank, _ := slices.BinarySearch(weights, random.Float64()*total)
		return rank
	}
}

// withScans has every other stretch of requests read keys that are never asked for again.
func withScans(others trace, length int) trace {
	return func(random *rand.Rand, step int) int {
		if step/length%2 == 1 {
			return 1<<30 + step
		}
		return others(random, step)
	}
}

// shifting makes a different set of keys popular after each period of requests.
func shifting(t trace, period int) trace {
	return func(random *rand.Rand, step int) int { return t(random, step) + step/period<<24 }
}

// cache gets the keys, puts the values of the missing ones, and returns the number of hits.
type cache func(keys []string, values [][]byte) (hits int)

func ourCache(b *testing.B) cache {
	c := testutil.Shm.Dial(b, serve(b, fmt.Sprint("--memory=", cacheMemory), "--mode=cache").address)
	return func(keys []string, values [][]byte) int {
		var missed []kvstore.Write
		for i, key := range keys {
			if _, _, err := c.Get(b.Context(), key); errors.Is(err, kvstore.ErrNotFound) {
				missed = append(missed, kvstore.Write{Key: key, Value: values[i]})
			} else {
				must(b, err)
			}
		}
		must(b, c.PutBatch(b.Context(), missed))
		return len(keys) - len(missed)
	}
}

// boundedValkey starts a Valkey that evicts by a policy. It may use so much memory on top of what it uses when it is empty.
func boundedValkey(b *testing.B, policy string, memory int) valkey.Client {
	c := valkeyClient{unix: true, pipelined: true}.dial(b, site{}, startValkey(b, site{}, "--maxmemory-policy", policy))
	info, err := c.Do(b.Context(), c.B().Info().Section("memory").Build()).ToString()
	must(b, err)
	_, after, _ := strings.Cut(info, "used_memory:")
	empty, err := strconv.Atoi(strings.Fields(after)[0])
	must(b, err)
	must(b, c.Do(b.Context(), c.B().ConfigSet().ParameterValue().ParameterValue("maxmemory", strconv.Itoa(empty+memory)).Build()).Error())
	return c
}

func valkeyCache(b *testing.B) cache {
	c := boundedValkey(b, "allkeys-lfu", cacheMemory)
	return func(keys []string, values [][]byte) int {
		got, err := c.Do(b.Context(), c.B().Mget().Key(keys...).Build()).ToArray()
		must(b, err)
		var missed valkey.Commands
		for i := range got {
			if got[i].IsNil() {
				missed = append(missed, c.B().Set().Key(keys[i]).Value(valkey.BinaryString(values[i])).Build())
			}
		}
		count := len(missed)
		for _, result := range c.DoMulti(b.Context(), missed...) {
			must(b, result.Error())
		}
		return len(keys) - count
	}
}

// Both caches get the same requests, 128 at a time, and a put after each miss. The first quarter does not count.
func BenchmarkHits(b *testing.B) {
	const batch = 128
	requests := scaled(2_560_000)
	fixed := func(size int) func(int) int { return func(int) int { return size } }
	// From 128 B to 32 KiB, whatever the key's popularity.
	mixed := func(key int) int { return int(128 * math.Pow(256, rand.New(rand.NewPCG(uint64(key), 0)).Float64())) }
	for _, c := range []struct {
		name  string
		trace trace
		size  func(key int) int
	}{
		{"zipf-0.99-1000B", zipf(0.99), fixed(1000)},
		{"zipf-0.7-1000B", zipf(0.7), fixed(1000)},
		{"zipf-0.99-100B", zipf(0.99), fixed(100)},
		{"zipf-0.99-mixed", zipf(0.99), mixed},
		{"scans-1000B", withScans(zipf(0.99), 128_000), fixed(1000)},
		{"scans-mixed", withScans(zipf(0.99), 128_000), mixed},
		{"shifting-1000B", shifting(zipf(0.99), 640_000), fixed(1000)},
	} {
		b.Run(c.name, func(b *testing.B) {
			caches, hits := []cache{ourCache(b), valkeyCache(b)}, [2]int{}
			random, zeros := rand.New(rand.NewPCG(1, 0)), make([]byte, 32<<10)
			keys, values := make([]string, batch), make([][]byte, batch)
			for step := 0; step < requests; step += batch {
				for i := range keys {
					number := c.trace(random, step+i)
					keys[i], values[i] = fmt.Sprintf("key%013d", number), zeros[:c.size(number)]
				}
				for i, serve := range caches {
					if n := serve(keys, values); step >= requests/4 {
						hits[i] += n
					}
				}
			}
			counted := float64(requests * 3 / 4)
			save(b, row{Values: map[string]float64{"remotedram": float64(hits[0]) / counted, "Valkey": float64(hits[1]) / counted}})
		})
	}
}
