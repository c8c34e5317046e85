package backup

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/zarrkey"
	"github.com/remotedram/remotedram/kvstore"
)

// Values of up to maxBatched bytes go in batches of about batchBytes, and longer ones in pieces of that size.
const maxBatched, batchBytes, batchKeys = 256 << 10, 4 << 20, 1000

// Totals counts what was backed up or restored.
type Totals struct {
	Keys, Bytes int64
	// A restore passes over the keys that have expired, and if asked to, those that exist.
	Expired, Existing int64
}

func (t *Totals) add(size int64) { t.Keys, t.Bytes = t.Keys+1, t.Bytes+size }

func about(key string, err error) error { return fmt.Errorf("key %.200q: %w", key, err) }

type saver struct {
	*encoder
	Totals
	client *client.Client
	buffer []byte
}

// Save writes the keys with a prefix. Each value is of one write, but together they are no snapshot.
// If there is none, it writes nothing, and returns [kvstore.ErrNotFound].
// Unless allowLoss is set, it refuses an array whose chunks may have been evicted, which a restore would hide.
func Save(ctx context.Context, c *client.Client, prefix string, w io.Writer, allowLoss bool) (Totals, error) {
	s := &saver{encoder: newEncoder(w, prefix), client: c, buffer: make([]byte, batchBytes)}
	for q, more := (kvstore.Query{Prefix: prefix}), true; more; more = q.Start != "" {
		page, err := c.List(ctx, q)
		if err == nil && !allowLoss {
			err = refuseLossyArrays(ctx, c, page.Entries)
		}
		for entries := page.Entries; len(entries) > 0 && err == nil; {
			var n int
			n, err = s.saveSome(ctx, entries)
			entries = entries[n:]
		}
		if q.Start = page.Next; err != nil {
			return s.Totals, err
		}
	}
	// An empty backup is nearly always a mistyped prefix, and must not replace a good one.
	if s.Keys == 0 {
		return s.Totals, fmt.Errorf("%w: no key starts with that prefix", kvstore.ErrNotFound)
	}
	s.record(kindEnd, kvstore.Entry{})
	return s.Totals, s.out.Flush()
}

// refuseLossyArrays passes metadata that expires. It keeps its expiry in the backup, and so its guard.
func refuseLossyArrays(ctx context.Context, c *client.Client, entries []kvstore.Entry) error {
	for _, entry := range entries {
		if !zarrkey.IsMetadata(entry.Key) || !entry.Info.Expires.IsZero() {
			continue
		}
		if _, err := c.Stat(ctx, entry.Key, request.NonEvictableRead); errors.Is(err, kvstore.ErrDenied) {
			return fmt.Errorf("%w; see --allow-loss", about(entry.Key, err))
		}
	}
	return nil
}

// saveSome saves the first entries, and returns how many. It passes over one that has gone since it was listed.
func (s *saver) saveSome(ctx context.Context, entries []kvstore.Entry) (int, error) {
	if key := entries[0].Key; entries[0].Info.Size > maxBatched {
		value, info, err := s.client.NewReader(ctx, key)
		if err == nil {
			defer value.Close()
		}
		return 1, s.save(key, info, value, err)
	}
	var batch []kvstore.Read
	for size := int64(0); len(batch) < len(entries) && entries[len(batch)].Info.Size <= maxBatched && size < batchBytes; {
		batch, size = append(batch, kvstore.Read{Key: entries[len(batch)].Key}), size+entries[len(batch)].Info.Size
	}
	_ = s.client.GetBatch(ctx, batch) // each has its own error
	for _, r := range batch {
		if err := s.save(r.Key, r.Info, bytes.NewReader(r.Value), r.Err); err != nil {
			return 0, err
		}
	}
	return len(batch), nil
}

func (s *saver) save(key string, info kvstore.Info, value io.Reader, err error) error {
	if errors.Is(err, kvstore.ErrNotFound) {
		return nil
	} else if err != nil {
		return about(key, err)
	}
	s.record(kindValue, kvstore.Entry{Key: key, Info: info})
	if _, err := io.CopyBuffer(s.encoder, value, s.buffer); err != nil {
		return about(key, err)
	}
	s.add(info.Size)
	return s.checksum()
}
