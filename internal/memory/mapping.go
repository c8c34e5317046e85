package memory

import (
	"errors"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Mapping is a range of this process's addresses, outside the Go heap.
type Mapping struct {
	Bytes []byte
	// whole includes the slack that aligns Bytes.
	whole []byte
}

// Close unmaps the memory.
func (m *Mapping) Close() error { return unix.Munmap(m.whole) }

// Anonymous maps size bytes of private, zeroed memory, on huge pages if it is large.
func Anonymous(size int) (*Mapping, error) {
	m, err := reserve(size, unix.PROT_READ|unix.PROT_WRITE)
	if err == nil && size >= PageSize {
		_ = unix.Madvise(m.Bytes, unix.MADV_HUGEPAGE) // only a hint
	}
	return m, err
}

// reserve aligns large mappings, since only aligned ones get huge pages.
func reserve(size, protection int) (*Mapping, error) {
	slack := 0
	if size >= PageSize {
		slack = PageSize
	}
	whole, err := unix.Mmap(-1, 0, max(size+slack, 1), protection, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, fmt.Errorf("map %d bytes: %w", size, err)
	}
	skip := 0
	if slack > 0 {
		skip = int(-Address(whole) % PageSize)
	}
	return &Mapping{Bytes: whole[skip : skip+size : skip+size], whole: whole}, nil
}

// MapFile maps a file made by [NewFile], in this or another process. It refuses
// one that is short or could shrink, since touching that would raise SIGBUS.
func MapFile(fd int, size uint64, writable bool) (*Mapping, error) {
	var stat unix.Stat_t
	seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if err = errors.Join(err, unix.Fstat(fd, &stat)); err != nil {
		return nil, fmt.Errorf("inspect shared memory: %w", err)
	}
	if seals&unix.F_SEAL_SHRINK == 0 || uint64(stat.Size) < size {
		return nil, fmt.Errorf("shared memory is not a sealed file of %d bytes", size)
	}
	m, err := reserve(int(size), unix.PROT_NONE)
	if err != nil {
		return nil, err
	}
	protection := unix.PROT_READ
	if writable {
		protection |= unix.PROT_WRITE
	}
	start := unsafe.Pointer(unsafe.SliceData(m.Bytes))
	if _, err := unix.MmapPtr(fd, 0, start, uintptr(size), protection, unix.MAP_SHARED|unix.MAP_FIXED); err != nil {
		return nil, errors.Join(fmt.Errorf("map %d bytes of shared memory: %w", size, err), m.Close())
	}
	// A core dump would otherwise hold the whole store.
	_ = unix.Madvise(m.Bytes, unix.MADV_DONTDUMP)
	return m, nil
}

// NewFile returns a memfd whose size nobody can change.
func NewFile(name string, size uint64) (int, error) { return newFile(name, size, 0) }

func newFile(name string, size uint64, flags int) (int, error) {
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING|flags)
	if err != nil {
		return -1, fmt.Errorf("create shared memory: %w", err)
	}
	if err = unix.Ftruncate(fd, int64(size)); err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	if err != nil {
		return -1, errors.Join(fmt.Errorf("size shared memory to %d bytes: %w", size, err), unix.Close(fd))
	}
	return fd, nil
}
