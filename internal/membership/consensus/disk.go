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

// The names of the notes (small metadata records in the data folder) that store Raft's state. The names and encodings
// are part of the folder's format, and must not change. A number is 8 bytes, little-endian. A field is a number that
// gives its length, followed by that many bytes.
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

// GroupSpec identifies a Raft group, and has what a node must remember about it besides Raft's own state.
type GroupSpec struct {
	Cluster, Era uint64
	Lease        time.Duration
	// First is the map that the era starts with. It is set only on the node that bootstraps the era, as its first
	// voter.
	First *clustermap.Map
	// Former has the addresses of the members of earlier eras, which must still be told of this one.
	Former []string
}

// Disk is a node's stable storage for Raft. It outlives each [Group], and has the state of only the latest era's.
type Disk struct {
	sync func(notes map[string][]byte) error
	// writers counts the writes that are waiting for mu or for the disk.
	writers atomic.Int32

	// mu guards the fields below. It is held during each call of sync, so that writes reach the disk one at a time.
	mu sync.Mutex
	// current is the storage of the latest era, or nil if the node has never been in a group.
	current *storage
	// names has the name of every note that the folder has for current. It cannot be derived from current, whose memory
	// is changed only after a write has released mu.
	names map[string]bool
}

// OpenDisk loads Raft's state from the notes that the data folder had at the node's start. sync must write all the
// notes that it is given or none, remove those that are nil, and return once that is durable. For a node without a data
// folder, sync does nothing.
func OpenDisk(notes map[string][]byte, sync func(notes map[string][]byte) error) (*Disk, error) {
	d := &Disk{sync: sync, names: map[string]bool{}}
	if notes[groupNote] == nil {
		return d, nil
	}
	spec, err := decodeSpec(notes[groupNote])
	if err != nil {
		return nil, fmt.Errorf("read the note %q: %w", groupNote, err)
	}
	d.current = newStorage(d, spec)
	for name, note := range notes {
		if !strings.HasPrefix(name, raftNotes) {
			continue
		}
		d.names[name] = true
		if err := d.current.load(name, note); err != nil {
			return nil, fmt.Errorf("read the note %q: %w", name, err)
		}
	}
	return d, nil
}

// Stored returns the group whose state is on the disk, or nil. It also returns the newest map in that state, or nil.
// That map may not have been committed.
func (d *Disk) Stored() (*GroupSpec, *clustermap.Map) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.current == nil {
		return nil, nil
	}
	spec := d.current.spec
	return &spec, d.current.lastMap()
}

// open returns the storage of a group. For a later era than the stored one, it replaces all notes in one atomic write.
// It refuses an earlier era, and another cluster.
func (d *Disk) open(spec GroupSpec) (*storage, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.current != nil {
		stored := d.current.spec
		if stored.Cluster != spec.Cluster || stored.Era > spec.Era {
			return nil, fmt.Errorf("the node's votes are for era %d of cluster %016x", stored.Era, stored.Cluster)
		}
		if stored.Era == spec.Era {
			return d.current, nil
		}
	}
	notes := map[string][]byte{}
	for name := range d.names {
		notes[name] = nil
	}
	notes[groupNote] = encodeSpec(spec)
	if err := d.sync(notes); err != nil {
		return nil, err
	}
	d.current, d.names = newStorage(d, spec), map[string]bool{groupNote: true}
	return d.current, nil
}

var errSuperseded = errors.New("the node has entered a later era")

// write syncs notes for a group's storage. It refuses if a later era has been opened, which can happen while the old
// group is still shutting down.
func (d *Disk) write(from *storage, notes map[string][]byte) error {
	d.writers.Add(1)
	defer d.writers.Add(-1)
	d.mu.Lock()
	defer d.mu.Unlock()
	if from != d.current {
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

func encodeSpec(c GroupSpec) []byte {
	var first []byte
	if c.First != nil {
		first = c.First.Encode(0)
	}
	note := appendNumbers(nil, c.Cluster, c.Era, uint64(c.Lease))
	note = appendField(note, first)
	for _, address := range c.Former {
		note = appendField(note, []byte(address))
	}
	return note
}

func decodeSpec(note []byte) (c GroupSpec, err error) {
	r := reader{rest: note}
	c.Cluster, c.Era, c.Lease = r.number(), r.number(), time.Duration(r.number())
	first := r.field()
	for len(r.rest) > 0 {
		c.Former = append(c.Former, string(r.field()))
	}
	if r.err != nil || len(first) == 0 {
		return c, r.err
	}
	c.First, err = c.First.Update(first)
	return c, err
}

func appendNumbers(note []byte, numbers ...uint64) []byte {
	note, _ = binary.Append(note, binary.LittleEndian, numbers) // they have a fixed size
	return note
}

func appendField(note, field []byte) []byte {
	return append(appendNumbers(note, uint64(len(field))), field...)
}

var errShortNote = errors.New("it ends too soon")

// reader decodes a note. Past the note's end it returns zeros and sets err, so the caller checks only once.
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

func (r *reader) number() (number uint64) {
	_, _ = binary.Decode(r.take(8), binary.LittleEndian, &number) // take has set err if the note is too short
	return number
}

func (r *reader) field() []byte { return r.take(r.number()) }
