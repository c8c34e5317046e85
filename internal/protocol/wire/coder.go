package wire

import (
	"encoding/binary"

	"github.com/remotedram/remotedram/kvstore"
)

// coder either appends fields to buf or consumes them from it, so one function
// describes a message in both directions. It reads each byte once, which makes
// it safe on memory that the peer can still change.
type coder struct {
	buf      []byte
	decoding bool
	failed   bool
}

func (c *coder) require(ok bool) {
	if !ok && c.decoding {
		c.failed, c.buf = true, nil
	}
}

func (c *coder) rest() ([]byte, error) {
	if c.failed {
		return nil, ErrMalformed
	}
	return c.buf, nil
}

// uint returns v when encoding, and the next integer when decoding.
func (c *coder) uint(v uint64) uint64 {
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
	if c.require(n > 0); c.failed {
		return 0
	}
	c.buf = c.buf[n:]
	return v
}

// fixed codes a random number, which a varint would only make longer and slower.
func (c *coder) fixed(v *uint64) {
	if !c.decoding {
		c.buf = binary.LittleEndian.AppendUint64(c.buf, *v)
	} else if b := c.take(8); b != nil {
		*v = binary.LittleEndian.Uint64(b)
	}
}

func (c *coder) uints(fields ...*uint64) {
	for _, v := range fields {
		*v = c.uint(*v)
	}
}

func codeInt[T ~int | ~int64](c *coder, v *T) { *v = T(c.uint(uint64(*v))) }

func codeEnum[T ~uint8](c *coder, v *T, last T) {
	n := c.uint(uint64(*v))
	c.require(n <= uint64(last))
	*v = T(n)
}

func (c *coder) bool(v *bool) {
	var n uint64
	if *v {
		n = 1
	}
	n = c.uint(n)
	c.require(n <= 1)
	*v = n == 1
}

// has reports whether a group of fields follows, which when encoding is if any is set. Leaving out those that
// are rarely set makes a small request about half the work.
func (c *coder) has(anySet bool) bool {
	c.bool(&anySet)
	return anySet
}

func (c *coder) take(n uint64) []byte {
	if c.require(n <= uint64(len(c.buf))); c.failed || n == 0 {
		return nil
	}
	b := c.buf[:n:n]
	c.buf = c.buf[n:]
	return b
}

func (c *coder) bytes(v *[]byte) {
	if n := c.uint(uint64(len(*v))); c.decoding {
		*v = c.take(n)
	} else {
		c.buf = append(c.buf, *v...)
	}
}

func (c *coder) string(v *string) {
	if n := c.uint(uint64(len(*v))); c.decoding {
		*v = string(c.take(n))
	} else {
		c.buf = append(c.buf, *v...)
	}
}

func (c *coder) generation(g *kvstore.Generation) {
	switch present := c.has(*g != kvstore.Generation{}); {
	case present && c.decoding:
		copy(g[:], c.take(uint64(len(g))))
	case present:
		c.buf = append(c.buf, g[:]...)
	}
}
