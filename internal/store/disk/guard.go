package disk

import (
	"context"
	"errors"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// guard keeps errors in writing from Pebble, which would end the process for them. A write
// to a full disk waits for room. Any other failure is final, since nobody knows what a failed
// sync has kept: from then on nothing is written, as after a crash.
type guard struct {
	vfs.FS
	// sound ends at the first failure, which is its cause.
	sound context.Context
	fail  context.CancelCauseFunc
	// patient is whether to wait for room, and waiting how many do.
	patient atomic.Bool
	waiting atomic.Int32
}

func newGuard(files vfs.FS) *guard {
	g := &guard{FS: files}
	g.sound, g.fail = context.WithCancelCause(context.Background())
	return g
}

// retryPause is the wait between two tries at a full disk.
const retryPause = 50 * time.Millisecond

// do reports whether a change, which may be repeated, was made.
func (g *guard) do(change func() error) bool {
	for g.sound.Err() == nil {
		err := change()
		if err == nil {
			return true
		}
		passing := errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) || errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE)
		if !passing || !g.patient.Load() {
			g.fail(err)
			break
		}
		g.waiting.Add(1)
		time.Sleep(retryPause)
		g.waiting.Add(-1)
	}
	return false
}

// once is do for what must not be repeated.
func (g *guard) once(change func() error) {
	if g.sound.Err() == nil {
		if err := change(); err != nil {
			g.fail(err)
		}
	}
}

func (g *guard) file(open func() (vfs.File, error)) (vfs.File, error) {
	var f vfs.File
	if !g.do(func() (err error) {
		f, err = open()
		return err
	}) {
		f = vfs.NewMemFile(nil)
	}
	return &guardedFile{f, g}, nil
}

// Create syncs the folder, or a crash might keep a marker and lose the older manifest that it names.
func (g *guard) Create(name string, category vfs.DiskWriteCategory) (vfs.File, error) {
	f, _ := g.file(func() (vfs.File, error) { return g.FS.Create(name, category) })
	return f, syncDir(g, g.PathDir(name))
}

// ReuseForWrite starts afresh, which unlike a reuse can be repeated.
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

func (g *guard) Remove(name string) error {
	if g.sound.Err() != nil {
		return nil
	}
	return g.FS.Remove(name)
}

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
