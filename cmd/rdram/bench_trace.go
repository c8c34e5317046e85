package main

import (
	"context"
	"fmt"
	"os"

	"github.com/dustin/go-humanize"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/cli/replay"
)

// maxTraceBlock bounds --block-size.
const maxTraceBlock = 1 << 30

// traceJSON is the output of `rdram bench --trace --json`. Scripts depend on its field names.
type traceJSON struct {
	Path           string  `json:"path"`
	Requests       int     `json:"requests"`
	Blocks         int     `json:"blocks"`
	DistinctBlocks int     `json:"distinct_blocks"`
	BlockSize      int64   `json:"block_size"`
	HitRate        float64 `json:"hit_rate"`
	LRUHitRate     float64 `json:"lru_hit_rate"`
	RoomBytes      int64   `json:"room_bytes"`
	ResidentBlocks int     `json:"resident_blocks"`
	Usable         float64 `json:"usable"`
	Seconds        float64 `json:"seconds"`
}

// benchTrace runs `rdram bench --trace`. It reads the whole trace before it connects.
func benchTrace(ctx context.Context, conn *connection, path string, blockSize int64, asJSON bool) error {
	if blockSize < replay.MinBlockSize || blockSize > maxTraceBlock {
		return usageError{fmt.Errorf("--block-size must be from %d bytes to %s", replay.MinBlockSize, humanize.IBytes(maxTraceBlock))}
	}
	file, err := openInput([]string{path})
	if err != nil {
		return err
	}
	defer file.Close()
	trace, err := replay.Read(interruptibleReader{ctx, file})
	if err != nil {
		return fmt.Errorf("%s: %w", quote(path), err)
	}
	return conn.with(ctx, func(ctx context.Context, store *client.Client) error {
		r, err := replay.Run(ctx, store, trace, int(blockSize))
		if err != nil {
			return err
		}
		total, distinct := trace.Blocks()
		if asJSON {
			return printJSON(os.Stdout, traceJSON{
				Path: store.Path().Name, Requests: len(trace), Blocks: total, DistinctBlocks: distinct, BlockSize: blockSize, HitRate: r.HitRate,
				LRUHitRate: r.LRUHitRate, RoomBytes: r.Room, ResidentBlocks: r.Resident, Usable: r.Usable, Seconds: r.Elapsed.Seconds(),
			})
		}
		count := func(n int) string { return humanize.Comma(int64(n)) }
		return printf("path: %v\n"+
			"  replayed   %s requests in %v: %s blocks of %s, %s of them different\n"+
			"  hit rate   %.2f%% of the blocks\n"+
			"  exact LRU  %.2f%% in %s\n"+
			"  usable     %.2f%% of the %s blocks that were left\n",
			store.Path(), count(len(trace)), shortDuration(r.Elapsed), count(total), humanize.IBytes(uint64(blockSize)), count(distinct),
			100*r.HitRate, 100*r.LRUHitRate, humanize.IBytes(uint64(r.Room)), 100*r.Usable, count(r.Resident))
	})
}
