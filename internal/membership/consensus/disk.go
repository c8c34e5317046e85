package consensus

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/store"
)

// The names of Raft's notes. They and their encodings are part of the data folder's format. A number
// is 8 bytes, little-endian, and a field of bytes has its length before it as such a number.
const (
	raftNotes = store.ClusterNotes + "raft/"
	// groupNote has the cluster, the era, the lease in nanoseconds, the first map, and a field for each former address.
	groupNote = raftNotes + "group"
	// voteNote has the current term, the term of the last vote, and the candidate that got it.
	voteNote = raftNotes + "vote"
	// snapshotNote has the last index and its term, the index of the configuration, the configuration, and the map.
	snapshotNote = raftNotes + "snapshot"
	// entryNotes is followed by an index in decimal. Such a note has the entry's term, its type, and its data.
	entryNotes = raftNotes + "log/"
)

// Charter says which group a server belongs to.
type Charter struct {
	Cluster, Era uint64
	Lease        time.Duration
	// First is the map that the era starts with. It is nil except at the era's founder, who is its first voter.
	First *clustermap.Map
	// Former has the addresses of the members of earlier eras.
	Former []string
}

// Disk is a node's stable storage for Raft. It has the state of one group, that of the latest era.
type Disk struct {
	sync func(notes map[string][]byte) error
	// writers counts the calls that wait for the disk.
	writers atomic.Int32

	// mu is held while the disk is used.
	mu    sync.Mutex
	store *storage
	// names has every note that the folder holds for store.
	names map[string]bool
}

// OpenDisk reads the notes that earlier runs have left. sync must store all its notes or none, remove
// those that are nil, and return once that is durable. For a node without a data folder it does nothing.
func OpenDisk(notes map[string][]byte, sync func(notes map[string][]byte) error) (*Disk, error) {
	d := &Disk{sync: sync, names: map[string]bool{}}
	if notes[groupNote] == nil {
		return d, nil
	}
	charter, err := decodeCharter(notes[groupNote])
	if err != nil {
		return nil, fmt.Errorf("read the note %q: %w", groupNote, err)
	}
	d.store = newStore(d, charter)
	for name, note := range notes {
		if !strings.HasPrefix(name, raftNotes) {
			continue
		}
		d.names[name] = true
		if err := d.store.load(name, note); err != nil {
			return nil, fmt.Errorf("read the note %q: %w", name, err)
		}
	}
	return d, nil
}

// Stored returns the group that the disk has, or nil. It also returns the newest map that the
// disk has of that group, if any. That map is not known to be committed.
func (d *Disk) Stored() (*Charter, *clustermap.Map) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.store == nil {
		return nil, nil
	}
	charter := d.store.charter
	return &charter, d.store.lastMap()
}

// open returns the store of a group. For a later era than the stored one, a single write replaces all notes.
func (d *Disk) open(charter Charter) (*storage, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.store != nil {
		stored := d.store.charter
		if stored.Cluster != charter.Cluster || stored.Era > charter.Era {
			return nil, fmt.Errorf("the node's votes are for era %d of cluster %016x", stored.Era, stored.Cluster)
		}
		if stored.Era == charter.Era {
			return d.store, nil
		}
	}
	notes := map[string][]byte{}
	for name := range d.names {
		notes[name] = nil
	}
	notes[groupNote] = encodeCharter(charter)
	if err := d.sync(notes); err != nil {
		return nil, err
	}
	d.store, d.names = newStore(d, charter), map[string]bool{groupNote: true}
	return d.store, nil
}

var errSuperseded = errors.New("the node has entered a later era")

// write refuses the notes of a group that is still shutting down after the next has opened.
func (d *Disk) write(from *storage, notes map[string][]byte) error {
	d.writers.Add(1)
	defer d.writers.Add(-1)
	d.mu.Lock()
	defer d.mu.Unlock()
	if from != d.store {
		return errSuperseded
	}
	if err := d.sync(notes); err != nil {
		return err
	}
	for name, note := range notes {
		d.names[name] = note != nil
	}
	maps.DeleteFunc(d.names, func(_ string, exists bool) bool { return !exists })
	return nil
}

func encodeCharter(c Charter) []byte {
	var first []byte
	if c.First != nil {
		first = c.First.EncodeStored(0)
	}
	note := appendNumbers(nil, c.Cluster, c.Era, uint64(c.Lease))
	note = appendField(note, first)
	for _, address := range c.Former {
		note = appendField(note, []byte(address))
	}
	return note
}

func decodeCharter(note []byte) (c Charter, err error) {
	r := reader{rest: note}
	c.Cluster, c.Era, c.Lease = r.number(), r.number(), time.Duration(r.number())
	first := r.field()
	for len(r.rest) > 0 {
		c.Former = append(c.Former, string(r.field()))
	}
	if r.err != nil || len(first) == 0 {
		return c, r.err
	}
	c.First, err = c.First.UpdateStored(first)
	return c, err
}

func appendNumbers(note []byte, numbers ...uint64) []byte {
	for _, number := range numbers {
		note = binary.LittleEndian.AppendUint64(note, number)
	}
	return note
}

func appendField(note, field []byte) []byte {
	return append(appendNumbers(note, uint64(len(field))), field...)
}

var errShortNote = errors.New("it ends too soon")

// reader decodes a note. Past the note's end it returns zeros, and sets err.
type reader struct {
	rest []byte
	err  error
}

func (r *reader) take(count uint64) []byte {
	if count > uint64(len(r.rest)) {
		r.rest, r.err = nil, errShortNote
		return nil
	}
	taken := r.rest[:count]
	r.rest = r.rest[count:]
	return taken
}

func (r *reader) number() uint64 {
	encoded := r.take(8)
	if encoded == nil {
		return 0
	}
	return binary.LittleEndian.Uint64(encoded)
}

func (r *reader) field() []byte { return r.take(r.number()) }
