package memory

import (
	"context"
	"errors"
	"fmt"
	"os"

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
	// NUMA is the policy that was applied.
	NUMA NUMAPolicy
	// Placement has the CPUs that are near each part of the space.
	Placement Placement

	// charged is how much of the space counts toward the limit of a cgroup. Reserved huge pages do not.
	charged uint64
	mapping *Mapping
}

// Close gives the pages back. Nothing may use them afterwards.
func (s *Space) Close() error { return errors.Join(s.mapping.Close(), unix.Close(s.FD)) }

// NewSpace returns a resident space of exactly size bytes, a multiple of [PageSize]. It uses the host's reserved huge pages if
// there are enough, and otherwise ordinary pages, which it asks the kernel to merge into huge ones. A failure to pin them is
// not an error, and is reported in [Space.PinError]. It takes the pages on many CPUs at once, and gives up if ctx ends.
func NewSpace(ctx context.Context, size uint64, numa NUMAPolicy) (*Space, error) {
	placement, err := numa.placement()
	if err != nil {
		return nil, err
	}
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
		space.charged = size
	}
	space.NUMA, space.Placement = numa, placement
	if err := space.fill(ctx, reserved); err != nil {
		return nil, errors.Join(err, space.Close())
	}
	return space, nil
}

// fill places, pins and populates a space that has no pages yet. reserved is whether it is mapped on reserved huge pages.
func (s *Space) fill(ctx context.Context, reserved bool) (err error) {
	// Where a sandbox refuses the threads a policy of their own, the kernel interleaves the pages.
	if s.Placement.interleave && !s.Placement.canPreferNodes() {
		s.Placement.interleave = false
	}
	if !s.Placement.interleave {
		if err := s.NUMA.apply(s.Bytes); err != nil {
			return err
		}
	}
	// To pin reserved pages is to take them all, on this thread. So they are pinned last, which then costs almost nothing.
	// So are ordinary pages in a sandbox that refuses mlock2.
	var pinned bool
	if !reserved {
		pinned = pinOnFault(s.Bytes)
	}
	s.HugeBytes, err = s.populate(ctx, !reserved)
	if err != nil {
		return err
	}
	if reserved {
		s.HugeBytes = uint64(len(s.Bytes))
	}
	if !pinned {
		s.pin()
	}
	// The threads have interleaved the pages themselves, and a policy on the mapping would have overruled them. The kernel
	// interleaves small pages, so the first of every huge page, which decides its place, could fall on the same node.
	// The policy is set now for the sake of pages that are swapped in later.
	if s.Placement.interleave {
		return s.NUMA.apply(s.Bytes)
	}
	return nil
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

// ExplainPin returns the error for a failure to pin size bytes. It names the limit on locked memory, if there is one.
func ExplainPin(size uint64, cause error) error {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit); err != nil || limit.Cur == unix.RLIM_INFINITY {
		return fmt.Errorf("pin %s: %w", humanize.IBytes(size), cause)
	}
	return fmt.Errorf("pin %s: %w: limit is %s; raise it with `ulimit -l`",
		humanize.IBytes(size), cause, humanize.IBytes(limit.Cur))
}
