// Package chunk keeps Zarr v3 arrays in a store, as TensorStore and zarr-python do.
//
// Each chunk is read and written atomically; a box of several chunks is not. A
// write of part of a chunk is conditional, so racing writers lose nothing. A
// chunk that was never written reads as the fill value, so keys that are evicted
// or expire are refused without [AllowLoss]. Metadata and chunks are
// not trusted: every size is checked before it is used.
package chunk

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/remotedram/remotedram/kvstore"
)

// ErrInvalid marks metadata, a chunk or an argument that is malformed or past a
// limit. What is valid Zarr but beyond this package is [errors.ErrUnsupported].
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

func prefixOf(path string) string {
	if path == "" || strings.HasSuffix(path, "/") {
		return path
	}
	return path + "/"
}

// Create makes an array at path. If one is there, the error is [kvstore.ErrConflict].
func Create(ctx context.Context, store Store, path string, spec Spec, opts ...Option) (*Array, error) {
	store = guarded(store, opts)
	a := &Array{store: store, prefix: prefixOf(path)}
	text, err := spec.encode()
	if err == nil {
		a.metadata, err = parseMetadata(text)
	}
	if err == nil {
		_, err = store.PutParts(ctx, a.prefix+metadataKey, [][]byte{text}, kvstore.IfAbsent())
	}
	if errors.Is(err, kvstore.ErrConflict) {
		err = fmt.Errorf("it exists: %w", err)
	}
	if err != nil {
		return nil, fmt.Errorf("create array %q: %w", path, err)
	}
	return a, nil
}

// Open opens the array at path. If none is there, the error is [kvstore.ErrNotFound].
func Open(ctx context.Context, store Store, path string, opts ...Option) (*Array, error) {
	store = guarded(store, opts)
	a := &Array{store: store, prefix: prefixOf(path)}
	text, _, err := store.Get(ctx, a.prefix+metadataKey, kvstore.Range(0, maxMetadata+1), kvstore.Clamp())
	if err == nil {
		a.metadata, err = parseMetadata(text)
	} else if errors.Is(err, kvstore.ErrNotFound) {
		if _, probe := store.GetParts(ctx, a.prefix+".zarray", nil); probe == nil {
			err = unsupported("Zarr format", "2")
		}
	}
	if err != nil {
		return nil, fmt.Errorf("open array %q: %w", path, err)
	}
	return a, nil
}

// Spec returns a description that the caller owns. That of a sharded array has
// the shape and codecs of the chunks within its shards.
func (a *Array) Spec() Spec { return a.spec() }

// Bounds returns the box of the whole array.
func (a *Array) Bounds() Box {
	return Box{Start: make([]int64, len(a.shape)), Shape: append([]int64{}, a.shape...)}
}
