package engine

import (
	"fmt"

	"github.com/dustin/go-humanize"

	"github.com/remotedram/remotedram/internal/layout"
	"github.com/remotedram/remotedram/internal/memory"
	"github.com/remotedram/remotedram/kvstore"
)

// Reservation is room for a value that nobody can read yet. It stays in place
// until [Engine.Grow], [Engine.Commit] or [Engine.Abort].
type Reservation struct {
	// Value is the room to fill. It starts with whatever was there before.
	Value     []byte
	ValueAddr uint64
	// Meta is in place.
	Meta []byte

	key    string
	record uint64
}

// Change is what a commit or delete added to the keys, and to their bytes with meta and value.
type Change struct{ Keys, Bytes int64 }

// Reserve makes room for a value of size bytes.
func (e *Engine) Reserve(key string, size uint64, meta []byte) (Reservation, error) {
	offset := layout.ValueOffset(len(key), len(meta), size)
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.checkSize(offset, size); err != nil {
		return Reservation{}, err
	}
	e.growIndex()
	n := linksSize + offset + size
	block, ok := e.pool.Alloc(n)
	if !ok {
		var err error
		if block, err = e.compact(size, func() (uint64, error) { return e.pool.Compact(n) }); err != nil {
			return Reservation{}, err
		}
	}
	e.record(recordIn(block)).Init(key, meta, offset)
	r := Reservation{key: key}
	e.place(&r, block, offset, size)
	return r, nil
}

func (e *Engine) checkSize(offset, size uint64) error {
	if size >= memory.MaxSize || !e.pool.Fits(linksSize+offset+size) {
		return fmt.Errorf("%w: a value of %d bytes; the limit is the node's memory, %s less its index",
			kvstore.ErrTooLarge, size, humanize.IBytes(e.geometry.Size))
	}
	return nil
}

func (e *Engine) place(r *Reservation, block, offset, size uint64) {
	r.record = recordIn(block)
	r.ValueAddr = r.record + offset
	r.Value, r.Meta = e.space[r.ValueAddr:][:size:size], e.record(r.record).Meta()
}

// Grow enlarges a reservation to size bytes and keeps what it holds. It may
// move, so nobody may be writing to it. After an error it is as it was.
func (e *Engine) Grow(r *Reservation, size uint64) error {
	offset := r.ValueAddr - r.record
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.checkSize(offset, size); err != nil {
		return err
	}
	block, err := e.compact(size, func() (uint64, error) { return e.pool.Grow(blockOf(r.record), linksSize+offset+size) })
	if err == nil {
		e.place(r, block, offset, size)
	}
	return err
}

// Abort gives a reservation back.
func (e *Engine) Abort(r *Reservation) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.pool.Free(blockOf(r.record))
	e.pool.Unhold(blockOf(r.record))
}

// Commit makes the first size bytes of a reservation its key's value.
func (e *Engine) Commit(r *Reservation, size uint64, generation kvstore.Generation) Change {
	e.mu.Lock()
	defer e.mu.Unlock()
	old := e.find(r.key)
	e.pool.Trim(blockOf(r.record), linksSize+r.ValueAddr-r.record+size)
	e.pool.Unhold(blockOf(r.record))
	e.commits++
	record := e.record(r.record)
	record.Finish(generation, size)
	e.payload += payloadOf(record)

	if old.record == 0 {
		e.keys++
		e.tree.insert(r.record)
		if !e.index.insert(old.hash, r.record) {
			e.leaveUnindexed(old.hash)
		}
		e.geometry.Seal(record, r.record)
		return Change{1, int64(payloadOf(record))}
	}
	e.tree.replace(old.record, r.record)
	e.record(old.record).Unseal()
	e.index.point(old.slot, r.record)
	e.geometry.Seal(record, r.record)
	return Change{0, int64(payloadOf(record)) - e.discard(old.record)}
}

func (e *Engine) discard(record uint64) (bytes int64) {
	payload := payloadOf(e.record(record))
	e.payload -= payload
	e.pool.Free(blockOf(record))
	return int64(payload)
}

// Delete removes key's value, if it has one.
func (e *Engine) Delete(key string) Change {
	e.mu.Lock()
	defer e.mu.Unlock()
	found := e.find(key)
	if found.record == 0 {
		return Change{}
	}
	e.record(found.record).Unseal()
	if found.slot.exists() {
		e.index.remove(found.hash, found.slot)
	} else {
		e.growth.unindexed--
	}
	e.tree.remove(found.record)
	e.keys--
	return Change{-1, -e.discard(found.record)}
}
