package chunk

import (
	"bytes"
	"context"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// source is the half of a [Store] that reads.
type source interface {
	Get(ctx context.Context, key string, opts ...kvstore.ReadOption) ([]byte, kvstore.Info, error)
	GetParts(ctx context.Context, key string, parts []kvstore.Part, opts ...kvstore.ReadOption) (kvstore.Info, error)
}

// snapshot is a [source] of one value that has been read already.
type snapshot struct {
	value []byte
	info  kvstore.Info
}

func (s snapshot) Get(_ context.Context, _ string, opts ...kvstore.ReadOption) ([]byte, kvstore.Info, error) {
	terms := request.NewReadOptions(opts...)
	offset, length, err := terms.Select(s.info.Size, s.info.Generation)
	return bytes.Clone(s.value[offset:][:length]), s.info, err
}

// GetParts takes only parts that lie within the value.
func (s snapshot) GetParts(_ context.Context, _ string, parts []kvstore.Part, _ ...kvstore.ReadOption) (kvstore.Info, error) {
	for _, part := range parts {
		copy(part.Buf, s.value[part.Offset:])
	}
	return s.info, nil
}
