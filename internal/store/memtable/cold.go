package memtable

import (
	"github.com/remotedram/remotedram/internal/protocol/layout"
	"github.com/remotedram/remotedram/kvstore"
)

// A key that is only on the disk costs no memory. Its home is marked instead, so that no
// miss there is believed. Marks are never too few, and a census removes the needless ones.

// savedNote is the bit of a record's notes that says that the disk has it.
const savedNote = 1 << 23

// MarkSaved notes that the disk has a key's value, if that has this generation.
func (e *Table) MarkSaved(key string, generation kvstore.Generation) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if at := e.find(key).record; at != 0 && e.record(at).Generation() == generation {
		use := e.record(at).Use()
		use.Notes |= savedNote
		e.record(at).SetUse(use)
	}
}

// Spill frees key's record, and reports that, if the disk has it.
func (e *Table) Spill(key string) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	found := e.find(key)
	if found.record == 0 || e.record(found.record).Use().Notes&savedNote == 0 {
		return false
	}
	e.index.change(e.index.probe(found.hash, 0), func(b *layout.Bucket) {
		b.SetMarks(b.Marks() | layout.Cold | layout.NextCold)
		b.AddDeparture()
	})
	e.remove(found, true)
	return true
}

// remark edits the marks of all buckets, and lets go of mu after each segment. A split in
// between copies a segment's marks to a later one, which is then edited again. A merge would
// carry unedited marks to an earlier one, so the index does not shrink meanwhile.
func (e *Table) remark(edit func(layout.Marks) layout.Marks) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.growth.remarking++
	for segment := uint64(0); segment < e.index.segments; segment++ { //nolint:intrange // the index may grow meanwhile
		e.index.remark(segment, edit)
		e.unlocked(func() {})
	}
	e.growth.remarking--
}

// AssumeCold is for an engine whose disk may have any key.
func (e *Table) AssumeCold() {
	e.remark(func(m layout.Marks) layout.Marks { return m | layout.Cold })
}

// BeginMarkRebuild starts one. Pass [Table.Count] every key that is on the disk after that.
func (e *Table) BeginMarkRebuild() {
	e.remark(func(m layout.Marks) layout.Marks { return m &^ layout.NextCold })
}

// KeepColdMark keeps the mark of a key's home, unless the key is resident.
func (e *Table) KeepColdMark(key string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if found := e.find(key); found.record == 0 {
		e.index.addMarks(found.hash, layout.NextCold)
	}
}

// EndMarkRebuild removes the marks that were not kept, or made, since its beginning.
func (e *Table) EndMarkRebuild() {
	e.remark(func(m layout.Marks) layout.Marks {
		if m&layout.NextCold == 0 {
			return m &^ layout.Cold
		}
		return m
	})
}
