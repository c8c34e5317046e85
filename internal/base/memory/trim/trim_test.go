//go:build cgo

package trim

import (
	"bytes"
	"fmt"
	"os"
	"runtime"
	"slices"
	"testing"

	"github.com/remotedram/remotedram/internal/testutil/check"
	"github.com/remotedram/remotedram/internal/testutil/malloc"
)

// The main goroutine keeps the main thread, so the test runs on another, which has an arena of its own.
func init() { runtime.LockOSThread() }

func residentBytes(t *testing.T) int {
	text, err := os.ReadFile("/proc/self/statm")
	check.Must(t, err)
	var mapped, resident int
	_, err = fmt.Sscan(string(text), &mapped, &resident)
	check.Must(t, err)
	return resident * os.Getpagesize()
}

func TestTheEndOfAThreadsArenaIsGivenBack(t *testing.T) {
	const blockSize, total = 64 << 10, 12 << 20
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	malloc.Free(malloc.Bytes(8 << 20)) // as Pebble does with a write buffer
	fixThresholds()

	content := bytes.Repeat([]byte{1}, blockSize)
	blocks := make([][]byte, total/blockSize)
	for i := range blocks {
		blocks[i] = malloc.Bytes(blockSize)
		copy(blocks[i], content)
	}
	before := residentBytes(t)
	for _, block := range slices.Backward(blocks) {
		malloc.Free(block)
	}
	trim()
	if returned := before - residentBytes(t); returned < total*3/4 {
		t.Errorf("%d bytes were freed, and the system got %d back", total, returned)
	}
}
