// Package seed gives tests their random seeds and their numbers of repeats. It imports nothing of the product, so the
// tests of any package can use it.
package seed

import (
	"math/rand/v2"
	"os"
	"strconv"
	"testing"
)

// Of returns RDRAM_TEST_SEED, or a random seed if that is not set. It logs the seed, so that a failure can be repeated.
func Of(t testing.TB) uint64 {
	t.Helper()
	seed, err := strconv.ParseUint(os.Getenv("RDRAM_TEST_SEED"), 10, 64)
	if err != nil {
		seed = rand.Uint64()
	}
	t.Logf("RDRAM_TEST_SEED=%d", seed)
	return seed
}

// Runs returns RDRAM_TEST_RUNS, or 1 if that is not set. Tests multiply their rounds by it, for runs of any length.
func Runs() int {
	runs, _ := strconv.Atoi(os.Getenv("RDRAM_TEST_RUNS"))
	return max(runs, 1)
}

// Repeats returns how often a test repeats its scenario: short times in `make test`, and long times in
// `make test-long`, which sets RDRAM_TEST_LONG.
func Repeats(short, long int) int {
	if Long() {
		return long
	}
	return short
}

// Long reports whether the tests run under `make test-long`.
func Long() bool { return os.Getenv("RDRAM_TEST_LONG") != "" }
