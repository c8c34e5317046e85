package disk

import (
	"bytes"
	"encoding/binary"
	"fmt"

	"github.com/zeebo/xxh3"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// The first byte of each of Pebble's keys names its space.
const (
	entrySpace   = 'k' // the entry of a key
	valueSpace   = 'v' // a value that is too long for its entry and too short for a file
	expirySpace  = 'x' // the keys that expire, in the order of their times
	garbageSpace = 'g' // the files that are to be removed
	noteSpace    = 'n' // the notes
	totalsSpace  = 's' // the folder's totals
	chainSpace   = 'c' // the links that reveal missing commits
)

func keyIn(space byte, key string) []byte { return append([]byte{space}, key...) }

// numberIn returns a key that sorts by its number.
func numberIn(space byte, number uint64) []byte {
	return binary.BigEndian.AppendUint64([]byte{space}, number)
}

func expiryKey(key string, info *kvstore.Info) []byte {
	return append(numberIn(expirySpace, uint64(request.Millis(info.Expires))), key...)
}

const (
	// A value of up to maxInline bytes lies in its entry. Longer ones lie apart, so that a listing does not read them.
	maxInline = 256
	// MinFile is the length of the shortest value that is a file.
	MinFile = 128 << 10
)

// Entry describes a key's value, and says where it lies.
type Entry struct {
	Key  string
	Info kvstore.Info

	// file is the number of the value's file, or 0. inline is the value, if it lies in the entry.
	file   uint64
	inline []byte
}

// Cost returns about how much of the disk a key takes. payload is the bytes of key, meta and value, and size is those of
// the value alone.
func Cost(payload, size int64) int64 {
	if size < MinFile {
		return payload + 64
	}
	return payload + 64 + sumsSize(size) + 4<<10
}

// SameValue reports whether two entries of a key name the same stored bytes.
func (e *Entry) SameValue(other *Entry) bool {
	return e.Info.Generation == other.Info.Generation && e.file == other.file
}

func (e *Entry) cost() int64 { return Cost(request.Payload(e.Key, &e.Info), e.Info.Size) }

var le = binary.LittleEndian

// entryHead is the length of an entry's fixed part, and pinnedFlag is a bit of its byte of flags.
const entryHead, pinnedFlag = 8 + 16 + 8 + 8 + 8 + 1 + 2, 1

// encode returns the stored form of an entry. Its checksum is seeded with the key, so it is valid under no other.
func (e *Entry) encode() []byte {
	b := append(make([]byte, 8, entryHead+len(e.Info.Meta)+len(e.inline)), e.Info.Generation[:]...)
	b = le.AppendUint64(b, uint64(e.Info.Size))
	b = le.AppendUint64(b, uint64(request.Millis(e.Info.Expires)))
	b = append(le.AppendUint64(b, e.file), 0)
	if e.Info.Pinned {
		b[len(b)-1] = pinnedFlag
	}
	b = append(append(le.AppendUint16(b, uint16(len(e.Info.Meta))), e.Info.Meta...), e.inline...)
	le.PutUint64(b, xxh3.HashSeed(b[8:], xxh3.HashString(e.Key)))
	return b
}

// decodeEntry checks and decodes a stored entry. The result does not point into b.
func decodeEntry(key string, b []byte) (Entry, error) {
	if len(b) < entryHead || le.Uint64(b) != xxh3.HashSeed(b[8:], xxh3.HashString(key)) || int(le.Uint16(b[49:])) > len(b)-entryHead {
		return Entry{}, fmt.Errorf("%w: a key's entry does not match its checksum", ErrDamaged)
	}
	rest, metaLen := bytes.Clone(b[entryHead:]), le.Uint16(b[49:])
	return Entry{Key: key, file: le.Uint64(b[40:]), inline: rest[metaLen:], Info: kvstore.Info{
		Generation: kvstore.Generation(b[8:]), Size: int64(le.Uint64(b[24:])), Expires: request.TimeOf(int64(le.Uint64(b[32:]))),
		Pinned: b[48]&pinnedFlag != 0, Meta: rest[:metaLen:metaLen],
	}}, nil
}

// sum returns the checksum of a value's block. The seed ties the block to its number and to the value's generation.
func (e *Entry) sum(block []byte, number int64) uint64 {
	return xxh3.HashSeed(block, xxh3.Hash(e.Info.Generation[:])+uint64(number))
}
