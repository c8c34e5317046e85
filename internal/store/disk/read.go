package disk

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/cockroachdb/pebble/v2"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// get passes use the value of one of Pebble's keys. The bytes are valid only during that call.
func (d *Disk) get(key []byte, use func([]byte) error) error {
	defer d.reading.begin()()
	b, closer, err := d.db.Get(key)
	if err != nil {
		return classify(err)
	}
	return cmp.Or(use(b), closer.Close())
}

func (d *Disk) iterate(from, to []byte) *pebble.Iterator {
	iterator, _ := d.db.NewIter(&pebble.IterOptions{LowerBound: from, UpperBound: to}) // only a snapshot's can fail
	return iterator
}

// each passes use every key in a space, without its first byte, and its value. The bytes are valid only during that call.
func (d *Disk) each(space byte, use func(key, value []byte)) error {
	iterator := d.iterate([]byte{space}, []byte{space + 1})
	for iterator.First(); iterator.Valid(); iterator.Next() {
		use(iterator.Key()[1:], iterator.Value())
	}
	return classify(iterator.Close())
}

// Get returns key's entry.
func (d *Disk) Get(key string) (e Entry, found bool, err error) {
	err = d.get(keyIn(entrySpace, key), func(b []byte) (err error) {
		e, err = decodeEntry(key, b)
		return err
	})
	if errors.Is(err, pebble.ErrNotFound) {
		return e, false, nil
	}
	return e, err == nil, err
}

// Read fills dst with a part of a value that [Entry.Span] has chosen, and checks it. A value that has been replaced since
// its entry was read looks damaged, so the caller must rule that out before it reports damage.
func (d *Disk) Read(e *Entry, offset int64, dst []byte) error {
	switch {
	case e.file != 0:
		defer d.reading.begin()()
		return d.readBlocks(e, offset, dst)
	case e.Info.Size <= maxInline && len(e.inline) >= len(dst):
		copy(dst, e.inline)
		return nil
	}
	damaged := fmt.Errorf("%w: a value is missing, or does not match its checksum", ErrDamaged)
	err := d.get(keyIn(valueSpace, e.Key), func(b []byte) error {
		if len(b) != 8+len(dst) || le.Uint64(b) != e.sum(b[8:], 0) {
			return damaged
		}
		copy(dst, b[8:])
		return nil
	})
	if errors.Is(err, pebble.ErrNotFound) {
		return damaged
	}
	return err
}

// Verify reads a whole value and checks it, a piece at a time. It calls pace with the length of each, until that returns false.
func (d *Disk) Verify(e *Entry, pace func(bytes int64) bool) error {
	buffer := make([]byte, min(e.Info.Size, pieceSize))
	for offset := int64(0); offset == 0 || offset < e.Info.Size; offset += pieceSize {
		piece := buffer[:min(e.Info.Size-offset, pieceSize)]
		if err := d.Read(e, offset, piece); err != nil {
			return err
		}
		if goOn := pace(int64(len(piece))); !goOn {
			break
		}
	}
	return nil
}

// Notes returns all notes that have been committed, by name.
func (d *Disk) Notes() (map[string][]byte, error) {
	notes := map[string][]byte{}
	return notes, d.each(noteSpace, func(name, note []byte) { notes[string(name)] = bytes.Clone(note) })
}

// Expired returns up to limit keys that expire by now, the earliest first. from is empty at first, and is then the next
// of the previous call. next is empty once no more are left.
func (d *Disk) Expired(now time.Time, from string, limit int) (keys []string, next string, err error) {
	iterator := d.iterate([]byte{expirySpace}, numberIn(expirySpace, uint64(request.Millis(now))+1))
	for iterator.SeekGE(keyIn(expirySpace, from)); iterator.Valid() && next == ""; iterator.Next() {
		if key := iterator.Key()[1:]; len(keys) < limit {
			keys = append(keys, string(key[8:]))
		} else {
			next = string(key)
		}
	}
	return keys, next, classify(iterator.Close())
}

// Cursor is a [request.Cursor] over the entries as they were when it was made.
type Cursor struct {
	iterator *pebble.Iterator
	entry    Entry
	err      error
}

// NewCursor takes a snapshot of the entries. It does no I/O, so it may be called under a lock. The caller must close the
// cursor soon, because it keeps Pebble's old files alive.
func (d *Disk) NewCursor() *Cursor {
	return &Cursor{iterator: d.iterate([]byte{entrySpace}, []byte{entrySpace + 1})}
}

// Seek implements [request.Cursor].
func (c *Cursor) Seek(key string) bool { return c.decode(c.iterator.SeekGE(keyIn(entrySpace, key))) }

// Next implements [request.Cursor].
func (c *Cursor) Next() bool { return c.decode(c.iterator.Next()) }

// decode reads the entry that the iterator has moved to. A damaged one ends the cursor, and Close reports it.
func (c *Cursor) decode(valid bool) bool {
	if valid {
		c.entry, c.err = decodeEntry(string(c.iterator.Key()[1:]), c.iterator.Value())
	}
	return valid && c.err == nil
}

// Entry implements [request.Cursor].
func (c *Cursor) Entry() kvstore.Entry { return kvstore.Entry{Key: c.entry.Key, Info: c.entry.Info} }

// Close returns the error that made the cursor end early, if any did.
func (c *Cursor) Close() error { return cmp.Or(classify(c.iterator.Close()), c.err) }
