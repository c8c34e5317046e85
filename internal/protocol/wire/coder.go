// Package wire is the project's one binary codec. Integers are varints, and a byte string follows its length.
// Request frames and the cluster map are both made of these.
//
// A decoder accepts any bytes, and never reads one twice. It is therefore safe on shared memory that the other side
// can still change. Data folders store cluster maps in this encoding, so the encoding of a field must never change.
// The package has no locks and no I/O.
package wire

import (
	"encoding/binary"
	"errors"

	"github.com/remotedram/remotedram/internal/protocol/compat"
)

// ErrMalformed reports bytes that no correct peer sends. A node ends the session that sent them.
var ErrMalformed = errors.New("malformed frame")

// Coder either appends fields to a buffer or consumes them from one. Each method and function does both, so that a single
// function can describe a message in both directions. After a failure a decoder yields only zeros, so a caller needs
// to check only once, at the end. An encoder only reads the fields, so several goroutines may encode one message at once.
type Coder struct {
	buf []byte
	// limit is the length past which an encoder appends no byte string.
	limit    int
	decoding bool
	failed   bool
	// Protocol is the version of the session that a frame belongs to, for the fields that only some versions have. It is
	// zero for anything but a frame.
	Protocol compat.Version
}

// NewEncoder returns a coder that appends to buf. It fails if a byte string would end past limit. Integers are not
// checked, so the caller leaves room for them.
func NewEncoder(buf []byte, limit int) Coder {
	return Coder{buf: buf, limit: limit, failed: len(buf) > limit}
}

// NewDecoder returns a coder that consumes buf. The byte slices that it decodes point into buf.
func NewDecoder(buf []byte) Coder { return Coder{buf: buf, decoding: true} }

// Decoding reports whether the coder consumes fields.
func (c *Coder) Decoding() bool { return c.decoding }

// Failed reports whether a decoder has met malformed bytes, or an encoder its limit.
func (c *Coder) Failed() bool { return c.failed }

// Buffer returns what an encoder has written, or what a decoder has left.
func (c *Coder) Buffer() []byte { return c.buf }

// Rest returns what a decoder has left, or [ErrMalformed] if it has failed.
func (c *Coder) Rest() ([]byte, error) {
	if c.failed {
		return nil, ErrMalformed
	}
	return c.buf, nil
}

// Require fails a decoder unless ok. An encoder ignores it.
func (c *Coder) Require(ok bool) {
	if !ok && c.decoding {
		c.failed, c.buf = true, nil
	}
}

// Uint returns v when encoding, and the next integer when decoding.
func (c *Coder) Uint(v uint64) uint64 {
	if !c.decoding {
		c.buf = binary.AppendUvarint(c.buf, v)
		return v
	}
	if len(c.buf) > 0 {
		if first := c.buf[0]; first < 0x80 {
			c.buf = c.buf[1:]
			return uint64(first)
		}
	}
	v, n := binary.Uvarint(c.buf)
	c.Require(n > 0)
	if c.failed {
		return 0
	}
	c.buf = c.buf[n:]
	return v
}

// Uints codes several integers in place.
func (c *Coder) Uints(fields ...*uint64) {
	for _, v := range fields {
		Int(c, v)
	}
}

// Fixed codes 8 bytes. It is for random numbers, which a varint would only make longer and slower.
func (c *Coder) Fixed(v *uint64) {
	if !c.decoding {
		c.buf = binary.LittleEndian.AppendUint64(c.buf, *v)
	} else if b := c.take(8); b != nil {
		*v = binary.LittleEndian.Uint64(b)
	}
}

// Int codes an integer in place. A negative one takes ten bytes.
func Int[T ~int | ~int64 | ~uint32 | ~uint64](c *Coder, v *T) { set(c, v, T(c.Uint(uint64(*v)))) }

// set stores a decoded value in its field. An encoder leaves the field alone.
func set[T any](c *Coder, field *T, value T) {
	if c.decoding {
		*field = value
	}
}

// Enum codes a value that must not be above last.
func Enum[T ~uint8](c *Coder, v *T, last T) {
	n := c.Uint(uint64(*v))
	c.Require(n <= uint64(last))
	set(c, v, T(n))
}

// Bool codes one byte.
func (c *Coder) Bool(v *bool) {
	var n uint64
	if *v {
		n = 1
	}
	n = c.Uint(n)
	c.Require(n <= 1)
	set(c, v, n == 1)
}

// Has codes whether an optional group of fields follows, and reports that. An encoder is told by anySet.
// Leaving out the fields that are rarely set halves the work of a small request.
func (c *Coder) Has(anySet bool) bool {
	c.Bool(&anySet)
	return anySet
}

// Array codes the bytes of an array, whose length both sides know.
func (c *Coder) Array(v []byte) {
	if c.decoding {
		copy(v, c.take(uint64(len(v))))
	} else {
		c.buf = append(c.buf, v...)
	}
}

// Bytes codes a byte string. A decoded string is a copy. A decoded slice points into the decoder's buffer, and is nil if it
// is empty.
func Bytes[T string | []byte](c *Coder, v *T) {
	n := c.Uint(uint64(len(*v)))
	if c.decoding {
		*v = T(c.take(n))
	} else if c.failed || len(*v) > c.limit-len(c.buf) {
		c.failed = true
	} else {
		c.buf = append(c.buf, *v...)
	}
}

// take consumes n bytes. It returns nil if n is 0 or the decoder fails.
func (c *Coder) take(n uint64) []byte {
	c.Require(n <= uint64(len(c.buf)))
	if c.failed || n == 0 {
		return nil
	}
	b := c.buf[:n:n]
	c.buf = c.buf[n:]
	return b
}
