package disk

import (
	"cmp"
	"encoding/binary"
	"errors"

	"github.com/cockroachdb/pebble/v2"

	"github.com/remotedram/remotedram/internal/protocol/request"
)

// Update is a mutation on its way to the disk.
type Update struct {
	request.Mutation
	// Fresh promises that the key has no entry, which saves looking for it.
	Fresh bool
}

// Commit stores updates of distinct keys, and notes by their names, all at once. A nil note
// is removed. After an error nothing has changed, unless the disk has [Disk.Failed].
func (d *Disk) Commit(updates []Update, notes map[string][]byte) error {
	defer d.committing.begin()()
	c := &commit{Batch: d.db.NewBatch(), state: d.state}
	defer c.Close()
	entries := make([]Entry, len(updates))
	for i := range updates {
		u := &updates[i]
		if !u.Fresh {
			// What a damaged entry names stays behind, which is better than a key that can never change.
			if old, found, err := d.Get(u.Key); found {
				c.remove(&old)
			} else if errors.Is(err, ErrDamaged) {
				c.unset(keyIn(entrySpace, u.Key))
			} else if err != nil {
				return err
			}
		}
		if !u.IsDelete() {
			entries[i] = c.add(u)
		}
	}
	c.setNotes(notes)
	if err := d.writeFiles(entries, updates); err != nil {
		return err
	}
	return d.finish(c)
}

// SyncNotes stores notes at once. It may run beside a commit, and does not wait for that one's files.
// An error means that the disk has [Disk.Failed].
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
	// The files go first: whoever discards does so again after a crash.
	values := d.files.PathJoin(d.dir, valuesName)
	if err := cmp.Or(d.files.RemoveAll(values), makeDir(d.files, values)); err != nil {
		return err
	}
	c := &commit{Batch: d.db.NewBatch(), state: d.state}
	defer c.Close()
	for _, space := range []byte{entrySpace, valueSpace, expirySpace} {
		_ = c.DeleteRange([]byte{space}, []byte{space + 1}, nil)
	}
	c.state.Keys, c.state.Bytes = 0, 0
	return d.finish(c)
}

// commit is a batch without an index, whose changes cannot fail, and what follows from it.
type commit struct {
	*pebble.Batch
	state   state
	garbage []uint64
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
	c.state.Keys, c.state.Bytes = c.state.Keys-1, c.state.Bytes-old.cost()
}

func (c *commit) add(u *Update) Entry {
	e := Entry{Key: u.Key, Info: u.Info}
	switch {
	case u.Info.Size <= maxInline:
		e.inline = u.Value
	case u.Info.Size < MinFile:
		op := c.SetDeferred(1+len(u.Key), 8+len(u.Value))
		copy(op.Key, keyIn(valueSpace, u.Key))
		le.PutUint64(op.Value, e.sum(u.Value, 0))
		copy(op.Value[8:], u.Value)
		_ = op.Finish()
	default:
		e.file = c.state.NextFile
		c.state.NextFile++
	}
	c.set(keyIn(entrySpace, u.Key), e.encode())
	if !u.Info.Expires.IsZero() {
		c.set(expiryKey(u.Key, &u.Info), nil)
	}
	c.state.Keys, c.state.Bytes = c.state.Keys+1, c.state.Bytes+e.cost()
	return e
}

func (d *Disk) finish(c *commit) error {
	for _, file := range d.removed {
		c.unset(numberIn(garbageSpace, file))
	}
	// A commit that goes missing leaves the link before it behind. The first stays for good.
	if c.state.Commits > 1 {
		c.unset(numberIn(chainSpace, c.state.Commits))
	}
	c.state.Commits++
	c.set(numberIn(chainSpace, c.state.Commits), nil)
	encoded, _ := binary.Append(nil, le, c.state) // it has a fixed size
	c.set([]byte{stateSpace}, encoded)
	d.guard.once(func() error { return c.Commit(pebble.Sync) })
	if err := d.Err(); err != nil {
		return err
	}
	d.mu.Lock()
	d.state = c.state
	d.mu.Unlock()
	d.writeMark()
	d.removed, d.garbage = nil, append(d.garbage, c.garbage...)
	d.removeGarbage()
	return nil
}
