package memtable

import (
	"github.com/remotedram/remotedram/internal/protocol/layout"
	"github.com/remotedram/remotedram/kvstore"
)

// A key that is only on the disk takes no memory. Instead its home bucket has the Cold mark, so that nobody takes a miss
// in that bucket for proof that a key is absent.
//
// A mark does not say which keys it stands for, so it stays when they are deleted or loaded. A needless mark is safe, but
// turns a client's one-sided miss into a request. So the store rebuilds the marks now and then, by mark and sweep with
// a second mark, NextCold:
//
//  1. [Table.BeginMarkRebuild] clears NextCold in all buckets.
//  2. [Table.KeepColdMark] sets it for each key on the disk that is not resident. A spill meanwhile sets it too.
//  3. [Table.EndMarkRebuild] clears Cold wherever NextCold is not set.

// savedBit is the bit of a record's [layout.Use] which says that the disk has the value.
const savedBit = 1 << (layout.NoteBits - 1)

// MarkSaved notes that the disk has key's resident value, if that has this generation.
func (t *Table) MarkSaved(key string, generation kvstore.Generation) {
	s, found := t.lockKey(key)
	defer s.Unlock()
	if found.record == 0 {
		return
	}
	var info kvstore.Info
	s.describe(found.record, &info)
	if info.Generation == generation {
		use := t.record(found.record).Use()
		use.Notes |= savedBit
		t.record(found.record).SetUse(use)
	}
}

// Spill frees key's record if the disk has it, and reports whether it did.
func (t *Table) Spill(key string) bool {
	s, found := t.lockKey(key)
	defer s.Unlock()
	if found.record == 0 || t.record(found.record).Use().Notes&savedBit == 0 {
		return false
	}
	// The mark comes first, so that a client sees either the key or the mark. The home gets a new stamp even if it has the
	// mark already.
	t.index.change(t.index.probe(found.hash, 0), func(b *layout.Bucket) { b.SetMarks(b.Marks() | layout.Cold | layout.NextCold) })
	s.remove(found, true)
	return true
}

// editMarks edits the marks of all buckets, one segment at a time. A split in between copies a segment's marks to a later
// segment, which is then edited again. A merge would carry unedited marks to an earlier one, so the index does not shrink
// meanwhile.
func (t *Table) editMarks(edit func(layout.Marks) layout.Marks) {
	t.resizer.addMarkEdits(1)
	defer t.resizer.addMarkEdits(-1)
	for segment := uint64(0); segment < t.Segments(); segment++ { //nolint:intrange // the index may grow meanwhile
		s := t.shardOf(segment)
		s.Lock()
		t.index.editMarks(segment, edit)
		s.Unlock()
	}
}

// AssumeCold marks every bucket, for a table whose disk may have any key.
func (t *Table) AssumeCold() {
	t.editMarks(func(m layout.Marks) layout.Marks { return m | layout.Cold })
}

// BeginMarkRebuild starts a rebuild. The caller then passes [Table.KeepColdMark] every key that is on the disk.
func (t *Table) BeginMarkRebuild() {
	t.editMarks(func(m layout.Marks) layout.Marks { return m &^ layout.NextCold })
}

// KeepColdMark keeps the mark of a key's home bucket, unless the key is resident.
func (t *Table) KeepColdMark(key string) {
	s, found := t.lockKey(key)
	defer s.Unlock()
	if found.record == 0 {
		t.index.addMarks(found.hash, layout.NextCold)
	}
}

// EndMarkRebuild removes the marks that were neither kept nor made since the rebuild began.
func (t *Table) EndMarkRebuild() {
	t.editMarks(func(m layout.Marks) layout.Marks {
		if m&layout.NextCold == 0 {
			return m &^ layout.Cold
		}
		return m
	})
}
