package chunk

import (
	"context"
	"errors"
	"math"
	"slices"

	"github.com/remotedram/remotedram/kvstore"
)

const shardingCodec = "sharding_indexed"

// sharding describes a shard's index: an offset and a size for each of its chunks.
type sharding struct {
	// counts is how many chunks a shard has along each dimension.
	counts       []int64
	index        *format
	indexAtStart bool
}

func parseSharding(e extension, t DataType, shardShape []int64) (*sharding, *format, error) {
	configuration := struct {
		ChunkShape    []int64     `json:"chunk_shape"`
		Codecs        []extension `json:"codecs"`
		IndexCodecs   []extension `json:"index_codecs"`
		IndexLocation string      `json:"index_location"`
	}{IndexLocation: "end"}
	if err := e.configure(&configuration); err != nil {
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
	var err error
	if s.index, err = parseFormat(configuration.IndexCodecs, Uint64, []int64{count, 2}); err != nil {
		return nil, nil, err
	}
	if slices.ContainsFunc(s.index.codecs, Codec.compresses) {
		return nil, nil, invalid("a shard's index is compressed")
	}
	chunks, err := parseFormat(configuration.Codecs, t, configuration.ChunkShape)
	return s, chunks, err
}

// readIndex returns a shard's index, decoded.
func (s *sharding) readIndex(ctx context.Context, from source, key string) ([]byte, kvstore.Info, error) {
	size := s.index.bound(len(s.index.codecs))
	where := kvstore.Suffix(size)
	if s.indexAtStart {
		where = kvstore.Range(0, size)
	}
	index, info, err := from.Get(ctx, key, where)
	if errors.Is(err, kvstore.ErrOutOfRange) {
		return nil, info, invalid("a shard of %d bytes is shorter than its index", info.Size)
	} else if err == nil {
		index, err = s.index.decode(index)
	}
	return index, info, err
}

// locate returns where in a shard a chunk is, or two math.MaxUint64 if it was never written.
func (s *sharding) locate(index []byte, shard, chunk Box) (offset, size uint64) {
	var number int64
	for i, count := range s.counts {
		number = number*count + (chunk.Start[i]-shard.Start[i])/chunk.Shape[i]
	}
	return decodedOrder.Uint64(index[16*number:]), decodedOrder.Uint64(index[16*number+8:])
}

const (
	// rangedTries is how often a shard may change between its index and its chunks before it is read whole.
	rangedTries = 3
	// A fetch within a shard is sent once it has this much scratch space, or this many parts.
	fetchBytes, fetchParts = 16 << 20, 1 << 16
)

func (a *Array) readShard(ctx context.Context, key string, o overlap) error {
	for range rangedTries {
		if err := a.readShardFrom(ctx, a.store, key, o); !errors.Is(err, kvstore.ErrConflict) {
			return err
		}
	}
	whole, info, err := a.store.Get(ctx, key)
	if err != nil {
		return err
	}
	return a.readShardFrom(ctx, snapshot{whole, info}, key, o)
}

func (a *Array) readShardFrom(ctx context.Context, from source, key string, shard overlap) error {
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
		o := shard.window.overlap(chunk)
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
		if f.scratch >= fetchBytes || len(f.parts) >= fetchParts {
			if err := send(); err != nil {
				return err
			}
		}
	}
	return send()
}

// add adds a chunk that is stored in size bytes at offset.
func (f *fetch) add(chunks *format, o overlap, offset, size int64) error {
	if err := chunks.checkStored(size); err != nil {
		return err
	}
	if chunks.raw() {
		f.addRaw(o, offset)
		return nil
	}
	f.addCopied(offset, size, func(stored []byte) error {
		decoded, err := chunks.decode(stored)
		if err == nil {
			o.copyFrom(decoded, 0)
		}
		return err
	})
	return nil
}
