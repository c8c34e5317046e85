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

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/bloom"
	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/zeebo/xxh3"
)

// ErrDamaged means that the bytes read are not those that were written.
var ErrDamaged = errors.New("the data folder is damaged")

// Disk is an open data folder. It is safe for concurrent use, except for the calls that say they must not run beside a
// commit, and for commits themselves.
type Disk struct {
	// files is the file system as it is, and guard is the same with its errors held back. Pebble gets only the guard.
	files vfs.FS
	guard *guard
	dir   string
	label Label
	lock  io.Closer
	db    *pebble.DB
	// mark is the file that has a lower bound on the number of commits.
	mark vfs.File

	incarnation uint64
	intents     intentFiles
	// Each kind of work is watched apart, since reads from the page cache go on while a sync hangs.
	committing, noting, reading, measuring activity

	// Only the goroutine that commits uses the rest.

	totals totals
	// garbage has the files that no entry names any more. removed has those that are gone, but that Pebble still lists as
	// garbage.
	garbage, removed []uint64
}

// totals is the folder's counters. Every commit stores them, with the fields in this order.
type totals struct {
	Commits, NextFile uint64
	Keys, Bytes       int64
}

// Open locks a folder for a node, and makes it if need be. It removes the files that a crash has left behind. A full disk
// is an error here, whereas later writes wait for space.
func Open(files vfs.FS, dir string, owner Label, logger *slog.Logger) (d *Disk, err error) {
	d = &Disk{files: files, guard: newGuard(files), dir: dir, incarnation: owner.Node, totals: totals{NextFile: 1}}
	d.lock, d.label, err = lockFolder(files, dir, owner)
	if err != nil {
		return nil, err
	}
	if err := d.open(logger); err != nil || d.Err() != nil {
		err = cmp.Or(d.Err(), classify(err))
		_ = d.Close()
		return nil, err
	}
	d.guard.waitsForSpace.Store(true)
	return d, nil
}

// open opens Pebble in a folder that is locked, checks that no commit is missing, and removes the files of a commit that
// did not finish.
func (d *Disk) open(logger *slog.Logger) (err error) {
	marked, err := d.readMark()
	if err != nil {
		return err
	}
	// Once the mark shows a commit, a missing database is damage, and must not be replaced by an empty one.
	options := &pebble.Options{
		FS: d.guard, Logger: pebbleLog{logger}, FormatMajorVersion: pebble.FormatTableFormatV6, ErrorIfNotExists: marked > 0,
		CacheSize: 32 << 20, MemTableSize: 8 << 20, MaxOpenFiles: 512, L0StopWritesThreshold: 24,
		EventListener: &pebble.EventListener{DataCorruption: func(pebble.DataCorruptionInfo) {}}, // the read has the error
	}
	options.Levels[0].FilterPolicy = bloom.FilterPolicy(10)
	d.db, err = pebble.Open(d.files.PathJoin(d.dir, pebbleName), options)
	if err != nil {
		return err
	}
	err = d.get([]byte{totalsSpace}, func(b []byte) error {
		_, err := binary.Decode(b, le, &d.totals)
		return err
	})
	if err != nil && !errors.Is(err, pebble.ErrNotFound) {
		return err
	}
	if err := d.checkCommits(marked); err != nil {
		return err
	}
	if err := d.each(garbageSpace, func(key, _ []byte) { d.garbage = append(d.garbage, binary.BigEndian.Uint64(key)) }); err != nil {
		return err
	}
	d.mark, err = d.files.OpenReadWrite(d.files.PathJoin(d.dir, markName), vfs.WriteCategoryUnspecified)
	if err != nil {
		return err
	}
	return cmp.Or(d.removeOrphans(), syncDir(d.files, d.dir))
}

// checkCommits notices damage to Pebble's log or manifest, which Pebble takes for a write that a crash cut short. Commits
// that are missing at the end show against marked, the count in the mark file. One that is missing in the middle shows in
// the chain: each commit deletes its predecessor's link, so only the first link and the last should be left.
func (d *Disk) checkCommits(marked uint64) error {
	var links []uint64
	if err := d.each(chainSpace, func(key, _ []byte) { links = append(links, binary.BigEndian.Uint64(key)) }); err != nil {
		return err
	}
	if last := d.totals.Commits; last < marked || last > 0 && !slices.Equal(links, slices.Compact([]uint64{1, last})) {
		return fmt.Errorf("%w: some of its %d commits are missing", ErrDamaged, max(last, marked))
	}
	return nil
}

// readMark returns a number of commits that the folder has had at least.
func (d *Disk) readMark() (uint64, error) {
	b, err := readFile(d.files, d.files.PathJoin(d.dir, markName), shortFile)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return 0, err
	} else if len(b) != 16 || le.Uint64(b[8:]) != xxh3.Hash(b[:8]) {
		return 0, nil
	}
	return le.Uint64(b), nil
}

// writeMark need not sync, or even succeed, because an older mark is a valid lower bound too.
func (d *Disk) writeMark() {
	b := le.AppendUint64(nil, d.totals.Commits)
	_, _ = d.mark.WriteAt(le.AppendUint64(b, xxh3.Hash(b)), 0)
}

// SetCluster labels the folder as one cluster's. It must not run beside a commit.
func (d *Disk) SetCluster(cluster uint64) error {
	if d.label.Cluster == cluster {
		return nil
	}
	label := d.label
	label.Cluster = cluster
	if err := WriteLabel(d.files, d.dir, label); err != nil {
		return err
	}
	d.label = label
	return nil
}

// Usage returns how many keys there are, and the sum of their [Cost]. It must not run beside a commit.
func (d *Disk) Usage() (keys, bytes int64) { return d.totals.Keys, d.totals.Bytes }

// Space returns the free and the total bytes of the file system, if it reports them.
func (d *Disk) Space() (free, total int64, known bool) {
	defer d.measuring.begin()()
	usage, err := d.files.GetDiskUsage(d.dir)
	return int64(usage.AvailBytes), int64(usage.TotalBytes), err == nil && usage.TotalBytes > 0
}

// Stalled reports whether Pebble is waiting for free space.
func (d *Disk) Stalled() bool { return d.guard.waiting.Load() > 0 }

// Failed is closed once no commit can succeed any more.
func (d *Disk) Failed() <-chan struct{} { return d.guard.healthy.Done() }

// Err says why the disk has failed, or is nil.
func (d *Disk) Err() error { return context.Cause(d.guard.healthy) }

// Abandon makes the disk fail, which ends any wait for free space.
func (d *Disk) Abandon(cause error) { d.guard.fail(cause) }

// Close needs all other calls to have returned, and all cursors to be closed.
func (d *Disk) Close() (err error) {
	d.guard.waitsForSpace.Store(false)
	if d.db != nil {
		err = d.db.Close()
	}
	if d.mark != nil {
		err = cmp.Or(err, d.mark.Sync(), d.mark.Close())
	}
	return cmp.Or(d.Err(), err, d.intents.close(), d.lock.Close())
}

// classify turns Pebble's reports of corruption into [ErrDamaged].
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

// Fatalf must not return. The guard keeps I/O errors from Pebble, so this is reached only if an invariant of Pebble's
// breaks.
func (l pebbleLog) Fatalf(format string, args ...any) { panic(fmt.Sprintf(format, args...)) }
