// Package disk is a node's data folder: Pebble for keys, meta and small values, and a
// checksummed file for each large one. docs/format.md describes its bytes.
//
//   - A commit is whole or absent after a crash, and lasts once it has returned.
//   - A file is synced before the entry that names it, and removed after the last that did.
//   - Bytes that do not match their checksum are [ErrDamaged], and are never returned.
package disk

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"slices"
	"sync"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/bloom"
	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/zeebo/xxh3"
)

// ErrDamaged is bytes that are not those that were written.
var ErrDamaged = errors.New("the data folder is damaged")

// Disk is safe for concurrent use, but for one commit at a time.
type Disk struct {
	files vfs.FS
	guard *guard
	dir   string
	label Label
	lock  io.Closer
	db    *pebble.DB
	mark  vfs.File

	// run is the incarnation of the node.
	run     uint64
	intents intentFiles
	// Each kind of work is watched apart, since reads from the page cache go on while a sync hangs.
	committing, noting, reading, measuring activity

	// garbage is files that no entry names. removed is those of them that are gone, but still marked.
	garbage, removed []uint64

	// mu guards changes of state, which only commits make.
	mu    sync.Mutex
	state state
}

type state struct {
	Commits, NextFile uint64
	Keys, Bytes       int64
}

// Open locks the folder for a node, and makes it if need be.
func Open(files vfs.FS, dir string, owner Label, logger *slog.Logger) (d *Disk, err error) {
	d = &Disk{files: files, guard: newGuard(files), dir: dir, run: owner.Node, state: state{NextFile: 1}}
	if d.lock, d.label, err = claim(files, dir, owner); err != nil {
		return nil, err
	}
	if err := d.open(logger); err != nil || d.Err() != nil {
		err = cmp.Or(d.Err(), classify(err))
		_ = d.Close()
		return nil, err
	}
	d.guard.patient.Store(true)
	return d, nil
}

func (d *Disk) open(logger *slog.Logger) (err error) {
	marked, err := d.readMark()
	if err != nil {
		return err
	}
	options := &pebble.Options{
		FS: d.guard, Logger: pebbleLog{logger}, FormatMajorVersion: pebble.FormatTableFormatV6, ErrorIfNotExists: marked > 0,
		CacheSize: 32 << 20, MemTableSize: 8 << 20, MaxOpenFiles: 512, L0StopWritesThreshold: 24,
		EventListener: &pebble.EventListener{DataCorruption: func(pebble.DataCorruptionInfo) {}}, // the read has the error
	}
	options.Levels[0].FilterPolicy = bloom.FilterPolicy(10)
	if d.db, err = pebble.Open(d.files.PathJoin(d.dir, pebbleName), options); err != nil {
		return err
	}
	if err := d.get([]byte{stateSpace}, func(b []byte) error {
		_, err := binary.Decode(b, le, &d.state)
		return err
	}); err != nil && !errors.Is(err, pebble.ErrNotFound) {
		return err
	} else if err := d.checkCommits(marked); err != nil {
		return err
	}
	if err := d.each(garbageSpace, func(key, _ []byte) { d.garbage = append(d.garbage, binary.BigEndian.Uint64(key)) }); err != nil {
		return err
	} else if d.mark, err = d.files.OpenReadWrite(d.files.PathJoin(d.dir, markName), vfs.WriteCategoryUnspecified); err != nil {
		return err
	}
	return cmp.Or(d.removeOrphans(), syncDir(d.files, d.dir))
}

// checkCommits notices damage to Pebble's log or manifest, which it takes for a write that a crash cut short.
func (d *Disk) checkCommits(marked uint64) error {
	var links []uint64
	if err := d.each(chainSpace, func(key, _ []byte) { links = append(links, binary.BigEndian.Uint64(key)) }); err != nil {
		return err
	}
	if last := d.state.Commits; last < marked || last > 0 && !slices.Equal(links, slices.Compact([]uint64{1, last})) {
		return fmt.Errorf("%w: some of its %d commits are missing", ErrDamaged, max(last, marked))
	}
	return nil
}

// readMark returns a number of commits that the folder has had at least.
func (d *Disk) readMark() (uint64, error) {
	b, err := readFile(d.files, d.files.PathJoin(d.dir, markName))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return 0, err
	} else if len(b) != 16 || le.Uint64(b[8:]) != xxh3.Hash(b[:8]) {
		return 0, nil
	}
	return le.Uint64(b), nil
}

// writeMark need not sync, or even succeed: an older mark is true too.
func (d *Disk) writeMark() {
	b := le.AppendUint64(nil, d.state.Commits)
	_, _ = d.mark.WriteAt(le.AppendUint64(b, xxh3.Hash(b)), 0)
}

// Bind labels the folder as one cluster's. It counts as a commit.
func (d *Disk) Bind(cluster uint64) error {
	if d.label.Cluster == cluster {
		return nil
	}
	label := d.label
	label.Cluster = cluster
	if err := writeLabel(d.files, d.dir, label); err != nil {
		return err
	}
	d.label = label
	return nil
}

// Usage returns how many keys there are, and the sum of their [Cost].
func (d *Disk) Usage() (keys, bytes int64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.state.Keys, d.state.Bytes
}

// Space returns the bytes of the file system, if it tells them.
func (d *Disk) Space() (free, total int64, known bool) {
	defer d.measuring.begin()()
	usage, err := d.files.GetDiskUsage(d.dir)
	return int64(usage.AvailBytes), int64(usage.TotalBytes), err == nil && usage.TotalBytes > 0
}

// Stalled reports whether Pebble is waiting for room.
func (d *Disk) Stalled() bool { return d.guard.waiting.Load() > 0 }

// Failed is closed once no commit can succeed any more.
func (d *Disk) Failed() <-chan struct{} { return d.guard.sound.Done() }

// Err says why the disk has failed, or is nil.
func (d *Disk) Err() error { return context.Cause(d.guard.sound) }

// Abandon makes the disk fail, which ends any wait for room.
func (d *Disk) Abandon(cause error) { d.guard.fail(cause) }

// Close needs all other calls to have returned, and all cursors to be closed.
func (d *Disk) Close() (err error) {
	d.guard.patient.Store(false)
	if d.db != nil {
		err = d.db.Close()
	}
	if d.mark != nil {
		err = cmp.Or(err, d.mark.Sync(), d.mark.Close())
	}
	return cmp.Or(d.Err(), err, d.intents.close(), d.lock.Close())
}

func classify(err error) error {
	if pebble.IsCorruptionError(err) || errors.Is(err, pebble.ErrDBDoesNotExist) {
		return fmt.Errorf("%w: %w", ErrDamaged, err)
	}
	return err
}

type pebbleLog struct{ *slog.Logger }

func (l pebbleLog) Infof(format string, args ...any) {
	l.Debug("Pebble", "message", fmt.Sprintf(format, args...))
}

func (l pebbleLog) Errorf(format string, args ...any) {
	l.Warn("Pebble", "error", fmt.Sprintf(format, args...))
}

// Fatalf must not return. The guard leaves it only Pebble's broken invariants.
func (l pebbleLog) Fatalf(format string, args ...any) { panic(fmt.Sprintf(format, args...)) }
