package memory

import (
	"sync"
	"testing"

	"golang.org/x/sys/unix"
)

func TestAFailedMappingLeavesOtherThreadsMemoryAlone(t *testing.T) {
	const rounds = 20000
	var mappers sync.WaitGroup
	mappers.Go(func() {
		for range rounds {
			if _, err := mapShared(1<<44, unix.MFD_HUGETLB|unix.MFD_HUGE_2MB); err == nil {
				t.Error("16 TiB of huge pages were mapped")
				return
			}
		}
	})
	mappers.Go(func() {
		for range rounds {
			// Too large for the gaps between older mappings.
			other, err := unix.Mmap(-1, 0, 1<<36, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
			for i := 0; i < 20 && err == nil; i++ {
				err = unix.Madvise(other, unix.MADV_NORMAL)
			}
			if err != nil || unix.Munmap(other) != nil {
				t.Errorf("another thread lost its mapping: %v", err)
				return
			}
		}
	})
	mappers.Wait()
}

func TestLargeMappingsAreAlignedAndCloseOnce(t *testing.T) {
	for _, size := range []int{0, 1, PageSize, 3*PageSize + 1} {
		m, err := Anonymous(size)
		if err != nil {
			t.Fatal(err)
		}
		if len(m.Bytes) != size || size >= PageSize && Address(m.Bytes)%PageSize != 0 {
			t.Errorf("asked for %d bytes, got %d at %#x", size, len(m.Bytes), Address(m.Bytes))
		}
		if first, second := m.Close(), m.Close(); first != nil || second == nil {
			t.Errorf("closing gave %v, then %v", first, second)
		}
	}
}
