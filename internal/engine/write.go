package engine

import (
	"fmt"

	"github.com/dustin/go-humanize"

	"github.com/remotedram/remotedram/internal/layout"
	"github.com/remotedram/remotedram/internal/memory"
	"github.com/remotedram/remotedram/internal/plan"
	"github.com/remotedram/remotedram/kvstore"
)

// Reservation is room for a value that nobody can read yet. It stays in place
// until [Engine.Grow], [Engine.Commit] or [Engine.Abort].
type Reservation struct {
	// Value is the room to fill. It starts with whatever was there before.
	Value     []byte
	ValueAddr uint64

	key    string
	plan   plan.Write
	record uint64
}

// Reserve makes room for a value of size bytes. It checks the plan's condition,
// to save filling the room in vain, and Commit checks it again.
func (e *Engine) Reserve(key string, size uint64, terms plan.Write) (Reservation, error) {
	offset := layout.ValueOffset(len(key), len(terms.Meta), size)
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.checkSize(offset, size); err != nil {
		return Reservation{}, err
	}
	if terms.Condition != plan.ConditionNone && !e.allows(&terms, e.find(key)) {
		return Reservation{}, kvstore.ErrConflict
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
	e.record(recordIn(block)).Init(key, terms.Meta, offset)
	terms.Meta = nil
	r := Reservation{key: key, plan: terms}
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
	r.Value = e.space[r.ValueAddr:][:size:size]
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
	e.abort(r)
}

func (e *Engine) abort(r *Reservation) {
	e.pool.Free(blockOf(r.record))
	e.pool.Unhold(blockOf(r.record))
}

// Commit makes the first size bytes of a reservation its key's value. The
// reservation is over, whatever the result.
func (e *Engine) Commit(r *Reservation, size uint64) (kvstore.Generation, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	old := e.find(r.key)
	if !e.allows(&r.plan, old) {
		e.abort(r)
		return kvstore.Generation{}, kvstore.ErrConflict
	}
	e.pool.Trim(blockOf(r.record), linksSize+r.ValueAddr-r.record+size)
	e.pool.Unhold(blockOf(r.record))
	e.counter++
	record := e.record(r.record)
	record.Finish(e.counter, size)
	e.payload += payloadOf(record)

	if old.record == 0 {
		e.keys++
		e.tree.insert(r.record)
		if !e.index.insert(old.hash, r.record) {
			e.leaveUnindexed(old.hash)
		}
		e.geometry.Seal(record, r.record)
		return e.geometry.Generation(record), nil
	}
	e.tree.replace(old.record, r.record)
	e.record(old.record).Unseal()
	e.index.point(old.slot, r.record)
	e.geometry.Seal(record, r.record)
	e.discard(old.record)
	return e.geometry.Generation(record), nil
}

func (e *Engine) discard(record uint64) {
	e.payload -= payloadOf(e.record(record))
	e.pool.Free(blockOf(record))
}

// Put stores a value that is at hand.
func (e *Engine) Put(key string, value []byte, terms plan.Write) (kvstore.Generation, error) {
	r, err := e.Reserve(key, uint64(len(value)), terms)
	if err != nil {
		return kvstore.Generation{}, err
	}
	copy(r.Value, value)
	return e.Commit(&r, uint64(len(value)))
}

// Delete removes key's value, if it has one.
func (e *Engine) Delete(key string, terms plan.Write) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	found := e.find(key)
	if !e.allows(&terms, found) {
		return kvstore.ErrConflict
	}
	if found.record != 0 {
		e.remove(found)
	}
	return nil
}

// DeleteRange removes the first keys of [start, end), where an empty end is no
// limit. It returns the start of the rest, or "" if there is none.
func (e *Engine) DeleteRange(start, end string) (next string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for at, left := e.tree.seek(start), pageLimit; at != 0; left-- {
		key := e.record(at).Key()
		if end != "" && string(key) >= end {
			break
		}
		if left == 0 {
			return string(key)
		}
		found := e.entryOf(at)
		at = e.tree.next(at)
		e.remove(found)
	}
	return ""
}

func (e *Engine) remove(found entry) {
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
