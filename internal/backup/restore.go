package backup

import (
	"cmp"
	"context"
	"errors"
	"io"
	"strings"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/kvstore"
)

func ignore([]byte, int64) error { return nil }

// Verify reads a whole backup, and stores nothing.
func Verify(r io.Reader) (totals Totals, err error) {
	d, _, err := newDecoder(r)
	for buffer := make([]byte, maxBatched); err == nil; {
		var entry kvstore.Entry
		if entry, err = d.next(); errors.Is(err, io.EOF) {
			return totals, nil
		} else if err == nil {
			totals.add(entry.Info.Size)
			err = d.value(entry.Info.Size, buffer, ignore)
		}
	}
	return totals, err
}

// Options changes a restore.
type Options struct {
	// Prefix, if set, takes the place of the one that was backed up.
	Prefix *string
	// IfAbsent keeps the values that keys have.
	IfAbsent bool
}

type restorer struct {
	*decoder
	Totals
	client *client.Client
	buffer []byte

	batch      []kvstore.Write
	batchBytes int64
}

// Restore stores a backup's keys, with new generations, and flushes them. After an error, those that Totals counts are stored.
func Restore(ctx context.Context, c *client.Client, from io.Reader, options Options) (Totals, error) {
	d, prefix, err := newDecoder(from)
	r := &restorer{decoder: d, client: c, buffer: make([]byte, batchBytes)}
	for err == nil {
		var entry kvstore.Entry
		if entry, err = d.next(); errors.Is(err, io.EOF) {
			if err = r.send(ctx); err == nil {
				err = c.Flush(ctx)
			}
			return r.Totals, err
		} else if err == nil {
			if options.Prefix != nil {
				entry.Key = *options.Prefix + strings.TrimPrefix(entry.Key, prefix)
			}
			err = r.restore(ctx, entry, options.IfAbsent)
		}
	}
	// What came before the damage is good.
	err = cmp.Or(err, r.send(ctx))
	return r.Totals, err
}

func (r *restorer) restore(ctx context.Context, entry kvstore.Entry, ifAbsent bool) error {
	info, ttl := &entry.Info, kvstore.Forever
	if !info.Expires.IsZero() {
		ttl = time.Until(info.Expires)
	}
	if ttl <= 0 {
		r.Expired++
		return r.value(info.Size, r.buffer, ignore)
	}
	opts := []kvstore.WriteOption{kvstore.Meta(info.Meta), kvstore.TTL(ttl)}
	if info.Pinned {
		opts = append(opts, kvstore.Pinned())
	}
	if ifAbsent {
		opts = append(opts, kvstore.IfAbsent())
	}
	if info.Size > maxBatched {
		return r.restoreLarge(ctx, entry.Key, info.Size, opts)
	}
	value := make([]byte, info.Size)
	if err := r.value(info.Size, value, ignore); err != nil {
		return err
	}
	r.batch, r.batchBytes = append(r.batch, kvstore.Write{Key: entry.Key, Value: value, Options: opts}), r.batchBytes+info.Size
	if len(r.batch) < batchKeys && r.batchBytes < batchBytes {
		return nil
	}
	return r.send(ctx)
}

func (r *restorer) send(ctx context.Context) (first error) {
	_ = r.client.PutBatch(ctx, r.batch) // each has its own error
	for _, w := range r.batch {
		first = cmp.Or(first, r.count(w.Key, int64(len(w.Value)), w.Err))
	}
	r.batch, r.batchBytes = nil, 0
	return first
}

func (r *restorer) count(key string, size int64, err error) error {
	switch {
	case errors.Is(err, kvstore.ErrConflict):
		r.Existing++
	case err != nil:
		return about(key, err)
	default:
		r.add(size)
	}
	return nil
}

func (r *restorer) restoreLarge(ctx context.Context, key string, size int64, opts []kvstore.WriteOption) error {
	room, err := r.client.Reserve(ctx, key, size, opts...)
	if err != nil {
		if err := r.count(key, size, err); err != nil {
			return err
		}
		return r.value(size, r.buffer, ignore)
	}
	defer room.Abort()
	if err = r.value(size, r.buffer, func(piece []byte, offset int64) error { return room.Fill(ctx, piece, offset) }); err == nil {
		_, err = room.Commit(ctx)
	}
	return r.count(key, size, err)
}
