// Package seed is the randomness of tests.
package seed

import (
	"math/rand/v2"
	"os"
	"strconv"
	"testing"
)

// Of returns RDRAM_TEST_SEED, or a random seed that a failure shows.
func Of(t testing.TB) uint64 {
	t.Helper()
	seed, err := strconv.ParseUint(os.Getenv("RDRAM_TEST_SEED"), 10, 64)
	if err != nil {
		seed = rand.Uint64()
	}
	t.Logf("RDRAM_TEST_SEED=%d", seed)
	return seed
}

// Runs returns RDRAM_TEST_RUNS, or 1.
func Runs() int {
	runs, _ := strconv.Atoi(os.Getenv("RDRAM_TEST_RUNS"))
	return max(runs, 1)
}
