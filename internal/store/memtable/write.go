package memtable

import (
	"fmt"

	"github.com/dustin/go-humanize"

	"github.com/remotedram/remotedram/internal/protocol/layout"
	"github.com/remotedram/remotedram/internal/store/alloc"
	"github.com/remotedram/remotedram/kvstore"
)

// Reservation is room for a value that nobody can read yet. It stays in place
// until [Table.Grow], [Table.Commit] or [Reservation.Abort].
type Reservation struct {
	// Value is the room to fill. It starts with whatever was there before.
	Value     []byte
	ValueAddr uint64
	// Meta is in place.
	Meta []byte

	table  *Table
	key    string
	record uint64
}

// Reserve makes room for a value of size bytes. If it need not insist, it returns a
// [Shortage] rather than wait for held records, or keep the index from growing.
func (e *Table) Reserve(key string, size uint64, meta []byte, insist bool) (Reservation, error) {
	offset := layout.ValueOffset(len(key), len(meta), size)
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.checkSize(offset, size); err != nil {
		return Reservation{}, err
	}
	if short := e.indexShortfall(); short > 0 && !insist {
		return Reservation{}, &Shortage{Bytes: short}
	}
	e.growIndex()
	n := linksSize + offset + size
	block, ok := e.pool.Alloc(n)
	if !ok {
		var err error
		if block, err = e.compact(n, 0, insist, func() (uint64, error) { return e.pool.Compact(n) }); err != nil {
			return Reservation{}, err
		}
	}
	e.record(recordIn(block)).Init(key, meta, offset)
	r := Reservation{table: e, key: key}
	e.place(&r, block, offset, size)
	return r, nil
}

func (e *Table) checkSize(offset, size uint64) error {
	if size >= alloc.MaxSize || !e.pool.Fits(linksSize+offset+size) {
		return fmt.Errorf("%w: a value of %d bytes; the limit is the node's memory, %s less its index",
			kvstore.ErrTooLarge, size, humanize.IBytes(e.geometry.Size))
	}
	return nil
}

func (e *Table) place(r *Reservation, block, offset, size uint64) {
	e.reserved.Add(int64(size) - int64(len(r.Value)))
	r.record = recordIn(block)
	r.ValueAddr = r.record + offset
	r.Value, r.Meta = e.space[r.ValueAddr:][:size:size], e.record(r.record).Meta()
}

// Grow enlarges a reservation to size bytes and keeps what it holds. It may
// move, so nobody may be writing to it. After an error it is as it was.
func (e *Table) Grow(r *Reservation, size uint64, insist bool) error {
	offset := r.ValueAddr - r.record
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.checkSize(offset, size); err != nil {
		return err
	}
	n := linksSize + offset + size
	block, err := e.compact(n, blockOf(r.record), insist, func() (uint64, error) { return e.pool.Grow(blockOf(r.record), n) })
	if err == nil {
		e.place(r, block, offset, size)
	}
	return err
}

// Abort gives the memory back. It does nothing for the zero Reservation.
func (r *Reservation) Abort() {
	e := r.table
	if e == nil {
		return
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.reserved.Add(-int64(len(r.Value)))
	e.pool.Free(blockOf(r.record))
	e.pool.Unpin(blockOf(r.record))
}

// PinReservation pins the first bytes of a reservation, as the value that info describes. The
// pin outlasts a commit or an abort.
func (e *Table) PinReservation(r *Reservation, info kvstore.Info) Pinned {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.pool.Pin(blockOf(r.record))
	info.Meta = r.Meta
	return Pinned{Info: info, Value: r.Value[:min(int64(len(r.Value)), info.Size)], ValueAddr: r.ValueAddr, table: e, record: r.record}
}

// Commit makes the first bytes of a reservation its key's value, which info describes but
// for its Meta. saved says that the disk has it.
func (e *Table) Commit(r *Reservation, info *kvstore.Info, saved bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	old := e.find(r.key)
	e.pool.Trim(blockOf(r.record), linksSize+r.ValueAddr-r.record+uint64(info.Size))
	e.pool.Unpin(blockOf(r.record))
	e.reserved.Add(-int64(len(r.Value)))
	e.commits++
	record := e.record(r.record)
	record.Finish(info)
	e.payload += payloadOf(record)
	e.admit(record, old, saved)
	e.expiry.note(record.Expires())
	if old.record == 0 {
		e.keys++
		e.tree.insert(r.record)
		if !e.index.insert(old.hash, r.record) {
			e.leaveUnindexed(old.hash)
		}
		e.geometry.Seal(record, r.record)
		return
	}
	e.tree.replace(old.record, r.record)
	e.record(old.record).Unseal()
	e.index.point(old.slot, r.record)
	e.geometry.Seal(record, r.record)
	e.discard(old.record)
}

func (e *Table) discard(record uint64) {
	e.payload -= payloadOf(e.record(record))
	e.pool.Free(blockOf(record))
}

// Delete removes key's value, if it has one. If it is evicted, its hits count should it come back.
func (e *Table) Delete(key string, evicted bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if found := e.find(key); found.record != 0 {
		e.remove(found, evicted)
	}
}

func (e *Table) remove(found entry, remember bool) {
	if remember {
		e.remember(found.hash, e.record(found.record).Use().Hits)
	}
	e.record(found.record).Unseal()
	if found.slot.exists() {
		e.index.remove(found.hash, found.slot)
	} else {
		e.growth.unindexed--
	}
	e.tree.remove(found.record)
	e.keys--
	e.discard(found.record)
}
