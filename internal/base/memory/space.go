package memory

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"
)

// PageSize is the unit of a space's size: one huge page.
const PageSize = 2 << 20

// MaxSize is the size of the largest space.
const MaxSize = 8 << 40

// Space is the contiguous memory of a node. It starts out zeroed.
type Space struct {
	Bytes []byte
	// FD is the sealed file behind Bytes, which other processes can map.
	FD int
	// HugeBytes is how much of the space lies on huge pages.
	HugeBytes uint64
	// PinError says why the pages may be swapped out. It is nil if they are pinned.
	PinError error
	// NUMA is the placement that was applied.
	NUMA NUMAPolicy

	// charged is how much of the space counts toward the limit of a cgroup. Reserved huge pages do not.
	charged uint64
	mapping *Mapping
}

// Close gives the pages back. Nothing may use them afterwards.
func (s *Space) Close() error { return errors.Join(s.mapping.Close(), unix.Close(s.FD)) }

// NewSpace returns a resident space of exactly size bytes, a multiple of [PageSize]. It uses the host's reserved huge pages if
// there are enough, and otherwise ordinary pages, which it asks the kernel to merge into huge ones. A failure to pin them is
// not an error, and is reported in [Space.PinError].
func NewSpace(size uint64, numa NUMAPolicy) (*Space, error) {
	// Reserved huge pages are set aside already, so the memory limits don't count them.
	space, err := mapShared(size, unix.MFD_HUGETLB|unix.MFD_HUGE_2MB)
	reserved := err == nil
	if !reserved {
		if err := checkAvailable(os.DirFS("/"), size); err != nil {
			return nil, err
		}
		space, err = mapShared(size, 0)
		if err != nil {
			return nil, err
		}
	}
	if err := numa.apply(space.Bytes); err != nil {
		return nil, errors.Join(err, space.Close())
	}
	space.HugeBytes, space.NUMA = size, numa
	if !reserved {
		space.HugeBytes = collapse(space.Bytes)
		space.charged = size
	}
	if err := populate(space.Bytes); err != nil {
		return nil, errors.Join(err, space.Close())
	}
	if err := unix.Mlock(space.Bytes); err != nil {
		space.PinError = ExplainPin(size, err)
	}
	return space, nil
}

// mapShared creates a sealed file with these flags of memfd_create, and maps it. It touches no page.
func mapShared(size uint64, flags int) (*Space, error) {
	fd, err := newFile("remotedram", size, flags)
	if err != nil {
		return nil, err
	}
	m, err := MapFile(fd, size, true)
	if err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return &Space{Bytes: m.Bytes, FD: fd, mapping: m}, nil
}

// collapse asks for transparent huge pages and returns the bytes that got them.
// Most systems give shared memory none unless asked this way (Linux 6.1).
func collapse(b []byte) (huge uint64) {
	_ = unix.Madvise(b, unix.MADV_HUGEPAGE)
	for page := range slices.Chunk(b, PageSize) {
		page[0] = 0 // the kernel skips a range with no page in it
		switch err := unix.Madvise(page, unix.MADV_COLLAPSE); {
		case err == nil:
			huge += PageSize
		case !errors.Is(err, unix.EAGAIN):
			return huge
		}
	}
	return huge
}

// populate takes every page now, so that a shortage shows at start and not under load.
func populate(b []byte) error {
	err := unix.Madvise(b, unix.MADV_POPULATE_WRITE)
	if errors.Is(err, unix.EINVAL) { // before Linux 5.14
		for i := 0; i < len(b); i += os.Getpagesize() {
			b[i] = 0
		}
		return nil
	}
	if err != nil {
		return fmt.Errorf("get %s of memory: %w", humanize.IBytes(uint64(len(b))), err)
	}
	return nil
}

// ExplainPin returns the error for a failure to pin size bytes. It names the limit on locked memory, if there is one.
func ExplainPin(size uint64, cause error) error {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit); err != nil || limit.Cur == unix.RLIM_INFINITY {
		return fmt.Errorf("pin %s: %w", humanize.IBytes(size), cause)
	}
	return fmt.Errorf("pin %s: %w: limit is %s; raise it with `ulimit -l`",
		humanize.IBytes(size), cause, humanize.IBytes(limit.Cur))
}
