package jobs

import (
	"bytes"
	"context"
	"fmt"

	"github.com/remotedram/remotedram/kvstore"
)

// batches writes and deletes many keys at once, flushes, and checks them by ranged reads and by listings.
func batches(ctx context.Context, r *run) (func(context.Context) error, error) {
	const folders, perFolder = 4, 100
	written := make([]kvstore.Write, folders*perFolder)
	for i := range written {
		key, size := r.key(fmt.Sprintf("%d/%03d", i/perFolder, i)), 100
		if i%50 == 0 {
			size = 150_000
		}
		written[i] = kvstore.Write{Key: key, Value: r.value(i, size), Options: []kvstore.WriteOption{kvstore.Meta([]byte(key))}}
	}
	if err := r.PutBatch(ctx, written); err != nil {
		return nil, err
	}
	// The first folder goes by a batch, and the second by a range.
	deletes := make([]kvstore.Write, perFolder)
	for i := range deletes {
		deletes[i].Key = written[i].Key
	}
	if err := r.DeleteBatch(ctx, deletes); err != nil {
		return nil, err
	}
	if err := r.deletePrefix(ctx, r.key("1/")); err != nil {
		return nil, err
	}
	kept := written[2*perFolder:]
	return func(ctx context.Context) error {
		var keys []string
		reads := make([]kvstore.Read, len(kept))
		for i, write := range kept {
			keys = append(keys, write.Key)
			reads[i] = kvstore.Read{Key: write.Key, Options: []kvstore.ReadOption{kvstore.From(int64(len(write.Value) / 3))}}
		}
		if err := r.GetBatch(ctx, reads); err != nil {
			return err
		}
		for i, read := range reads {
			want := kept[i].Value[len(kept[i].Value)/3:]
			if !bytes.Equal(read.Value, want) || read.Info.Generation != kept[i].Generation || string(read.Info.Meta) != read.Key {
				return fmt.Errorf("%s is not the write of generation %v: %+v", read.Key, kept[i].Generation, read.Info)
			}
		}
		if err := r.wantListed(ctx, kvstore.Query{Prefix: r.prefix, Limit: 64}, keys); err != nil {
			return err
		}
		if err := r.wantListed(ctx, kvstore.Query{Prefix: r.prefix, Delimiter: "/"}, []string{r.key("2/"), r.key("3/")}); err != nil {
			return err
		}
		// The flush covers all that this client has written during the faults.
		return r.FlushPrefix(ctx, r.prefix)
	}, r.FlushPrefix(ctx, r.prefix)
}
