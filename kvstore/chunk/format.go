package chunk

import "slices"

// format says how a chunk's elements become stored bytes. A decoded chunk is its elements in C order and little-endian,
// which is the byte order of every processor that remotedram runs on.
type format struct {
	shape []int64
	// size is the number of bytes in a decoded chunk.
	size int64
	// swapWidth is the size of the words whose bytes are stored in reverse, for a big-endian array. Otherwise it is 0.
	swapWidth int
	codecs    []Codec
}

// parseFormat parses a list of codecs for chunks of the given type and shape.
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
	f.size, fits = product(shape, int64(t.Size()), maxChunk)
	if !fits {
		return nil, invalid("a chunk of shape %v is past the limit of %d bytes", shape, maxChunk)
	}
	return f, nil
}

// parseBytes parses the first codec of a list, which must be "bytes" and gives the byte order.
func (f *format) parseBytes(e extension, t DataType) error {
	if e.Name == shardingCodec {
		return unsupported("nested or wrapped codec", e.Name)
	}
	if e.Name != "bytes" {
		return unsupported("codec", e.Name)
	}
	var configuration struct {
		Endian string `json:"endian"`
	}
	if err := e.parseConfiguration(&configuration); err != nil {
		return err
	}
	switch {
	case t.Size() == 1, configuration.Endian == "little":
	case configuration.Endian == "big":
		f.swapWidth = t.component().Size()
	default:
		return invalid("endian %.100q is not little or big", configuration.Endian)
	}
	return nil
}

// raw reports whether chunks are stored exactly as they lie in memory, so that parts of them can be read in place.
func (f *format) raw() bool { return f.swapWidth == 0 && len(f.codecs) == 0 }

// bound returns the most bytes that a chunk may have after the given number of codecs has been applied.
func (f *format) bound(codecs int) int64 {
	size := f.size
	for _, codec := range f.codecs[:codecs] {
		size = codec.bound(size)
	}
	return size
}

// maxStored returns the most bytes that a stored chunk may have. With no compression, that is its exact size.
func (f *format) maxStored() int64 { return f.bound(len(f.codecs)) }

// checkStored returns an error if no chunk of this format could be stored in size bytes.
func (f *format) checkStored(size int64) error {
	limit := f.maxStored()
	if size > limit {
		return invalid("%d bytes are stored where at most %d are expected", size, limit)
	}
	if size < limit && !slices.ContainsFunc(f.codecs, Codec.compresses) {
		return invalid("%d bytes are stored where %d are expected", size, limit)
	}
	return nil
}

// encode returns the bytes to store for a decoded chunk. It may overwrite data.
func (f *format) encode(data []byte) (_ []byte, err error) {
	f.swapBytes(data)
	for i := 0; i < len(f.codecs) && err == nil; i++ {
		data, err = f.codecs[i].encode(data)
	}
	return data, err
}

// decode returns the decoded chunk for stored bytes, and checks its size. It may overwrite data.
func (f *format) decode(data []byte) (_ []byte, err error) {
	for i, codec := range slices.Backward(f.codecs) {
		data, err = codec.decode(data, f.bound(i))
		if err != nil {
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
	if f.swapWidth > 0 {
		for word := range slices.Chunk(data, f.swapWidth) {
			slices.Reverse(word)
		}
	}
}
