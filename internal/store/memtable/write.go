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

	shard  *shard
	key    string
	hash   layout.Hash
	record uint64
}

// Attempt says how far a call goes to find memory.
type Attempt struct {
	// Last is false for a caller that can free memory and try again. It then gets a [Shortage] at once if the value does
	// not fit, or if the index is due to grow and cannot. A last attempt goes ahead even if the index stays too small.
	Last bool
	// MayWait lets the call wait for another's compaction, and move any number of records for its value or for the index. A
	// last attempt then also waits briefly for pins that are in its way. Without it, the call moves a few MiB at most, and
	// returns [alloc.ErrWouldWait] if it would have to move more, or to wait.
	MayWait bool
}

// Reserve returns memory for a value of size bytes.
func (t *Table) Reserve(key string, size uint64, meta []byte, attempt Attempt) (Reservation, error) {
	h := t.geometry.Hash(key)
	s := t.shardOf(uint64(h))
	shape := layout.ShapeOf(len(key), len(meta), min(size, alloc.MaxSize))
	n := shape.Size(s.extras.expect())
	if !t.pool.Fits(n) {
		return Reservation{}, t.tooLarge(size)
	}
	// The keys spread evenly, so one shard's count stands for all.
	if keys := uint64(s.keys.Load()) * uint64(len(t.shards)); keys > t.resizer.growAbove.Load() {
		if err := t.resizer.growForWrite(keys, attempt); err != nil {
			return Reservation{}, err
		}
	}
	record, ok := t.pool.Alloc(s.Shard, n)
	if !ok {
		var err error
		record, err = t.compact(s, n, 0, attempt)
		if err != nil {
			return Reservation{}, err
		}
	}
	t.record(record).Init(shape, key, meta, record)
	s.reserved.Add(int64(size))
	r := Reservation{shard: s, key: key, hash: h}
	r.pointAt(record)
	return r, nil
}

// tooLarge refuses a value that would not fit even if the table were empty.
func (t *Table) tooLarge(size uint64) error {
	return fmt.Errorf("%w: a value of %d bytes; the limit is the node's memory, %s less its index",
		kvstore.ErrTooLarge, size, humanize.IBytes(t.geometry.Size))
}

// pointAt gives a reservation its record, or the record that it has grown to.
func (r *Reservation) pointAt(addr uint64) {
	record := r.shard.table.record(addr)
	offset, size := record.ValueSpan()
	r.record, r.ValueAddr = addr, addr+offset
	r.Value, r.Meta = record[offset:][:size:size], record.Meta()
}

// Grow enlarges a reservation to size bytes, and keeps its contents. It may move, so nobody may be writing to it. After
// an error it is unchanged.
func (t *Table) Grow(r *Reservation, size uint64, attempt Attempt) error {
	if !t.record(r.record).Long() {
		// The record's form cannot describe a longer value, and its bytes are few.
		larger, err := t.Reserve(r.key, size, r.Meta, attempt)
		if err == nil {
			copy(larger.Value, r.Value)
			r.Abort()
			*r = larger
		}
		return err
	}
	n := t.record(r.record).Size(min(size, alloc.MaxSize), 0)
	if !t.pool.Fits(n) {
		return t.tooLarge(size)
	}
	record, err := t.compact(r.shard, n, r.record, attempt)
	if err == nil {
		t.record(record).SetValueLen(size)
		r.shard.reserved.Add(int64(size) - int64(len(r.Value)))
		r.pointAt(record)
	}
	return err
}

// ForecastReserve says whether a call of [Table.Reserve] that found no memory may find some soon.
func (t *Table) ForecastReserve(key string, size uint64, meta []byte) alloc.Forecast {
	return t.pool.Forecast(layout.ShapeOf(len(key), len(meta), size).Size(layout.AllExtras), 0)
}

// ForecastGrow is [Table.ForecastReserve] for [Table.Grow].
func (t *Table) ForecastGrow(r *Reservation, size uint64) alloc.Forecast {
	return t.pool.Forecast(layout.ShapeOf(len(r.key), len(r.Meta), size).Size(layout.AllExtras), r.record)
}

// Abort gives the memory back. It does nothing for the zero Reservation.
func (r *Reservation) Abort() {
	if s := r.shard; s != nil {
		s.reserved.Add(-int64(len(r.Value)))
		s.discard(r.record)
	}
}

