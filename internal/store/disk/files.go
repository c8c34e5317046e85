package disk

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strconv"

	"github.com/cockroachdb/pebble/v2/vfs"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

// The file of a large value has the value's bytes, and then a checksum for each block of them. So a ranged read needs only
// the blocks that it overlaps.
const (
	blockSize = 16 << 10
	// A piece is the unit of I/O. It is checked while the CPU's cache still has it.
	pieceSize = 64 * blockSize
	// Files are numbered in the order of their making, and a folder has 1<<folderShift of them.
	folderShift = 14
	// writers is how many files a commit writes at a time, so that their syncs overlap.
	writers = 8
)

// sumsSize returns the bytes of the checksums for a value of size bytes.
func sumsSize(size int64) int64 { return (size + blockSize - 1) / blockSize * 8 }

func (d *Disk) folderOf(file uint64) string {
	return d.files.PathJoin(d.dir, valuesName, strconv.FormatUint(file>>folderShift, 16))
}

func (d *Disk) pathOf(file uint64) string {
	return d.files.PathJoin(d.folderOf(file), strconv.FormatUint(file, 16))
}

// dropFromPageCache spares the host a second copy of what the node keeps in its own memory, or has chosen not to keep.
func dropFromPageCache(f vfs.File) {
	if f.Fd() != vfs.InvalidFd {
		_ = unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED)
	}
}

// valueFile is a large value that is to be written, with the entry that names its file.
type valueFile struct {
	Entry
	value []byte
}

// writeFiles writes and syncs files, and then syncs their folders. If a file cannot be written it removes them all, so that
// the commit can be repeated with the same numbers.
func (d *Disk) writeFiles(files []valueFile) error {
	var folders []string
	var group errgroup.Group
	group.SetLimit(writers)
	for _, v := range files {
		if folder := d.folderOf(v.file); !slices.Contains(folders, folder) {
			folders = append(folders, folder)
			if _, err := d.files.Stat(folder); err != nil {
				_ = d.guard.MkdirAll(folder, 0o700)
				_ = syncDir(d.guard, d.files.PathDir(folder)) // the guard has any error
			}
		}
		group.Go(func() error {
			return writeFile(d.files, d.pathOf(v.file), func(f vfs.File) error { return d.writeBlocks(&v.Entry, f, v.value) })
		})
	}
	if err := group.Wait(); err != nil {
		for _, v := range files {
			_ = d.files.Remove(d.pathOf(v.file)) // the next try, or the next start, sees to it
		}
		return err
	}
	for _, folder := range folders {
		_ = syncDir(d.guard, folder)
	}
	return d.Err()
}

// writeBlocks writes a value and its checksums to f. It does not sync.
func (d *Disk) writeBlocks(e *Entry, f vfs.File, value []byte) error {
	var offset int64
	sums := make([]byte, 0, sumsSize(e.Info.Size))
	for piece := range slices.Chunk(value, pieceSize) {
		for block := range slices.Chunk(piece, blockSize) {
			sums = le.AppendUint64(sums, e.sum(block, int64(len(sums)/8)))
		}
		if _, err := f.WriteAt(piece, offset); err != nil {
			return err
		} else if f.Fd() != vfs.InvalidFd && len(piece) == pieceSize {
			// The disk starts on this piece while the next is copied. The sync reports any error.
			_ = unix.SyncFileRange(int(f.Fd()), offset, pieceSize, unix.SYNC_FILE_RANGE_WRITE)
		}
		offset += int64(len(piece))
		d.committing.advance()
	}
	_, err := f.WriteAt(sums, offset)
	return err
}

// Span returns the smallest part of the value that includes a range and that [Disk.Read] can check: whole blocks of a
// file, or all of a shorter value.
func (e *Entry) Span(offset, length int64) (from, to int64) {
	if e.file == 0 {
		return 0, e.Info.Size
	}
	return offset - offset%blockSize, min((offset+length+blockSize-1)/blockSize*blockSize, e.Info.Size)
}

// readBlocks fills dst from a value's file, starting at a block boundary, and checks each block.
func (d *Disk) readBlocks(e *Entry, offset int64, dst []byte) error {
	f, err := d.files.Open(d.pathOf(e.file))
	if err != nil {
		return missingIsDamage(err)
	}
	defer f.Close()
	sums := make([]byte, sumsSize(int64(len(dst))))
	if _, err := f.ReadAt(sums, e.Info.Size+offset/blockSize*8); err != nil && len(sums) > 0 {
		return missingIsDamage(err)
	}
	for piece := range slices.Chunk(dst, pieceSize) {
		if _, err := f.ReadAt(piece, offset); err != nil {
			return missingIsDamage(err)
		}
		for block := range slices.Chunk(piece, blockSize) {
			if e.sum(block, offset/blockSize) != le.Uint64(sums) {
				return fmt.Errorf("%w: %s does not match its checksum at byte %d", ErrDamaged, d.pathOf(e.file), offset)
			}
			offset, sums = offset+blockSize, sums[8:]
		}
		d.reading.advance()
	}
	if int64(len(dst)) == e.Info.Size {
		dropFromPageCache(f)
	}
	return nil
}

// missingIsDamage turns the errors that mean a value's bytes are gone into [ErrDamaged]. Others, such as a lack of
// descriptors, may pass.
func missingIsDamage(err error) error {
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, io.EOF) || errors.Is(err, unix.EIO) {
		return fmt.Errorf("%w: a value's file is missing, cut short or unreadable: %w", ErrDamaged, err)
	}
	return err
}

// removeOrphans removes the files of a commit that a crash cut short. Their numbers are those from NextFile on.
func (d *Disk) removeOrphans() error {
	next := d.totals.NextFile
	for first := next; ; first += 1 << folderShift {
		names, err := d.files.List(d.folderOf(first))
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		} else if err != nil {
			return err
		}
		for _, name := range names {
			if file, err := strconv.ParseUint(name, 16, 64); err == nil && file >= next {
				if err := d.files.Remove(d.pathOf(file)); err != nil {
					return err
				}
			}
		}
	}
}

// removeGarbage removes the files of replaced values. The next commit takes them off Pebble's list of garbage. A file that
// cannot be removed is tried again after that commit.
func (d *Disk) removeGarbage() {
	var folders []string
	d.garbage = slices.DeleteFunc(d.garbage, func(file uint64) bool {
		if err := d.files.Remove(d.pathOf(file)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return false
		}
		d.removed, folders = append(d.removed, file), append(folders, d.folderOf(file))
		return true
	})
	slices.Sort(folders)
	for _, folder := range slices.Compact(folders) {
		// An old folder is removed once it is empty, and otherwise synced. A file that a crash brings back is only waste.
		if folder != d.folderOf(d.totals.NextFile) {
			if err := d.files.Remove(folder); err == nil {
				continue
			}
		}
		_ = syncDir(d.files, folder)
	}
}
