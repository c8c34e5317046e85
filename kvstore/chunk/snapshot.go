package chunk

import (
	"bytes"
	"context"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// source is the reading half of a [Store].
type source interface {
	Get(ctx context.Context, key string, opts ...kvstore.ReadOption) ([]byte, kvstore.Info, error)
	GetParts(ctx context.Context, key string, parts []kvstore.Part, opts ...kvstore.ReadOption) (kvstore.Info, error)
}

// snapshot is a [source] that serves one value from memory, whatever the key. It stands in for the store once a shard
// has been read whole.
type snapshot struct {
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
