package memory

import (
	"errors"
	"fmt"
	"os"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"
)

// Shared provides a sealed memfd that is resident and, where the system allows
// it, pinned and on huge pages.
type Shared struct {
	NUMA NUMAPolicy
}

const sharedName = "remotedram"

// Provide implements [Provider].
func (p Shared) Provide(size uint64) (*Space, error) {
	// Reserved huge pages are set aside already, so the memory limits don't count them.
	space, err := mapShared(size, unix.MFD_HUGETLB|unix.MFD_HUGE_2MB)
	reserved := err == nil
	if !reserved {
		if err := checkAvailable(os.DirFS("/"), size); err != nil {
			return nil, err
		}
		if space, err = mapShared(size, 0); err != nil {
			return nil, err
		}
	}
	if err := p.NUMA.apply(space.Bytes); err != nil {
		return nil, errors.Join(err, space.Close())
	}
	space.Stats = SpaceStats{HugeBytes: size, NUMA: p.NUMA}
	if !reserved {
		space.Stats.HugeBytes = collapse(space.Bytes)
		space.charged = size
	}
	if err := populate(space.Bytes); err != nil {
		return nil, errors.Join(err, space.Close())
	}
	space.Stats.PinError = pin(space.Bytes)
	return space, nil
}

func mapShared(size uint64, flags int) (*Space, error) {
	fd, err := newFile(sharedName, size, flags)
	if err != nil {
		return nil, err
	}
	m, err := MapFile(fd, size, true)
	if err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	release := func() error { return errors.Join(m.Close(), unix.Close(fd)) }
	return &Space{Bytes: m.Bytes, FD: fd, release: release}, nil
}

// collapse asks for transparent huge pages and returns the bytes that got them.
// Most systems give shared memory none unless asked this way (Linux 6.1).
func collapse(b []byte) (huge uint64) {
	_ = unix.Madvise(b, unix.MADV_HUGEPAGE)
	for _, page := range Regions(b, PageSize) {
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

func pin(b []byte) error {
	if err := unix.Mlock(b); err != nil {
		return ExplainPin(uint64(len(b)), err)
	}
	return nil
}

// ExplainPin words a failure to pin size bytes, naming the lock limit if there is one.
func ExplainPin(size uint64, cause error) error {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || limit.Cur == unix.RLIM_INFINITY {
		return fmt.Errorf("pin %s: %w", humanize.IBytes(size), cause)
	}
	return fmt.Errorf("pin %s: %w: limit is %s; raise it with `ulimit -l`",
		humanize.IBytes(size), cause, humanize.IBytes(limit.Cur))
}
