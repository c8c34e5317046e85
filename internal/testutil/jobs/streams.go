package jobs

import (
	"bytes"
	"context"
	"errors"
	"io"
	"slices"

	"github.com/remotedram/remotedram/kvstore"
)

const streamedSize = 300_000

// streams writes values by streams, reservations and parts, and reads each by a view, a stream and parts.
func streams(ctx context.Context, r *run) (func(context.Context) error, error) {
	// There are enough values for each way of writing to reach every node.
	const count = 12
	writers := []func(context.Context, string, []byte) error{r.putByStream, r.putInPlace, r.putByParts}
	for i := range count {
		if err := writers[i%len(writers)](ctx, r.key(i), r.value(i, streamedSize)); err != nil {
			return nil, err
		}
	}
	aborted, err := r.Reserve(ctx, r.key("aborted"), streamedSize)
	if err != nil {
		return nil, err
	}
	aborted.Abort()
	return func(ctx context.Context) error {
		for i := range count {
			if err := errors.Join(r.checkParts(ctx, i), r.checkViewAndStream(ctx, i)); err != nil {
				return err
			}
		}
		_, err := r.Stat(ctx, r.key("aborted"))
		return wantError("an aborted reservation", err, kvstore.ErrNotFound)
	}, nil
}

func (r *run) putByStream(ctx context.Context, key string, value []byte) error {
	writer, err := r.NewWriter(ctx, key)
	if err != nil {
		return err
	}
	defer writer.Abort()
	for piece := range slices.Chunk(value, 70_000) {
		if _, err := writer.Write(piece); err != nil {
			return err
		}
	}
	_, err = writer.Commit()
	return err
}

func (r *run) putInPlace(ctx context.Context, key string, value []byte) error {
	reservation, err := r.Reserve(ctx, key, int64(len(value)))
	if err != nil {
		return err
	}
	defer reservation.Abort()
	place, err := reservation.Bytes()
	if err != nil {
		return err
	}
	copy(place, value)
	_, err = reservation.Commit(ctx)
	return err
}

func (r *run) putByParts(ctx context.Context, key string, value []byte) error {
	_, err := r.PutParts(ctx, key, slices.Collect(slices.Chunk(value, 70_000)))
	return err
}

func (r *run) checkParts(ctx context.Context, number int) error {
	got := make([]byte, streamedSize)
	parts := []kvstore.Part{{Offset: 1000, Buf: got[1000:]}, {Offset: 0, Buf: got[:1000]}}
	if _, err := r.GetParts(ctx, r.key(number), parts); err != nil {
		return err
	}
	return r.wantValue("the parts", got, number)
}

// checkViewAndStream replaces a value while it is open, which must change neither the view nor the stream.
func (r *run) checkViewAndStream(ctx context.Context, number int) error {
	view, _, err := r.View(ctx, r.key(number))
	if err != nil {
		return err
	}
	defer view.Release()
	reader, _, err := r.NewReader(ctx, r.key(number))
	if err != nil {
		return err
	}
	defer reader.Close()
	if _, err := r.Put(ctx, r.key(number), bytes.Repeat([]byte{1}, streamedSize)); err != nil {
		return err
	}
	streamed, err := io.ReadAll(reader)
	return errors.Join(err, r.wantValue("a stream", streamed, number), r.wantValue("a view", view.Bytes(), number))
}
