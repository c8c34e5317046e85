package memory

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"
)

// mappingFigure returns a figure of /proc/self/smaps, such as Rss, for the mapping at which b starts.
func mappingFigure(t *testing.T, b []byte, name string) uint64 {
	t.Helper()
	all, _ := os.ReadFile("/proc/self/smaps")
	_, own, _ := strings.Cut(string(all), fmt.Sprintf("\n%x-", Address(b)))
	n, found := figure(fstest.MapFS{"smaps": {Data: []byte(own)}}, "smaps", name+":")
	if !found {
		t.Fatalf("smaps has no %s for the mapping", name)
	}
	return n
}

// wantPopulated checks that the kernel agrees with what a space says of its ordinary pages.
func wantPopulated(t *testing.T, space *Space) {
	t.Helper()
	size := uint64(len(space.Bytes))
	if resident := mappingFigure(t, space.Bytes, "Rss"); resident != size {
		t.Errorf("%d of %d bytes are resident", resident, size)
	}
	if locked := mappingFigure(t, space.Bytes, "Locked"); (locked == size) != (space.PinError == nil) {
		t.Errorf("%d of %d bytes are locked, and pinning gave %v", locked, size, space.PinError)
	}
	// The kernel may have merged more pages by itself.
	if huge := mappingFigure(t, space.Bytes, "ShmemPmdMapped"); huge < space.HugeBytes {
		t.Errorf("%d bytes are on huge pages, not %d", huge, space.HugeBytes)
	}
}

func TestANewSpaceIsResidentToItsEnd(t *testing.T) {
	space, err := NewSpace(t.Context(), 3*batchSize+PageSize, NUMAPolicy{})
	if err != nil {
		t.Fatal(err)
	}
	defer space.Close()
	if space.charged == 0 {
		t.Skip("smaps counts reserved huge pages differently")
	}
	wantPopulated(t, space)
}

// spacesHeld counts this process's mappings and descriptors of spaces.
func spacesHeld() int {
	all, _ := os.ReadFile("/proc/self/maps")
	descriptors, _ := filepath.Glob("/proc/self/fd/*")
	for _, descriptor := range descriptors {
		target, _ := os.Readlink(descriptor)
		all = append(all, target...)
	}
	return strings.Count(string(all), "memfd:remotedram")
}

func TestACancelledSpaceLeavesNothing(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	before := spacesHeld()
	_, err := NewSpace(ctx, 4*batchSize, NUMAPolicy{})
	if !errors.Is(err, context.Canceled) || spacesHeld() != before {
		t.Errorf("got %v, and %d mappings and descriptors are left", err, spacesHeld()-before)
	}
}