// discard frees the record of a reservation. It takes the shard's lock.
func (s *shard) discard(record uint64) {
	s.Lock()
	defer s.Unlock()
	s.Free(record)
	s.Unpin(record)
}

// PinReservation pins the first bytes of a reservation, as the value that info describes. The pin outlasts a commit or
// an abort.
func (t *Table) PinReservation(r *Reservation, info kvstore.Info) Pinned {
	r.shard.Lock()
	defer r.shard.Unlock()
	r.shard.Pin(r.record)
	info.Meta = r.Meta
	value := r.Value[:min(int64(len(r.Value)), info.Size)]
	return Pinned{Info: info, Value: value, ValueAddr: r.ValueAddr, shard: r.shard, record: r.record}
}

// Commit makes the first info.Size bytes of a reservation its key's value, and frees the rest. The meta is the
// reservation's, and not info's. saved says that the disk has the value. Commit cannot fail: a key that finds no slot is
// kept in the tree alone.
func (t *Table) Commit(r *Reservation, info *kvstore.Info, saved bool) { t.commit(r, info, saved, nil) }

// Replace is Commit of a value that no disk has. If the key has had a value, it sets old to describe that.
func (t *Table) Replace(r *Reservation, info *kvstore.Info, old *Summary) {
	t.commit(r, info, false, old)
}

func (t *Table) commit(r *Reservation, info *kvstore.Info, saved bool, old *Summary) {
	s, needed := r.shard, t.geometry.ExtrasOf(info)
	addr, hasRoom := r.record, true
	if needed != 0 || info.Size != int64(len(r.Value)) {
		addr, hasRoom = t.fit(r, uint64(info.Size), needed)
	}
	record := t.record(addr)
	s.reserved.Add(-int64(len(r.Value)))
	s.Lock()
	defer s.Unlock()
	if hasRoom {
		record.Finish(info, needed)
	} else {
		record.Finish(info, 0)
		s.extras.addOverflow(addr, info)
	}
	if !record.Long() {
		s.extras.learn(needed)
	}
	if needed&layout.Expiry != 0 {
		t.expiry.include(info.Expires)
	}
	s.Unpin(addr)
	found := s.find(r.hash, r.key)
	if old != nil && found.record != 0 {
		s.summarize(found.record, old)
	}
	s.link(addr, found, saved)
}

// link makes a finished record the current one of the key that old has located.
func (s *shard) link(record uint64, old location, saved bool) {
	t := s.table
	s.payload += t.record(record).Payload()
	s.initUse(t.record(record), old, saved)
	if old.record == 0 {
		s.keys.Add(1)
		s.tree.insert(record)
		if indexed := t.index.insert(old.hash, record); !indexed {
			s.leaveUnindexed(old.hash)
		}
		s.seal(record)
		return
	}
	// Clients read meanwhile. In this order, the two records are never sealed at the same time.
	s.tree.replace(old.record, record)
	t.record(old.record).Unseal()
	t.index.point(old.slot, record)
	s.seal(record)
	s.free(old.record)
}

// free gives an unsealed record back to the pool, which keeps it for as long as it is pinned.
func (s *shard) free(record uint64) {
	s.payload -= s.table.record(record).Payload()
	if s.extras.overflows(record) {
		delete(s.extras.overflow, record)
	}
	s.Free(record)
}

// Delete removes key's value, if it is resident. The hits of an evicted key are remembered, in case it comes back.
func (t *Table) Delete(key string, evicted bool) {
	s, found := t.lockKey(key)
	defer s.Unlock()
	if found.record != 0 {
		s.remove(found, evicted)
	}
}

// remove takes a resident key out of the index and the tree, and frees its record. It unseals the record first, because a
// client that remembers the record's address does not look at the index.
func (s *shard) remove(found location, rememberHits bool) {
	t := s.table
	if rememberHits {
		s.remember(found.hash, t.record(found.record).Use().Hits)
	}
	t.record(found.record).Unseal()
	if found.slot.exists() {
		t.index.remove(found.hash, found.slot)
	} else {
		s.unindexed--
	}
	s.tree.remove(found.record)
	s.keys.Add(-1)
	s.free(found.record)
}
