package memtable

import (
	"fmt"

	"github.com/dustin/go-humanize"

	"github.com/remotedram/remotedram/internal/protocol/layout"
	"github.com/remotedram/remotedram/internal/store/alloc"
	"github.com/remotedram/remotedram/kvstore"
)

// Reservation is memory for a value that nobody can read yet. It is a record that is in neither the index nor the tree.
// Its owner fills it without any lock, and ends it with either [Table.Commit] or [Reservation.Abort]. Only [Table.Grow]
// moves it.
type Reservation struct {
	// Value is the memory to fill, and ValueAddr is its offset in the node's space. It has whatever was there before.
	Value     []byte
	ValueAddr uint64
	// Meta points into the record, and is already filled in.
	Meta []byte

	table  *Table
	key    string
	record uint64
}

// Reserve returns memory for a value of size bytes.
//
// A caller that can free memory first passes lastTry as false. It then gets a [Shortage] at once if the value does not
// fit, or if the index is due to grow and cannot. With lastTry, Reserve waits briefly for pins that are in its way, and
// goes ahead even if the index stays too small.
func (t *Table) Reserve(key string, size uint64, meta []byte, lastTry bool) (Reservation, error) {
	offset := layout.ValueOffset(len(key), len(meta), size)
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.checkSize(offset, size); err != nil {
		return Reservation{}, err
	}
	if short := t.resizer.shortfall(); short > 0 && !lastTry {
		return Reservation{}, &Shortage{Bytes: short}
	}
	t.resizer.growUnlocking()
	n := linksSize + offset + size
	block, ok := t.pool.Alloc(n)
	if !ok {
		var err error
		block, err = t.compactUnlocking(n, 0, lastTry)
		if err != nil {
			return Reservation{}, err
		}
	}
	t.record(recordIn(block)).Init(key, meta, offset)
	r := Reservation{table: t, key: key}
	r.pointAt(block, offset, size)
	return r, nil
}

// checkSize refuses a value that would not fit even if the table were empty. offset is the value's within its record.
func (t *Table) checkSize(offset, size uint64) error {
	if size >= alloc.MaxSize || !t.pool.Fits(linksSize+offset+size) {
		return fmt.Errorf("%w: a value of %d bytes; the limit is the node's memory, %s less its index",
			kvstore.ErrTooLarge, size, humanize.IBytes(t.geometry.Size))
	}
	return nil
}

// pointAt gives a reservation its block, or the block that it has grown to.
func (r *Reservation) pointAt(block, offset, size uint64) {
	t := r.table
	t.reserved.Add(int64(size) - int64(len(r.Value)))
	r.record = recordIn(block)
	r.ValueAddr = r.record + offset
	r.Value, r.Meta = t.space[r.ValueAddr:][:size:size], t.record(r.record).Meta()
}

// Grow enlarges a reservation to size bytes, and keeps its contents. It may move, so nobody may be writing to it. After
// an error it is unchanged. lastTry is as for [Table.Reserve].
func (t *Table) Grow(r *Reservation, size uint64, lastTry bool) error {
	offset := r.ValueAddr - r.record
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.checkSize(offset, size); err != nil {
		return err
	}
	block, err := t.compactUnlocking(linksSize+offset+size, blockOf(r.record), lastTry)
	if err == nil {
		r.pointAt(block, offset, size)
	}
	return err
}

// ForecastReserve says whether a call of [Table.Reserve] that found no memory may find some soon.
func (t *Table) ForecastReserve(key string, size uint64, meta []byte) alloc.Forecast {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.pool.Forecast(linksSize+layout.ValueOffset(len(key), len(meta), size)+size, 0)
}

// ForecastGrow is [Table.ForecastReserve] for [Table.Grow].
func (t *Table) ForecastGrow(r *Reservation, size uint64) alloc.Forecast {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.pool.Forecast(linksSize+r.ValueAddr-r.record+size, blockOf(r.record))
}

// Abort gives the memory back. It does nothing for the zero Reservation.
func (r *Reservation) Abort() {
	if t := r.table; t != nil {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.reserved.Add(-int64(len(r.Value)))
		t.pool.Free(blockOf(r.record))
		t.pool.Unpin(blockOf(r.record))
	}
}

// PinReservation pins the first bytes of a reservation, as the value that info describes. The pin outlasts a commit or
// an abort.
func (t *Table) PinReservation(r *Reservation, info kvstore.Info) Pinned {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.pool.Pin(blockOf(r.record))
	info.Meta = r.Meta
	value := r.Value[:min(int64(len(r.Value)), info.Size)]
	return Pinned{Info: info, Value: value, ValueAddr: r.ValueAddr, table: t, record: r.record}
}

// Commit makes the first info.Size bytes of a reservation its key's value, and frees the rest. The meta is the
// reservation's, and not info's. saved says that the disk has the value. Commit cannot fail: a key that finds no slot is
// kept in the tree alone.
func (t *Table) Commit(r *Reservation, info *kvstore.Info, saved bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	old := t.find(r.key)
	t.pool.Trim(blockOf(r.record), linksSize+r.ValueAddr-r.record+uint64(info.Size))
	t.pool.Unpin(blockOf(r.record))
	t.reserved.Add(-int64(len(r.Value)))
	t.commits++
	record := t.record(r.record)
	record.Finish(info)
	t.payload += payloadOf(record)
	t.initUse(record, old, saved)
	t.expiry.include(record.Expires())
	if old.record == 0 {
		t.keys++
		t.tree.insert(r.record)
		if indexed := t.index.insert(old.hash, r.record); !indexed {
			t.resizer.leaveUnindexed(old.hash)
		}
		t.geometry.Seal(record, r.record)
		return
	}
	// Clients read meanwhile. In this order, the two records are never sealed at the same time.
	t.tree.replace(old.record, r.record)
	t.record(old.record).Unseal()
	t.index.point(old.slot, r.record)
	t.geometry.Seal(record, r.record)
	t.free(old.record)
}

// free gives an unsealed record back to the pool, which keeps it for as long as it is pinned.
func (t *Table) free(record uint64) {
	t.payload -= payloadOf(t.record(record))
	t.pool.Free(blockOf(record))
}

// Delete removes key's value, if it is resident. The hits of an evicted key are remembered, in case it comes back.
func (t *Table) Delete(key string, evicted bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if found := t.find(key); found.record != 0 {
		t.remove(found, evicted)
	}
}

// remove takes a resident key out of the index and the tree, and frees its record. It unseals the record first, because a
// client that remembers the record's address does not look at the index.
func (t *Table) remove(found location, rememberHits bool) {
	if rememberHits {
		t.usage.remember(found.hash, t.record(found.record).Use().Hits, t.keys)
	}
	t.record(found.record).Unseal()
	if found.slot.exists() {
		t.index.remove(found.hash, found.slot)
	} else {
		t.resizer.unindexed--
	}
	t.tree.remove(found.record)
	t.keys--
	t.free(found.record)
}
