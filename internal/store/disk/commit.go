package disk

import (
	"cmp"
	"encoding/binary"
	"errors"

	"github.com/cockroachdb/pebble/v2"

	"github.com/remotedram/remotedram/internal/protocol/request"
)

// Batch is what one commit stores.
type Batch struct {
	// Mutations are of distinct keys.
	Mutations []*request.Mutation
	// IsNew promises, for each mutation, that the disk has no entry for its key. That saves looking for one.
	IsNew []bool
	// Notes are by name. A nil note is removed.
	Notes map[string][]byte
}

// Commit stores a batch atomically. After an error nothing has changed and the commit may be repeated, unless the disk has
// [Disk.Failed]. Its steps are ordered so that a crash between any two leaves a folder that [Open] can clean up:
//
//  1. It builds a Pebble batch in memory, and gives each large value the next file number.
//  2. It writes and syncs those files. A crash now leaves files from the stored NextFile on, which no entry names.
//  3. It commits and syncs the Pebble batch. This is the moment at which the commit takes effect.
//  4. It removes the files of the values that were replaced. A crash now leaves files that Pebble lists as garbage.
func (d *Disk) Commit(b Batch) error {
	defer d.committing.begin()()
	c := &commit{Batch: d.db.NewBatch(), totals: d.totals}
	defer c.Close()
	for i, m := range b.Mutations {
		if !b.IsNew[i] {
			// The value of a damaged entry cannot be found, and is leaked. That is better than a key that can never change.
			if old, found, err := d.Get(m.Key); found {
				c.remove(&old)
			} else if errors.Is(err, ErrDamaged) {
				c.unset(keyIn(entrySpace, m.Key))
			} else if err != nil {
				return err
			}
		}
		if !m.IsDelete() {
			c.add(m)
		}
	}
	c.setNotes(b.Notes)
	if err := d.writeFiles(c.files); err != nil {
		return err
	}
	return d.finish(c)
}

// SyncNotes stores notes, and syncs them. It may run beside a commit, and does not wait for that one's files. An error
// means that the disk has [Disk.Failed].
func (d *Disk) SyncNotes(notes map[string][]byte) error {
	defer d.noting.begin()()
	c := &commit{Batch: d.db.NewBatch()}
	defer c.Close()
	c.setNotes(notes)
	d.guard.once(func() error { return c.Commit(pebble.Sync) })
	return d.Err()
}

// Discard removes every key, but no note.
func (d *Disk) Discard() error {
	// The files go first. A crash in between is harmless, because the next incarnation discards again.
	values := d.files.PathJoin(d.dir, valuesName)
	if err := cmp.Or(d.files.RemoveAll(values), makeDir(d.files, values)); err != nil {
		return err
	}
	c := &commit{Batch: d.db.NewBatch(), totals: d.totals}
	defer c.Close()
	for _, space := range []byte{entrySpace, valueSpace, expirySpace} {
		_ = c.DeleteRange([]byte{space}, []byte{space + 1}, nil)
	}
	c.totals.Keys, c.totals.Bytes = 0, 0
	return d.finish(c)
}

// commit is a Pebble batch that is being built. The batch has no index, so adding to it cannot fail.
type commit struct {
	*pebble.Batch
	// totals is what the folder's will be, and garbage has the files that the batch leaves without an entry.
	totals  totals
	garbage []uint64
	// files has the large values that the batch names, which must be written before it is committed.
	files []valueFile
}

func (c *commit) set(key, value []byte) { _ = c.Set(key, value, nil) }
func (c *commit) unset(key []byte)      { _ = c.Delete(key, nil) }

func (c *commit) setNotes(notes map[string][]byte) {
	for name, note := range notes {
		if note == nil {
			c.unset(keyIn(noteSpace, name))
		} else {
			c.set(keyIn(noteSpace, name), note)
		}
	}
}

// remove deletes an entry and all that belongs to it. A file cannot be deleted atomically with the batch, so it is listed
// as garbage, which a crash does not forget.
func (c *commit) remove(old *Entry) {
	c.unset(keyIn(entrySpace, old.Key))
	if old.file != 0 {
		c.set(numberIn(garbageSpace, old.file), nil)
		c.garbage = append(c.garbage, old.file)
	} else if old.Info.Size > maxInline {
		_ = c.DeleteSized(keyIn(valueSpace, old.Key), uint32(old.Info.Size), nil)
	}
	if !old.Info.Expires.IsZero() {
		c.unset(expiryKey(old.Key, &old.Info))
	}
	c.totals.Keys, c.totals.Bytes = c.totals.Keys-1, c.totals.Bytes-old.cost()
}

// add stores a value according to its size: in its entry, under a key of its own, or in a file.
func (c *commit) add(m *request.Mutation) {
	e := Entry{Key: m.Key, Info: m.Info}
	switch {
	case m.Info.Size <= maxInline:
		e.inline = m.Value
	case m.Info.Size < MinFile:
		op := c.SetDeferred(1+len(m.Key), 8+len(m.Value))
		copy(op.Key, keyIn(valueSpace, m.Key))
		le.PutUint64(op.Value, e.sum(m.Value, 0))
		copy(op.Value[8:], m.Value)
		_ = op.Finish()
	default:
		e.file = c.totals.NextFile
		c.totals.NextFile++
		c.files = append(c.files, valueFile{e, m.Value})
	}
	c.set(keyIn(entrySpace, m.Key), e.encode())
	if !m.Info.Expires.IsZero() {
		c.set(expiryKey(m.Key, &m.Info), nil)
	}
	c.totals.Keys, c.totals.Bytes = c.totals.Keys+1, c.totals.Bytes+e.cost()
}

// finish commits the Pebble batch with the new totals, and then removes the files that have become garbage.
func (d *Disk) finish(c *commit) error {
	for _, file := range d.removed {
		c.unset(numberIn(garbageSpace, file))
	}
	// These are the links that checkCommits looks at.
	if c.totals.Commits > 1 {
		c.unset(numberIn(chainSpace, c.totals.Commits))
	}
	c.totals.Commits++
	c.set(numberIn(chainSpace, c.totals.Commits), nil)
	encoded, _ := binary.Append(nil, le, c.totals) // it has a fixed size
	c.set([]byte{totalsSpace}, encoded)
	d.guard.once(func() error { return c.Commit(pebble.Sync) })
	if err := d.Err(); err != nil {
		return err
	}
	d.totals = c.totals
	d.writeMark()
	d.removed, d.garbage = nil, append(d.garbage, c.garbage...)
	d.removeGarbage()
	return nil
}
