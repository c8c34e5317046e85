package disk

import (
	"cmp"
	"errors"
	"io/fs"
	"math"
	"strconv"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/zeebo/xxh3"

	"github.com/remotedram/remotedram/kvstore"
)

// Intent says that a key has changed, before any commit has the change. Intents are written and never synced. So they
// survive a crash of the process, in the kernel's page cache, but not one of the machine.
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
	// last has the highest number in each file.
	last [2]uint64
	// current is the file that is being filled, and offset is where its next intent goes.
	current int
	offset  int64
	buffer  []byte
	writing activity
}

const (
	// intentsSwitch is the length from which the other file takes over, if all its changes have been committed.
	intentsSwitch = 1 << 20
	// An intent is a checksum of the rest, its number, its generation, its key's length and its key.
	intentHead = 8 + 8 + 16 + 2
)

func (d *Disk) intentsPath(i int) string {
	return d.files.PathJoin(d.dir, intentsName, strconv.Itoa(i))
}

// WriteIntents adds one or more intents, in the order of their numbers. saved is the number of the last change that has
// been committed, so intents up to it may be overwritten. Only one call may run at a time. After an error, the caller must
// not rely on these intents.
func (d *Disk) WriteIntents(intents []Intent, saved uint64) error {
	w := &d.intents
	defer w.writing.begin()()
	if other := 1 - w.current; w.offset >= intentsSwitch && w.last[other] <= saved {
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
		le.PutUint64(b[start:], xxh3.HashSeed(b[start+8:], d.incarnation))
	}
	w.buffer = b
	if _, err := w.files[w.current].WriteAt(b, w.offset); err != nil {
		return err
	}
	w.offset += int64(len(b))
	w.last[w.current] = intents[len(intents)-1].Number
	return nil
}

// ReadIntents returns the intents that an incarnation has left, in no order. It must come before the first
// [Disk.WriteIntents]. found is false if the first file is gone, and with it the proof that there were no other intents.
func (d *Disk) ReadIntents(incarnation uint64) (intents []Intent, found bool, err error) {
	for i := range d.intents.files {
		b, err := readFile(d.files, d.intentsPath(i), math.MaxInt64)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return nil, false, err
		}
		found = found || i == 0
		intents = appendIntents(intents, b, incarnation)
	}
	return intents, found, nil
}

// appendIntents decodes a file of intents. It stops at the first bytes that are not an intent of the incarnation: what is
// left of the file's earlier contents, or of a write that a kill cut short.
func appendIntents(intents []Intent, b []byte, incarnation uint64) []Intent {
	for len(b) >= intentHead {
		end := intentHead + int(le.Uint16(b[intentHead-2:]))
		if end > len(b) || le.Uint64(b) != xxh3.HashSeed(b[8:end], incarnation) {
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
