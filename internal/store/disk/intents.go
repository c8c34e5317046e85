package disk

import (
	"cmp"
	"errors"
	"io"
	"io/fs"
	"strconv"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/zeebo/xxh3"

	"github.com/remotedram/remotedram/kvstore"
)

// Intent says that a key has changed, before any commit has the change. Intents are written and
// never synced, so they outlast the process, in the kernel's cache, but not the machine.
type Intent struct {
	// Number counts the changes of the folder's keys.
	Number uint64
	Key    string
	// Generation is zero for a delete.
	Generation kvstore.Generation
}

// intentFiles is two files that are filled in turn. One is written again from its start once
// every change in it has been committed, so they stay about as small as the queue of changes.
type intentFiles struct {
	files [2]vfs.File
	// last has the highest number in each.
	last    [2]uint64
	current int
	offset  int64
	buffer  []byte
	writing activity
}

const (
	// intentsTurn is the length from which the other file takes over, if it is free.
	intentsTurn = 1 << 20
	// An intent is a checksum of the rest, its number, its generation, its key's length and its key.
	intentHead = 8 + 8 + 16 + 2
)

func (d *Disk) intentsPath(i int) string {
	return d.files.PathJoin(d.dir, intentsName, strconv.Itoa(i))
}

// WriteIntents adds intents, in the order of their numbers. Those up to the number saved are no longer
// needed. It is for one goroutine at a time. After an error, the intents are as if they were never written.
func (d *Disk) WriteIntents(intents []Intent, saved uint64) error {
	w := &d.intents
	defer w.writing.begin()()
	if other := 1 - w.current; w.offset >= intentsTurn && w.last[other] <= saved {
		w.current, w.offset = other, 0
	}
	if w.files[w.current] == nil {
		f, err := d.files.Create(d.intentsPath(w.current), vfs.WriteCategoryUnspecified)
		if err != nil {
			return err
		}
		w.files[w.current] = f
	}
	b := w.buffer[:0]
	for _, intent := range intents {
		start := len(b)
		b = le.AppendUint64(b, 0)
		b = le.AppendUint64(b, intent.Number)
		b = append(b, intent.Generation[:]...)
		b = le.AppendUint16(b, uint16(len(intent.Key)))
		b = append(b, intent.Key...)
		le.PutUint64(b[start:], xxh3.HashSeed(b[start+8:], d.run))
	}
	w.buffer = b
	if _, err := w.files[w.current].WriteAt(b, w.offset); err != nil {
		return err
	}
	w.offset += int64(len(b))
	w.last[w.current] = intents[len(intents)-1].Number
	return nil
}

// ReadIntents returns those that a run has left, in no order. It must come before the first WriteIntents.
// found is false if the run's first file is gone, and with it the proof that there were no others.
func (d *Disk) ReadIntents(run uint64) (intents []Intent, found bool, err error) {
	for i := range d.intents.files {
		f, err := d.files.Open(d.intentsPath(i))
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return nil, false, err
		}
		b, err := io.ReadAll(f)
		if err := cmp.Or(err, f.Close()); err != nil {
			return nil, false, err
		}
		found = found || i == 0
		intents = appendIntents(intents, b, run)
	}
	return intents, found, nil
}

// appendIntents stops at the first bytes that are no intent of the run: those of an earlier turn or run, or of a write that a kill cut short.
func appendIntents(intents []Intent, b []byte, run uint64) []Intent {
	for len(b) >= intentHead {
		end := intentHead + int(le.Uint16(b[intentHead-2:]))
		if end > len(b) || le.Uint64(b) != xxh3.HashSeed(b[8:end], run) {
			break
		}
		intents = append(intents, Intent{Number: le.Uint64(b[8:]), Generation: kvstore.Generation(b[16:]), Key: string(b[intentHead:end])})
		b = b[end:]
	}
	return intents
}

func (w *intentFiles) close() (err error) {
	for _, f := range w.files {
		if f != nil {
			err = cmp.Or(err, f.Close())
		}
	}
	return err
}
