package memory

import (
	"errors"
	"fmt"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Mapping is a range of this process's addresses, outside the Go heap.
type Mapping struct {
	Bytes  []byte
	closed atomic.Bool
}

// Close unmaps the memory. A second call returns an error and unmaps nothing, since the addresses may have been reused.
func (m *Mapping) Close() error {
	if wasClosed := m.closed.Swap(true); wasClosed {
		return unix.EINVAL
	}
	return unix.MunmapPtr(unsafe.Pointer(unsafe.SliceData(m.Bytes)), uintptr(max(len(m.Bytes), 1)))
}

// Anonymous maps size bytes of private, zeroed memory, on huge pages if it is large.
func Anonymous(size int) (*Mapping, error) {
	m, err := mapAligned(-1, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err == nil && size >= PageSize {
		_ = unix.Madvise(m.Bytes, unix.MADV_HUGEPAGE) // only a hint
	}
	return m, err
}

// mapAligned aligns large mappings, since only aligned ones get huge pages.
//
// It only suggests the address. A MAP_FIXED call that fails may leave a hole in
// the range reserved for it, and to release that range would then unmap
// whatever another thread has put there.
func mapAligned(fd, size, protection, flags int) (*Mapping, error) {
	const tries = 4
	for try := 1; ; try++ {
		start, err := unix.MmapPtr(fd, 0, freeAlignedAddress(size), uintptr(max(size, 1)), protection, flags)
		if err != nil {
			return nil, fmt.Errorf("map %d bytes: %w", size, err)
		}
		m := &Mapping{Bytes: unsafe.Slice((*byte)(start), size)}
		if size < PageSize || uintptr(start)%PageSize == 0 || try == tries {
			return m, nil
		}
		if err := m.Close(); err != nil {
			return nil, err
		}
	}
}

// freeAlignedAddress returns an address, aligned to [PageSize], at which size bytes were free a moment ago. It returns nil
// if size is too small to need one, or if it finds none.
func freeAlignedAddress(size int) unsafe.Pointer {
	if size < PageSize {
		return nil
	}
	length := uintptr(size) + PageSize
	start, err := unix.MmapPtr(-1, 0, nil, length, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil
	} else if err := unix.MunmapPtr(start, length); err != nil {
		return nil
	}
	return unsafe.Add(start, -uintptr(start)%PageSize)
}

// MapFile maps a file made by [NewFile], in this or another process. It refuses
// one that is short or could shrink, since touching that would raise SIGBUS.
func MapFile(fd int, size uint64, writable bool) (*Mapping, error) {
	var stat unix.Stat_t
	seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if err := errors.Join(err, unix.Fstat(fd, &stat)); err != nil {
		return nil, fmt.Errorf("inspect shared memory: %w", err)
	}
	if seals&unix.F_SEAL_SHRINK == 0 || uint64(stat.Size) < size {
		return nil, fmt.Errorf("shared memory is not a sealed file of %d bytes", size)
	}
	protection := unix.PROT_READ
	if writable {
		protection |= unix.PROT_WRITE
	}
	m, err := mapAligned(fd, int(size), protection, unix.MAP_SHARED)
	if err != nil {
		return nil, err
	}
	// A core dump would otherwise hold the whole store.
	_ = unix.Madvise(m.Bytes, unix.MADV_DONTDUMP)
	// A forked child would keep the memory of a node that has ended, and could write to it unfenced.
	_ = unix.Madvise(m.Bytes, unix.MADV_DONTFORK)
	return m, nil
}

// NewFile returns the descriptor of a memfd whose size nobody can change. The caller closes it.
func NewFile(name string, size uint64) (int, error) { return newFile(name, size, 0) }

// newFile is [NewFile] with more flags for memfd_create.
func newFile(name string, size uint64, flags int) (int, error) {
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING|flags)
	if err != nil {
		return -1, fmt.Errorf("create shared memory: %w", err)
	}
	err = unix.Ftruncate(fd, int64(size))
	if err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	if err != nil {
		return -1, errors.Join(fmt.Errorf("size shared memory to %d bytes: %w", size, err), unix.Close(fd))
	}
	return fd, nil
}
