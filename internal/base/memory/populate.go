package memory

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync/atomic"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"
)

// batchSize is how much a thread populates at a time, unless the pages are interleaved. It is several huge pages because each
// request for those makes the kernel drain all CPUs' lists of new pages, under one lock. It is no more, so that a signal
// is noticed soon.
const batchSize = 16 * PageSize

// populate takes every page now, so that a shortage shows at start and not under load. If merge is set, it asks for
// transparent huge pages, and returns how many bytes got them.
func (s *Space) populate(ctx context.Context, merge bool) (huge uint64, _ error) {
	size := batchSize
	if s.Placement.interleave {
		size = PageSize
	}
	if merge {
		_ = unix.Madvise(s.Bytes, unix.MADV_HUGEPAGE) // only a hint
	}
	var merged atomic.Uint64
	// A NUMA node that has run out of huge pages is not asked again, since each attempt may compact its memory.
	var exhausted [maxNUMANodes]atomic.Bool
	err := s.Placement.Each(ctx, (len(s.Bytes)+size-1)/size, func(i, node int) error {
		piece := s.Bytes[i*size : min((i+1)*size, len(s.Bytes))]
		if merge && !exhausted[node].Load() {
			n, err := collapse(piece)
			merged.Add(n)
			if err != nil {
				exhausted[node].Store(true)
			}
		}
		if err := touch(piece); err != nil {
			return fmt.Errorf("get %s of memory: %w", humanize.IBytes(uint64(len(s.Bytes))), err)
		}
		return nil
	})
	return merged.Load(), err
}

// collapse asks for transparent huge pages and returns the bytes that got them. An error means that there are no more.
// Most systems give shared memory none unless asked this way (Linux 6.1).
func collapse(b []byte) (huge uint64, _ error) {
	// The kernel skips a range with no page in it, and puts a huge page on the NUMA node of the pages that it replaces.
	for page := range slices.Chunk(b, PageSize) {
		page[0] = 0
	}
	if err := unix.Madvise(b, unix.MADV_COLLAPSE); err == nil {
		return uint64(len(b)), nil
	}
	// The kernel does not say which pages have failed.
	for page := range slices.Chunk(b, PageSize) {
		switch err := unix.Madvise(page, unix.MADV_COLLAPSE); {
		case err == nil:
			huge += PageSize
		case !errors.Is(err, unix.EAGAIN):
			return huge, err
		}
	}
	return huge, nil
}

// touch makes all of b resident and writable. Each call to the kernel covers little, because it holds the process's
// mmap_lock for reading. A thread that waits to write, as each new one does for its stack, holds up all further readers.
func touch(b []byte) error {
	for page := range slices.Chunk(b, PageSize) {
		err := unix.Madvise(page, unix.MADV_POPULATE_WRITE)
		if errors.Is(err, unix.EINVAL) { // before Linux 5.14
			for i := 0; i < len(page); i += os.Getpagesize() {
				page[i] = 0
			}
		} else if err != nil {
			return err
		}
	}
	return nil
}

// pinOnFault has the kernel pin each of b's ordinary pages when it is first touched, and so on the thread that touches it.
// It reports whether the kernel has agreed.
func pinOnFault(b []byte) bool {
	const onFault = 1 // MLOCK_ONFAULT
	_, _, errno := unix.Syscall(unix.SYS_MLOCK2, Address(b), uintptr(len(b)), onFault)
	return errno == 0
}

// pin visits and pins every page on the caller's thread. A failure goes to [Space.PinError].
func (s *Space) pin() {
	if err := unix.Mlock(s.Bytes); err != nil {
		s.PinError = ExplainPin(uint64(len(s.Bytes)), err)
	}
}
