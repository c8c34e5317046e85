package memory

import "unsafe"

// A Provider is a source of zeroed pages.
type Provider interface {
	// Provide returns a space of exactly size bytes, a multiple of [PageSize].
	Provide(size uint64) (*Space, error)
}

// PageSize is the unit of a space's size: one huge page.
const PageSize = 2 << 20

// MaxSize is the size of the largest space.
const MaxSize = 8 << 40

// Space is contiguous memory from a [Provider].
type Space struct {
	Bytes []byte
	// FD is the sealed file behind Bytes, or -1 if no other process can map them.
	FD    int
	Stats SpaceStats

	// charged is how much of the space counts toward the limit of a cgroup. Reserved huge pages do not.
	charged uint64
	release func() error
}

// SpaceStats says what kind of pages a provider got.
type SpaceStats struct {
	// HugeBytes is how much of the space lies on huge pages.
	HugeBytes uint64
	// PinError says why the pages may be swapped out. It is nil if they are pinned.
	PinError error
	// NUMA is the placement that was applied.
	NUMA NUMAPolicy
}

// Close gives the pages back. Nothing may use them afterwards.
func (s *Space) Close() error { return s.release() }

// Heap provides Go memory. It is for tests: the race detector sees no other kind.
type Heap struct{}

// Provide implements [Provider].
func (Heap) Provide(size uint64) (*Space, error) {
	return &Space{Bytes: make([]byte, size), FD: -1, release: func() error { return nil }}, nil
}

// Address returns where b starts in this process.
func Address(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }

// Regions cuts b into consecutive pieces of at most limit bytes.
func Regions(b []byte, limit uint64) [][]byte {
	var regions [][]byte
	for len(b) > 0 {
		n := min(uint64(len(b)), limit)
		regions, b = append(regions, b[:n:n]), b[n:]
	}
	return regions
}
