package chunk

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"math"
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

const shardingCodec = "sharding_indexed"

// sharding describes a shard's index, which has two uint64 for each chunk, in C order: the offset and the size of the
// chunk's bytes within the shard.
type sharding struct {
	// counts is how many chunks a shard has along each dimension.
	counts       []int64
	index        *format
	indexAtStart bool
}

// parseSharding parses the sharding codec, and returns the description of the index and the format of the chunks.
func parseSharding(e extension, t DataType, shardShape []int64) (*sharding, *format, error) {
	configuration := struct {
		ChunkShape    []int64     `json:"chunk_shape"`
		Codecs        []extension `json:"codecs"`
		IndexCodecs   []extension `json:"index_codecs"`
		IndexLocation string      `json:"index_location"`
	}{IndexLocation: "end"}
	if err := e.parseConfiguration(&configuration); err != nil {
		return nil, nil, err
	}
	if err := checkChunkShape(configuration.ChunkShape, len(shardShape)); err != nil {
		return nil, nil, err
	}
	s := &sharding{indexAtStart: configuration.IndexLocation == "start"}
	if !s.indexAtStart && configuration.IndexLocation != "end" {
		return nil, nil, invalid("index location %.100q is not start or end", configuration.IndexLocation)
	}
	for i, length := range configuration.ChunkShape {
		if shardShape[i]%length != 0 {
			return nil, nil, invalid("chunks of shape %v do not divide a shard of shape %v", configuration.ChunkShape, shardShape)
		}
		s.counts = append(s.counts, shardShape[i]/length)
	}
	count, fits := product(s.counts, 1, maxShardChunks)
	if !fits {
		return nil, nil, invalid("a shard of %v chunks is past the limit of %d", s.counts, maxShardChunks)
	}
	index, err := parseFormat(configuration.IndexCodecs, Uint64, []int64{count, 2})
	if err != nil {
		return nil, nil, err
	}
	s.index = index
	if slices.ContainsFunc(s.index.codecs, Codec.compresses) {
		return nil, nil, invalid("a shard's index is compressed")
	}
	chunks, err := parseFormat(configuration.Codecs, t, configuration.ChunkShape)
	return s, chunks, err
}

// readIndex returns a shard's index, decoded.
func (s *sharding) readIndex(ctx context.Context, from Store, key string) ([]byte, kvstore.Info, error) {
	size := s.index.maxStored()
	where := kvstore.Suffix(size)
	if s.indexAtStart {
		where = kvstore.Range(0, size)
	}
	index, info, err := from.Get(ctx, key, where)
	if errors.Is(err, kvstore.ErrOutOfRange) {
		return nil, info, invalid("a shard of %d bytes is shorter than its index", info.Size)
	}
	if err == nil {
		index, err = s.index.decode(index)
	}
	return index, info, err
}

// locate returns where in a shard a chunk is stored. Both results are math.MaxUint64 if the chunk was never written.
func (s *sharding) locate(index []byte, shard, chunk Box) (offset, size uint64) {
	var number int64
	for i, count := range s.counts {
		number = number*count + (chunk.Start[i]-shard.Start[i])/chunk.Shape[i]
	}
	return binary.LittleEndian.Uint64(index[16*number:]), binary.LittleEndian.Uint64(index[16*number+8:])
}

const (
	// rangedReadAttempts is how often a shard may change between the read of its index and the read of its chunks,
	// before it is read whole.
	rangedReadAttempts = 3
	// A fetch within a shard is sent once it has this many bytes of scratch space, or this many parts.
	maxFetchScratch, maxFetchParts = 16 << 20, 1 << 16
)

// readShard reads the overlap from a key that is a shard. It reads the index, and then only the chunks that it needs,
// on condition that the shard still has the same generation. A busy writer could defeat that for ever, so after a few
// attempts it reads the whole shard in one get.
func (a *Array) readShard(ctx context.Context, key string, o overlap) error {
	for range rangedReadAttempts {
		if err := a.readShardFrom(ctx, a.store, key, o); !errors.Is(err, kvstore.ErrConflict) {
			return err
		}
	}
	whole, info, err := a.store.Get(ctx, key)
	if err != nil {
		return err
	}
	return a.readShardFrom(ctx, snapshot{a.store, whole, info}, key, o)
}

// readShardFrom makes one attempt, and returns [kvstore.ErrConflict] if the shard changes meanwhile. The index is not
// trusted.
func (a *Array) readShardFrom(ctx context.Context, from Store, key string, shard overlap) error {
	index, info, err := a.shards.readIndex(ctx, from, key)
	if err != nil {
		return err
	}
	var f fetch
	send := func() error {
		if _, err := from.GetParts(ctx, key, f.parts, kvstore.IfMatch(info.Generation)); err != nil {
			return err
		}
		return f.finish(ctx)
	}
	for chunk := range shard.cells(a.chunks.shape) {
		o := shard.buffer.overlap(chunk)
		offset, size := a.shards.locate(index, shard.chunk, chunk)
		if offset == math.MaxUint64 && size == math.MaxUint64 {
			o.fill(a.fill)
			continue
		}
		if offset > uint64(info.Size) || size > uint64(info.Size)-offset {
			return invalid("the index has %d bytes at offset %d of a shard of %d", size, offset, info.Size)
		}
		if err := f.add(a.chunks, o, int64(offset), int64(size)); err != nil {
			return err
		}
		if f.scratchBytes >= maxFetchScratch || len(f.parts) >= maxFetchParts {
			if err := send(); err != nil {
				return err
			}
		}
	}
	return send()
}

// add adds the overlap with a chunk that is stored in size bytes at offset of a shard.
func (f *fetch) add(chunks *format, o overlap, offset, size int64) error {
	if err := chunks.checkStored(size); err != nil {
		return err
	}
	if chunks.raw() {
		f.addRaw(o, offset)
		return nil
	}
	f.addBuffered(offset, size, func(stored []byte) error {
		decoded, err := chunks.decode(stored)
		if err == nil {
			o.copyFrom(decoded, 0)
		}
		return err
	})
	return nil
}

// snapshot is a [Store] whose reads come from one value in memory, whatever the key. It stands in for the real store once
// a shard has been read whole.
type snapshot struct {
	Store
	value []byte
	info  kvstore.Info
}

func (s snapshot) Get(_ context.Context, _ string, opts ...kvstore.ReadOption) ([]byte, kvstore.Info, error) {
	options := request.NewReadOptions(opts...)
	offset, length, err := options.Select(s.info.Size, s.info.Generation)
	return bytes.Clone(s.value[offset:][:length]), s.info, err
}

// GetParts ignores its options. The caller must have checked that the parts lie within the value.
func (s snapshot) GetParts(_ context.Context, _ string, parts []kvstore.Part, _ ...kvstore.ReadOption) (kvstore.Info, error) {
	for _, part := range parts {
		copy(part.Buf, s.value[part.Offset:])
	}
	return s.info, nil
}
