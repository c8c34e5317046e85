// Package backup writes a prefix's keys to a stream, and stores them again. docs/format.md describes its bytes.
//
// Each checksum covers all of the stream before it, and no key is stored before its own has been seen.
package backup

import (
	"bufio"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/zeebo/xxh3"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

const (
	magic = "remotedram backup\n"
	// format is the version that this code writes, and the latest that it reads.
	format = 1
)

// The kinds of record. A stream has one start, whose key is the prefix, any number of values, and one end.
const (
	kindStart = 'S'
	kindValue = 'V'
	kindEnd   = 'E'
)

// head is followed by the key, the meta and a checksum; in a value's record, then by the value and another.
type head struct {
	Kind            byte
	Pinned          bool
	KeyLen, MetaLen uint16
	Expires, Size   int64
}

var le = binary.LittleEndian

// ErrDamaged is a stream that is not what a backup wrote.
var ErrDamaged = errors.New("the backup is damaged")

// encoder keeps its first error for flush.
type encoder struct {
	out *bufio.Writer
	sum *xxh3.Hasher
}

func newEncoder(w io.Writer, prefix string) *encoder {
	e := &encoder{bufio.NewWriterSize(w, 256<<10), xxh3.New()}
	_, _ = e.Write(le.AppendUint32([]byte(magic), format))
	e.record(kindStart, kvstore.Entry{Key: prefix})
	return e
}

func (e *encoder) Write(p []byte) (int, error) {
	_, _ = e.sum.Write(p)
	return e.out.Write(p)
}

func (e *encoder) checksum() error {
	_, err := e.Write(le.AppendUint64(nil, e.sum.Sum64()))
	return err
}

func (e *encoder) record(kind byte, entry kvstore.Entry) {
	info := &entry.Info
	b, _ := binary.Append(nil, le, head{kind, info.Pinned, uint16(len(entry.Key)), uint16(len(info.Meta)), request.Millis(info.Expires), info.Size})
	_, _ = e.Write(append(append(b, entry.Key...), info.Meta...))
	_ = e.checksum()
}

type decoder struct {
	in  *bufio.Reader
	sum *xxh3.Hasher
}

// newDecoder reads the start, and returns the prefix in it.
func newDecoder(r io.Reader) (d *decoder, prefix string, err error) {
	d = &decoder{bufio.NewReaderSize(r, 256<<10), xxh3.New()}
	opening := make([]byte, len(magic)+4)
	if err := d.fill(opening); err != nil && !errors.Is(err, ErrDamaged) {
		return nil, "", err
	} else if err != nil || string(opening[:len(magic)]) != magic {
		return nil, "", errors.New("this is not a backup that `rdram backup` wrote")
	} else if version := le.Uint32(opening[len(magic):]); version > format {
		return nil, "", fmt.Errorf("the backup has format %d, and this version of remotedram reads up to %d; upgrade it", version, format)
	}
	kind, start, err := d.record()
	if err == nil && kind != kindStart {
		err = fmt.Errorf("%w: it has no start", ErrDamaged)
	}
	return d, start.Key, err
}

func (d *decoder) fill(p []byte) error {
	_, err := io.ReadFull(d.in, p)
	if _, _ = d.sum.Write(p); errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return fmt.Errorf("%w: it is cut short", ErrDamaged)
	}
	return err
}

func (d *decoder) checksum() error {
	var got [8]byte
	want := d.sum.Sum64()
	if err := d.fill(got[:]); err != nil || le.Uint64(got[:]) == want {
		return err
	}
	return fmt.Errorf("%w: a checksum does not match", ErrDamaged)
}

func (d *decoder) record() (kind byte, entry kvstore.Entry, err error) {
	var h head
	fixed := make([]byte, binary.Size(h))
	if err := d.fill(fixed); err != nil {
		return 0, entry, err
	}
	_, _ = binary.Decode(fixed, le, &h) // it has the size
	rest := make([]byte, int(h.KeyLen)+int(h.MetaLen))
	if err := cmp.Or(d.fill(rest), d.checksum()); err != nil {
		return 0, entry, err
	} else if h.Size < 0 {
		return 0, entry, fmt.Errorf("%w: a size is negative", ErrDamaged)
	}
	info := kvstore.Info{Size: h.Size, Meta: rest[h.KeyLen:], Expires: request.TimeOf(h.Expires), Pinned: h.Pinned}
	return h.Kind, kvstore.Entry{Key: string(rest[:h.KeyLen]), Info: info}, nil
}

// next returns the next value's record, or io.EOF after the end.
func (d *decoder) next() (kvstore.Entry, error) {
	kind, entry, err := d.record()
	switch {
	case err != nil || kind == kindValue:
		return entry, err
	case kind != kindEnd:
		return entry, fmt.Errorf("%w: a record's kind is unknown", ErrDamaged)
	}
	if _, err = d.in.Peek(1); err == nil {
		err = fmt.Errorf("%w: bytes follow its end", ErrDamaged)
	}
	return entry, err
}

// value passes on the pieces of the one that follows a record, and then checks it.
func (d *decoder) value(size int64, buffer []byte, use func(piece []byte, offset int64) error) error {
	for offset := int64(0); offset < size; offset += int64(len(buffer)) {
		piece := buffer[:min(size-offset, int64(len(buffer)))]
		if err := d.fill(piece); err != nil {
			return err
		} else if err := use(piece, offset); err != nil {
			return err
		}
	}
	return d.checksum()
}
