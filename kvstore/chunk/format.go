package chunk

import (
	"encoding/binary"
	"slices"
)

// format is how a chunk's elements become stored bytes.
type format struct {
	shape []int64
	// size is the bytes of a decoded chunk.
	size int64
	// swap is the width of the words whose bytes are stored reversed, or 0.
	swap   int
	codecs []Codec
}

func parseFormat(codecs []extension, t DataType, shape []int64) (*format, error) {
	if len(codecs) == 0 || len(codecs) > maxCodecs {
		return nil, invalid("a list of %d codecs; it must have from 1 to %d", len(codecs), maxCodecs)
	}
	f := &format{shape: shape}
	if err := f.parseBytes(codecs[0], t); err != nil {
		return nil, err
	}
	for _, e := range codecs[1:] {
		codec, err := parseCodec(e)
		if err != nil {
			return nil, err
		}
		f.codecs = append(f.codecs, codec)
	}
	if n := len(slices.DeleteFunc(slices.Clone(f.codecs), func(c Codec) bool { return !c.compresses() })); n > maxCompressors {
		return nil, invalid("%d codecs compress; the limit is %d", n, maxCompressors)
	}
	var fits bool
	if f.size, fits = product(shape, int64(t.Size()), maxChunk); !fits {
		return nil, invalid("a chunk of shape %v is past the limit of %d bytes", shape, maxChunk)
	}
	return f, nil
}

func (f *format) parseBytes(e extension, t DataType) error {
	if e.Name == shardingCodec {
		return unsupported("nested or wrapped codec", e.Name)
	} else if e.Name != "bytes" {
		return unsupported("codec", e.Name)
	}
	var configuration struct {
		Endian string `json:"endian"`
	}
	if err := e.configure(&configuration); err != nil {
		return err
	}
	switch {
	case t.Size() == 1, configuration.Endian == "little":
	case configuration.Endian == "big":
		f.swap = t.component().Size()
	default:
		return invalid("endian %.100q is not little or big", configuration.Endian)
	}
	return nil
}

// Every processor that remotedram runs on is little-endian, and so is a decoded chunk.
var decodedOrder = binary.LittleEndian

// raw reports whether chunks are stored as they lie in memory.
func (f *format) raw() bool { return f.swap == 0 && len(f.codecs) == 0 }

// bound returns the most bytes that a chunk has after its first codecs.
func (f *format) bound(codecs int) int64 {
	size := f.size
	for _, codec := range f.codecs[:codecs] {
		size = codec.bound(size)
	}
	return size
}

// checkStored refuses a stored size before anything is fetched or allocated for it.
func (f *format) checkStored(size int64) error {
	if limit := f.bound(len(f.codecs)); size > limit {
		return invalid("%d bytes are stored where at most %d are expected", size, limit)
	} else if size < limit && !slices.ContainsFunc(f.codecs, Codec.compresses) {
		return invalid("%d bytes are stored where %d are expected", size, limit)
	}
	return nil
}

// encode and decode may overwrite data.
func (f *format) encode(data []byte) (_ []byte, err error) {
	f.swapBytes(data)
	for i := 0; i < len(f.codecs) && err == nil; i++ {
		data, err = f.codecs[i].encode(data)
	}
	return data, err
}

func (f *format) decode(data []byte) (_ []byte, err error) {
	for i, codec := range slices.Backward(f.codecs) {
		if data, err = codec.decode(data, f.bound(i)); err != nil {
			return nil, err
		}
	}
	if int64(len(data)) != f.size {
		return nil, invalid("it decodes to %d bytes where %d are expected", len(data), f.size)
	}
	f.swapBytes(data)
	return data, nil
}

func (f *format) swapBytes(data []byte) {
	if f.swap > 0 {
		for word := range slices.Chunk(data, f.swap) {
			slices.Reverse(word)
		}
	}
}
