package chunk

import (
	"context"
	"slices"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// Option changes how an array is created or opened.
type Option struct{ allowLoss bool }

// AllowLoss accepts a prefix whose policy evicts or expires keys. A chunk that is gone then reads as the fill value.
// Without this option, every call on such an array fails with [kvstore.ErrDenied].
func AllowLoss() Option { return Option{allowLoss: true} }

// applyOptions returns the store through which an array makes its calls.
func applyOptions(store Store, opts []Option) Store {
	if slices.Contains(opts, AllowLoss()) {
		return store
	}
	return nonEvictableStore{store}
}

// nonEvictableStore makes every call fail if the key's policy evicts or expires keys. Each call is checked, because a
// policy may change while an array is open.
type nonEvictableStore struct{ Store }

func (s nonEvictableStore) Get(ctx context.Context, key string, opts ...kvstore.ReadOption) ([]byte, kvstore.Info, error) {
	return s.Store.Get(ctx, key, append(slices.Clip(opts), request.NonEvictableRead)...)
}

func (s nonEvictableStore) GetParts(ctx context.Context, key string, parts []kvstore.Part, opts ...kvstore.ReadOption) (kvstore.Info, error) {
	return s.Store.GetParts(ctx, key, parts, append(slices.Clip(opts), request.NonEvictableRead)...)
}

func (s nonEvictableStore) PutParts(ctx context.Context, key string, parts [][]byte, opts ...kvstore.WriteOption) (kvstore.Generation, error) {
	return s.Store.PutParts(ctx, key, parts, append(slices.Clip(opts), request.NonEvictableWrite)...)
}
