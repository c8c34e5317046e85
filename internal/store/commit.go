package store

import (
	"context"
	"encoding/binary"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/store/disk"
)

const (
	// One commit takes about so many entries, so many bytes for Pebble, and so many bytes for files.
	commitEntries, commitPebbleBytes, commitFileBytes = 4 << 10, 2 << 20, 64 << 20
	// retireEntries is how many committed entries leave the queue in one step, so that writers need not wait for all.
	retireEntries = 32
	// linger is how long entries gather when nobody waits for them.
	linger = 10 * time.Millisecond
	// commitRetryPause is the wait after a commit that failed.
	commitRetryPause = 100 * time.Millisecond
)

// committer is the one goroutine that moves entries from the write queue to the disk. It commits a prefix of the queue
// at a time, in one synced batch. So a crash leaves a prefix of the changes, and one sync serves all who wait.
//
// An entry stays in the queue until its commit has succeeded. A commit that fails is repeated until the disk fails for
// good, and meanwhile the queue fills up and holds writes back.
type committer struct {
	*shared
	intents *intentLog
	budget  *diskBudget
	// [Store.Close] closes closing. The goroutine ends when it is next idle, and then closes done.
	closing, done chan struct{}
}

// run commits until the disk fails or the store closes. When the queue is empty it waits for an entry, and then lingers so
// that others can join the commit. After a second with no entry it marks the folder as clean.
func (c *committer) run() {
	defer close(c.done)
	for more := true; c.disk.Err() == nil; more = c.commit() {
		c.budget.measure()
		if more {
			continue
		}
		select {
		case <-c.queue.work:
			retry.SleepUnless(context.Background(), linger, c.queue.urgent)
		case <-time.After(time.Second):
			c.intents.markClean()
		case <-c.closing:
			return
		}
	}
}

// commit saves the first entries of the queue, and reports whether it should be called again at once.
func (c *committer) commit() (more bool) {
	q := &c.queue
	c.mu.Lock()
	entries, m := q.entries, q.newMap
	c.mu.Unlock()
	if len(entries) == 0 {
		return false
	}
	taken, batch := c.nextBatch(entries)
	changes := taken[len(taken)-1].number
	// The count is stored with the changes, so recovery can tell which intents the folder already has.
	batch.Notes[changesNote] = binary.LittleEndian.AppendUint64(nil, changes)
	// The map's entry in the queue is only a placeholder, which would remove the note.
	delete(batch.Notes, mapNote)
	var err error
	if m != nil {
		batch.Notes[mapNote] = m.Encode(0)
		err = c.disk.SetCluster(m.Cluster)
	}
	if err == nil {
		err = c.disk.Commit(batch)
	}
	c.setProblem(err)
	if err != nil {
		_ = retry.Sleep(context.Background(), commitRetryPause)
		return true
	}
	q.savedChanges.Store(changes)
	for some := range slices.Chunk(taken, retireEntries) {
		c.retireFirst(some)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if q.newMap == m {
		q.newMap = nil
	}
	// The copy lets the garbage collector have the entries that have been cut off.
	q.entries = slices.Clone(q.entries)
	q.progress.Notify()
	return len(taken) < len(entries)
}

// nextBatch returns the entries that fit in one commit, at least one, and a batch with the last state of each of their keys
// and notes. For a key that is repeated, IsNew stays that of its first entry, since it describes the disk before the commit.
func (c *committer) nextBatch(entries []*entry) (taken []*entry, batch disk.Batch) {
	batch.Notes = map[string][]byte{}
	positions := map[string]int{}
	// A short commit gives memory back sooner, so that writers and the disk work side by side.
	pebbleLeft, filesLeft := int64(commitPebbleBytes), min(commitFileBytes, int64(c.table.Geometry().Size/4))
	for i, e := range entries {
		if len(e.Value) >= disk.MinFile && !e.isNote {
			filesLeft -= int64(len(e.Value))
		} else {
			pebbleLeft -= int64(len(e.Key) + len(e.Info.Meta) + len(e.Value))
		}
		pebbleLeft -= int64(e.noteBytes())
		if i == commitEntries || i > 0 && min(pebbleLeft, filesLeft) < 0 {
			return entries[:i], batch
		}
		for _, note := range e.notes {
			batch.Notes[note.Name] = note.Value
		}
		if at, repeated := positions[e.Key]; e.isNote {
			batch.Notes[e.Key] = e.Value
		} else if repeated {
			batch.Mutations[at] = &e.Mutation
		} else {
			positions[e.Key] = len(batch.Mutations)
			batch.Mutations, batch.IsNew = append(batch.Mutations, &e.Mutation), append(batch.IsNew, e.isNew)
		}
	}
	return entries, batch
}

// retireFirst takes committed entries off the front of the queue. It takes mu.
func (c *committer) retireFirst(entries []*entry) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, e := range entries {
		c.retire(e)
	}
	q := &c.queue
	q.entries = q.entries[len(entries):]
	q.length.Add(-int64(len(entries)))
	q.saved += uint64(len(entries))
}

// retire ends the pin of a committed entry. If it was its key's last, the record now counts as saved. It needs mu.
func (c *committer) retire(e *entry) {
	q := &c.queue
	q.valueBytes -= int64(len(e.Value))
	q.heapBytes.Add(-e.heapBytes())
	e.pin.Unpin()
	if q.unsaved[e.Key] != e {
		return
	}
	delete(q.unsaved, e.Key)
	if !e.IsDelete() {
		c.table.MarkSaved(e.Key, e.Info.Generation)
	}
	if e.spill {
		c.dropRecord(e.Key, e.Info.Size)
	}
}

// setProblem records the result of a commit. It logs only when commits begin to fail, and when they succeed again.
func (c *committer) setProblem(err error) {
	c.mu.Lock()
	wasFailing := c.queue.problem != nil
	c.queue.problem = err
	if !wasFailing {
		c.queue.problemSince = time.Now()
	}
	c.mu.Unlock()
	if err != nil && !wasFailing && c.disk.Err() == nil {
		c.config.Logger.Error("cannot write to the data folder; trying again", "error", err)
	} else if err == nil && wasFailing {
		c.config.Logger.Info("writing to the data folder again")
	}
}
