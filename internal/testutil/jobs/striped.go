package jobs

import (
	"bytes"
	"context"
	"fmt"
	"io"

	"github.com/remotedram/remotedram/kvstore"
)

// StripedSize is the size of a value that must be striped. So the nodes may have at most twice as much memory.
const StripedSize = 9 << 20

// striped stores a value that is spread over all nodes, and replaces it while a stream has it open.
func striped(ctx context.Context, r *run) (func(context.Context) error, error) {
	key := r.key("large")
	_, err := r.Put(ctx, key, r.value(0, StripedSize))
	return func(ctx context.Context) error {
		const offset, length = 1<<20 - 500, 2 << 20
		part, info, err := r.Get(ctx, key, kvstore.Range(offset, length))
		if err != nil {
			return err
		}
		if !info.Striped || !bytes.Equal(part, r.value(0, StripedSize)[offset:offset+length]) {
			return fmt.Errorf("%s is not striped, or a range of it has other bytes: %+v", key, info)
		}
		reader, _, err := r.NewReader(ctx, key)
		if err != nil {
			return err
		}
		defer reader.Close()
		if _, err := r.Put(ctx, key, r.value(1, 100)); err != nil {
			return err
		}
		whole := make([]byte, StripedSize)
		if _, err := io.ReadFull(reader, whole); err != nil {
			return err
		}
		return r.wantValue(key, whole, 0)
	}, err
}
