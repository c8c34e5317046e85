// Package chunk reads and writes Zarr v3 arrays in a store, in the same format as TensorStore and zarr-python.
//
// An array is a key named zarr.json, which has its metadata, and one key for each chunk of a regular grid. In a sharded
// array each key is a shard, which has several chunks and an index. [Read] and [Write] split a [Box] of elements along
// the grid, and work on the keys in parallel.
//
// # Guarantees
//
//   - Each chunk is read and written atomically. A box of several chunks is not.
//   - A write of part of a chunk is a conditional read-modify-write, so racing writers lose nothing.
//   - A chunk that was never written reads as the fill value, and so would a chunk that was evicted or has expired. An
//     array whose keys may vanish is therefore refused, unless the caller passes [AllowLoss].
//   - Metadata and chunks are not trusted: every size is checked before it is used.
//
// The package has no locks. An [Array] never changes once it is open.
package chunk

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/zarrkey"
	"github.com/remotedram/remotedram/kvstore"
)

// ErrInvalid means that metadata, a chunk or an argument is malformed or past a limit. Valid Zarr that this package
// does not implement gives [errors.ErrUnsupported].
var ErrInvalid = errors.New("invalid")

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInvalid, fmt.Sprintf(format, args...))
}

func unsupported(what, name string) error {
	return fmt.Errorf("%s %.100q: %w", what, name, errors.ErrUnsupported)
}

// Store is what an array needs of a *client.Client.
type Store interface {
	Get(ctx context.Context, key string, opts ...kvstore.ReadOption) ([]byte, kvstore.Info, error)
	GetParts(ctx context.Context, key string, parts []kvstore.Part, opts ...kvstore.ReadOption) (kvstore.Info, error)
	PutParts(ctx context.Context, key string, parts [][]byte, opts ...kvstore.WriteOption) (kvstore.Generation, error)
}

// Spec describes an array.
type Spec struct {
	// Shape and ChunkShape have a length per dimension. The last varies fastest.
	Shape, ChunkShape []int64
	DataType          DataType
	// FillValue is a bool or any Go number that DataType can hold. Nil is zero.
	FillValue any
	// Codecs are applied in order to a chunk's bytes. With none, chunks are raw.
	Codecs []Codec
	// DimensionNames is nil, or has a name per dimension.
	DimensionNames []string
	// Attributes is nil, or a JSON object.
	Attributes json.RawMessage
}

// Array is an open array. It is safe for concurrent use, and keeps the metadata
// that it was opened with.
type Array struct {
	store  Store
	prefix string
	*metadata
}

const metadataKey = "zarr.json"

// Create makes an array at path. If an array is already there, the error is [kvstore.ErrConflict].
func Create(ctx context.Context, store Store, path string, spec Spec, opts ...Option) (*Array, error) {
	a := &Array{store: applyOptions(store, opts), prefix: zarrkey.Folder(path)}
	text, err := spec.encode()
	if err == nil {
		// Parsing the encoded spec checks it by the same rules as stored metadata.
		a.metadata, err = parseMetadata(text)
	}
	if err == nil {
		_, err = a.store.PutParts(ctx, a.prefix+metadataKey, [][]byte{text}, kvstore.IfAbsent())
	}
	if errors.Is(err, kvstore.ErrConflict) {
		err = fmt.Errorf("it exists: %w", err)
	}
	if err != nil {
		return nil, fmt.Errorf("create array %q: %w", path, err)
	}
	return a, nil
}

// Open opens the array at path. If there is no array, the error is [kvstore.ErrNotFound].
func Open(ctx context.Context, store Store, path string, opts ...Option) (*Array, error) {
	a := &Array{store: applyOptions(store, opts), prefix: zarrkey.Folder(path)}
	// Reading one byte past the limit reveals metadata that is too long, without fetching all of it.
	text, _, err := a.store.Get(ctx, a.prefix+metadataKey, kvstore.Range(0, maxMetadata+1), kvstore.Clamp())
	if err == nil {
		a.metadata, err = parseMetadata(text)
	} else if errors.Is(err, kvstore.ErrNotFound) {
		// Give a clearer error if there is an array of Zarr v2 at the path.
		if _, probe := a.store.GetParts(ctx, a.prefix+".zarray", nil); probe == nil {
			err = unsupported("Zarr format", "2")
		}
	}
	if err != nil {
		return nil, fmt.Errorf("open array %q: %w", path, err)
	}
	return a, nil
}

// Spec returns a description of the array, which the caller owns. For a sharded array it has the shape and codecs of
// the chunks within the shards.
func (a *Array) Spec() Spec {
	return Spec{
		Shape: slices.Clone(a.shape), ChunkShape: slices.Clone(a.chunks.shape), DataType: a.dataType,
		FillValue: fillValue(a.dataType, a.fill), Codecs: slices.Clone(a.chunks.codecs),
		DimensionNames: slices.Clone(a.dimensionNames), Attributes: bytes.Clone(a.attributes),
	}
}

// Bounds returns the box of the whole array.
func (a *Array) Bounds() Box {
	return Box{Start: make([]int64, len(a.shape)), Shape: append([]int64{}, a.shape...)}
}
