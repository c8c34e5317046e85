package chunk

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"sync"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
)

// Codec compresses a chunk's bytes or adds a checksum to them. Zarr calls this a bytes-to-bytes codec.
type Codec struct {
	name  string
	level int
	// checksum is whether a Zstandard frame has one.
	checksum bool
}

// Zstd compresses with Zstandard, at a level up to 22. 0 is the default level.
func Zstd(level int) Codec { return Codec{name: "zstd", level: level} }

// Gzip compresses with gzip, at a level from 0 to 9.
func Gzip(level int) Codec { return Codec{name: "gzip", level: level} }

// CRC32C appends a checksum, which reads verify.
func CRC32C() Codec { return Codec{name: "crc32c"} }

// String returns the codec's name in Zarr.
func (c Codec) String() string { return c.name }

// extension returns the codec as it is written in zarr.json.
func (c Codec) extension() extension {
	switch c.name {
	case "zstd":
		return newExtension(c.name, map[string]any{"level": c.level, "checksum": c.checksum})
	case "gzip":
		return newExtension(c.name, map[string]any{"level": c.level})
	default:
		return extension{Name: c.name}
	}
}

// parseCodec parses any codec of a list but the first, which is always "bytes".
func parseCodec(e extension) (Codec, error) {
	var configuration struct {
		Level    int  `json:"level"`
		Checksum bool `json:"checksum"`
	}
	var lowest, highest int
	switch e.Name {
	case "zstd":
		lowest, highest = -131072, 22
	case "gzip":
		highest = gzip.BestCompression
	case "crc32c":
	case "bytes":
		return Codec{}, invalid("codec bytes comes twice")
	default:
		return Codec{}, unsupported("codec", e.Name)
	}
	if err := e.parseConfiguration(&configuration); err != nil {
		return Codec{}, err
	}
	if level := configuration.Level; level < lowest || level > highest {
		return Codec{}, invalid("level %d of %s is not between %d and %d", level, e.Name, lowest, highest)
	}
	return Codec{e.Name, configuration.Level, configuration.Checksum}, nil
}

func (c Codec) compresses() bool { return c != CRC32C() }

// bound returns the most bytes that a reasonable encoder produces from size bytes. It is exact for a checksum.
func (c Codec) bound(size int64) int64 {
	if c.compresses() {
		return size + size/4 + 4096
	}
	return size + crc32.Size
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// encode returns data encoded. It may append to data.
func (c Codec) encode(data []byte) ([]byte, error) {
	switch c.name {
	case "zstd":
		encoder, err := c.zstdEncoder()
		if err != nil {
			return nil, err
		}
		return encoder.EncodeAll(data, nil), nil
	case "gzip":
		var out bytes.Buffer
		w, err := gzip.NewWriterLevel(&out, c.level)
		if err != nil {
			return nil, err
		}
		_, err = w.Write(data)
		err = errors.Join(err, w.Close())
		return out.Bytes(), err
	default:
		return binary.LittleEndian.AppendUint32(data, crc32.Checksum(data, castagnoli)), nil
	}
}

// decode returns data decoded, and fails if it decompresses to more than limit bytes. The result may be a part of data.
func (c Codec) decode(data []byte, limit int64) (out []byte, err error) {
	switch c.name {
	case "zstd":
		out, err = unzstd(data, limit)
	case "gzip":
		out, err = gunzip(data, limit)
	default:
		end := len(data) - crc32.Size
		if end < 0 || crc32.Checksum(data[:end], castagnoli) != binary.LittleEndian.Uint32(data[end:]) {
			return nil, invalid("the crc32c checksum does not match")
		}
		return data[:end], nil
	}
	if errors.Is(err, zstd.ErrDecoderSizeExceeded) || int64(len(out)) > limit {
		return nil, invalid("%s decompresses to more than the %d bytes expected", c.name, limit)
	}
	if err != nil {
		return nil, invalid("%s: %v", c.name, err)
	}
	return out, nil
}

// initialCapacity returns the size of the first buffer to decompress data into. limit comes from untrusted metadata, so
// allocating all of it at once would let a few stored bytes cost a whole chunk of memory.
func initialCapacity(data []byte, limit int64) int64 { return min(limit, 16*int64(len(data))+4<<20) }

// gunzip stops one byte past limit, so that the caller can tell that there was more.
func gunzip(data []byte, limit int64) ([]byte, error) {
	r, err := gzip.NewReader(bytes.NewReader(data))
	if err != nil {
		return nil, err
	}
	out := bytes.NewBuffer(make([]byte, 0, initialCapacity(data, limit)+bytes.MinRead))
	_, err = out.ReadFrom(io.LimitReader(r, limit+1))
	return out.Bytes(), err
}

var zstdDecoder = sync.OnceValues(func() (*zstd.Decoder, error) {
	return zstd.NewReader(nil, zstd.WithDecoderConcurrency(0), zstd.WithDecodeAllCapLimit(true))
})

// unzstd decompresses at most limit bytes. The decoder never grows its buffer, so unzstd starts again with a larger one
// whenever it is too small.
func unzstd(data []byte, limit int64) ([]byte, error) {
	decoder, err := zstdDecoder()
	if err != nil {
		return nil, err
	}
	for capacity := initialCapacity(data, limit); ; capacity = min(limit, 8*capacity) {
		out, err := decoder.DecodeAll(data, make([]byte, 0, capacity))
		if capacity == limit || !errors.Is(err, zstd.ErrDecoderSizeExceeded) {
			return out, err
		}
	}
}

// zstdEncoders caches a *zstd.Encoder for each of the library's four levels, with and without a checksum. The keys are
// of type Codec.
var zstdEncoders sync.Map

func (c Codec) zstdEncoder() (*zstd.Encoder, error) {
	level := zstd.SpeedDefault
	if c.level != 0 {
		level = zstd.EncoderLevelFromZstd(c.level)
	}
	key := Codec{level: int(level), checksum: c.checksum}
	if encoder, cached := zstdEncoders.Load(key); cached {
		return encoder.(*zstd.Encoder), nil
	}

	encoder, err := zstd.NewWriter(nil, zstd.WithEncoderLevel(level), zstd.WithEncoderCRC(c.checksum))
	if err != nil {
		return nil, fmt.Errorf("zstd: %w", err)
	}
	zstdEncoders.Store(key, encoder)
	return encoder, nil
}
