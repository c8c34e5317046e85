package disk

import (
	"context"
	"errors"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/remotedram/remotedram/internal/base/retry"
)

// guard is the file system that Pebble writes to. Pebble ends the process if a write fails, so the guard reports every
// write as a success. A write to a full disk waits for space. Any other failure is final, since nobody knows what a failed
// sync has kept. From then on nothing is written, as after a crash, and [Disk.Err] has the cause.
type guard struct {
	vfs.FS
	// healthy ends at the first failure, which is its cause.
	healthy context.Context
	fail    context.CancelCauseFunc
	// waitsForSpace is false while the folder opens and closes. waiting counts the writes that are waiting.
	waitsForSpace atomic.Bool
	waiting       atomic.Int32
}

func newGuard(files vfs.FS) *guard {
	g := &guard{FS: files}
	g.healthy, g.fail = context.WithCancelCause(context.Background())
	return g
}

// retryPause is the wait between two tries at a full disk.
const retryPause = 50 * time.Millisecond

// do makes a change that may be repeated. It tries again while the disk is full or the process is out of descriptors. It
// reports whether the change was made. If it was not, the disk has failed.
func (g *guard) do(change func() error) bool {
	for g.healthy.Err() == nil {
		err := change()
		if err == nil {
			return true
		}
		noSpace := errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT)
		noDescriptors := errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE)
		if !noSpace && !noDescriptors || !g.waitsForSpace.Load() {
			g.fail(err)
			break
		}
		g.waiting.Add(1)
		_ = retry.Sleep(g.healthy, retryPause) // the loop notices a failure
		g.waiting.Add(-1)
	}
	return false
}

// once is like do, for a change that must not be repeated, such as a sync.
func (g *guard) once(change func() error) {
	if g.healthy.Err() == nil {
		if err := change(); err != nil {
			g.fail(err)
		}
	}
}

// file opens a file for writing. If the disk has failed it returns one in memory, so that Pebble can carry on until it is
// closed.
func (g *guard) file(open func() (vfs.File, error)) (vfs.File, error) {
	var f vfs.File
	opened := g.do(func() (err error) {
		f, err = open()
		return err
	})
	if !opened {
		f = vfs.NewMemFile(nil)
	}
	return &guardedFile{f, g}, nil
}

// Create syncs the folder, or a crash might keep a marker and lose the older manifest that it names.
func (g *guard) Create(name string, category vfs.DiskWriteCategory) (vfs.File, error) {
	f, _ := g.file(func() (vfs.File, error) { return g.FS.Create(name, category) })
	return f, syncDir(g, g.PathDir(name))
}

// ReuseForWrite creates a new file instead, because that can be repeated and a reuse cannot.
func (g *guard) ReuseForWrite(old, name string, category vfs.DiskWriteCategory) (vfs.File, error) {
	_ = g.Remove(old) // Pebble removes what is left at its next start
	return g.Create(name, category)
}

func (g *guard) OpenDir(name string) (vfs.File, error) {
	return g.file(func() (vfs.File, error) { return g.FS.OpenDir(name) })
}

func (g *guard) Rename(old, name string) error {
	g.do(func() error { return g.FS.Rename(old, name) })
	return nil
}

func (g *guard) MkdirAll(dir string, perm os.FileMode) error {
	g.do(func() error { return g.FS.MkdirAll(dir, perm) })
	return nil
}

// List is used only while Pebble opens, which leaves a compaction running on closed files if it fails late.
func (g *guard) List(dir string) (names []string, err error) {
	g.do(func() error {
		names, err = g.FS.List(dir)
		return err
	})
	return names, nil
}

// Remove does nothing once the disk has failed, because Pebble may believe that it has written the file's replacement.
func (g *guard) Remove(name string) error {
	if g.healthy.Err() != nil {
		return nil
	}
	return g.FS.Remove(name)
}

// guardedFile passes the errors of a file to its guard, and not to the caller.
type guardedFile struct {
	vfs.File
	guard *guard
}

func (f *guardedFile) Write(p []byte) (int, error) {
	rest := p
	f.guard.do(func() error {
		n, err := f.File.Write(rest)
		rest = rest[max(n, 0):]
		return err
	})
	return len(p), nil
}

func (f *guardedFile) Preallocate(int64, int64) error { return nil }

// SyncTo is only a hint to start writing.
func (f *guardedFile) SyncTo(int64) (fullSync bool, err error) { return false, nil }

func (f *guardedFile) Sync() error {
	f.guard.once(f.File.Sync)
	return nil
}

func (f *guardedFile) SyncData() error {
	f.guard.once(f.File.SyncData)
	return nil
}

func (f *guardedFile) Close() error {
	if err := f.File.Close(); err != nil {
		f.guard.fail(err)
	}
	return nil
}
