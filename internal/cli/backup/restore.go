package backup

import (
	"cmp"
	"context"
	"errors"
	"io"
	"strings"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/protocol/zarrkey"
	"github.com/remotedram/remotedram/kvstore"
)

func ignore([]byte, int64) error { return nil }

// Verify reads a whole backup, and stores nothing.
func Verify(r io.Reader) (Totals, error) { return scan(r, Options{}, func(string) {}) }

// Rehearse is [Verify], and also returns the error about arrays that [Restore] could give only at its end.
func Rehearse(ctx context.Context, c *client.Client, from io.Reader, options Options) (Totals, error) {
	var arrays zarrkey.Copy
	totals, err := scan(from, options, arrays.Add)
	if err != nil {
		return totals, err
	}
	return totals, options.checkArrays(ctx, c, &arrays)
}

// scan reads a whole backup, and calls found with each key that it would be restored to.
func scan(r io.Reader, options Options, found func(key string)) (totals Totals, err error) {
	d, prefix, err := newDecoder(r)
	for buffer := make([]byte, maxBatched); err == nil; {
		var entry kvstore.Entry
		if entry, err = d.next(); errors.Is(err, io.EOF) {
			return totals, nil
		} else if err == nil {
			found(options.rename(entry.Key, prefix))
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

func (o Options) rename(key, backedUp string) string {
	if o.Prefix == nil {
		return key
	}
	return *o.Prefix + strings.TrimPrefix(key, backedUp)
}

// checkArrays refuses chunks in the store that would show through the backup's arrays. IfAbsent asks for such a merge.
func (o Options) checkArrays(ctx context.Context, c *client.Client, arrays *zarrkey.Copy) error {
	if o.IfAbsent {
		return nil
	}
	return arrays.CheckStore(ctx, c)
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
	var arrays zarrkey.Copy
	for err == nil {
		var entry kvstore.Entry
		if entry, err = d.next(); errors.Is(err, io.EOF) {
			if err = r.send(ctx); err == nil {
				err = c.Flush(ctx)
			}
			if err == nil {
				err = options.checkArrays(ctx, c, &arrays)
			}
			return r.Totals, err
		} else if err == nil {
			entry.Key = options.rename(entry.Key, prefix)
			arrays.Add(entry.Key)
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
