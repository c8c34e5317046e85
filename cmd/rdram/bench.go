package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/internal/cli/load"
)

const (
	maxWorkers, maxBatch, maxBenchKeys = 1024, 100_000, 1 << 30
	// maxInFlight bounds the buffers of all workers.
	maxInFlight = 16 << 30
)

// resultJSON is a line of bench --json.
type resultJSON struct {
	Path           string  `json:"path"`
	Op             string  `json:"op"`
	Size           int     `json:"size"`
	Workers        int     `json:"workers"`
	Batch          int     `json:"batch"`
	Zipf           bool    `json:"zipf"`
	OpsPerSecond   float64 `json:"ops_per_second"`
	BytesPerSecond float64 `json:"bytes_per_second"`
	P50Nanos       int64   `json:"p50_nanos"`
	P99Nanos       int64   `json:"p99_nanos"`
}

func newBench() *cobra.Command {
	var w load.Plan
	var sizes []int64
	var asJSON bool
	command := &cobra.Command{
		Use:   "bench",
		Short: "Measure puts and gets against a node",
		Long: "Measure puts and gets of random keys against a node, and check the bytes.\n" +
			"It uses only keys under rdram-bench/, and removes them. Rates count keys; latencies are of calls.",
		Example: "  rdram bench --addr node1 --transport ucx --sizes 100,1MiB --workers 8\n" +
			"  rdram bench --sizes 100 --keys 1000000 --ops get,mixed --batch 100 --zipf",
		Args: cobra.NoArgs,
	}
	conn := connectionFlags(command)
	flagOf(command, &sizes, parse.Sizes, "sizes", "list", "100B,4KiB,1MiB,8MiB", "sizes of value")
	flagOf(command, &w.WorkingSet, positiveSize, "working-set", "size", "128MiB", "bytes of values to cycle through")
	flagOf(command, &w.Ops, parseOps, "ops", "list", "put,get", "of put, get and mixed, in which one call in ten is a put", load.Put, load.Get, load.Mixed)
	command.Flags().IntVar(&w.MaxKeys, "keys", 100_000, "the most keys in the working set")
	command.Flags().IntVar(&w.Batch, "batch", 1, "keys in one call")
	command.Flags().BoolVar(&w.Zipf, "zipf", false, "choose keys by Zipf's law, not uniformly")
	command.Flags().IntVar(&w.Workers, "workers", 1, "calls under way at once")
	command.Flags().DurationVar(&w.Duration, "duration", time.Second, "time for each row")
	command.Flags().BoolVar(&asJSON, "json", false, "print a JSON object to a line")
	command.RunE = action(func(ctx context.Context, _ []string) error {
		if w.Workers < 1 || w.Workers > maxWorkers || w.Duration <= 0 {
			return usageError{fmt.Errorf("--workers must be from 1 to %d, and --duration more than 0", maxWorkers)}
		} else if w.Batch < 1 || w.Batch > maxBatch || w.MaxKeys < 1 || w.MaxKeys > maxBenchKeys {
			return usageError{fmt.Errorf("--batch must be from 1 to %d, and --keys from 1 to %d", maxBatch, maxBenchKeys)}
		} else if slices.Max(sizes) > int64(maxInFlight/w.Workers/w.Batch) {
			return usageError{fmt.Errorf("--workers times --batch times the largest of --sizes may be up to %s", humanize.IBytes(maxInFlight))}
		}
		return conn.with(ctx, func(ctx context.Context, store *client.Client) error {
			if !asJSON {
				fmt.Printf("path: %v\n", store.Path())
				printResultHeader()
			}
			return bench(ctx, store, w, sizes, asJSON)
		})
	})
	return command
}

func parseOps(text string) ([]string, error) {
	ops := parse.List(strings.ToLower(text))
	if len(ops) == 0 || slices.ContainsFunc(ops, func(op string) bool { return op != load.Put && op != load.Get && op != load.Mixed }) {
		return nil, errors.New("list some of put, get and mixed")
	}
	return ops, nil
}

func bench(ctx context.Context, store *client.Client, w load.Plan, sizes []int64, asJSON bool) error {
	for _, size := range sizes {
		w.Size = int(size)
		results, err := load.Run(ctx, store, w)
		if err != nil {
			return err
		}
		for i, r := range results {
			bytesPerSecond := r.Rate * float64(size)
			if !asJSON {
				fmt.Printf(resultRow, w.Ops[i], humanize.IBytes(uint64(size)), humanize.Comma(int64(r.Rate)),
					humanize.IBytes(uint64(bytesPerSecond))+"/s", shortDuration(r.P50), shortDuration(r.P99))
			} else if err := printJSON(os.Stdout, resultJSON{
				store.Path().Name, w.Ops[i], w.Size, w.Workers, w.Batch, w.Zipf, r.Rate, bytesPerSecond, int64(r.P50), int64(r.P99),
			}); err != nil {
				return err
			}
		}
	}
	return nil
}

const resultRow = "  %-5s %8s %11s %12s %9s %9s\n"

func printResultHeader() { fmt.Printf(resultRow, "op", "size", "ops/s", "throughput", "p50", "p99") }

// shortDuration keeps three digits.
func shortDuration(d time.Duration) string {
	unit := time.Nanosecond
	for d/unit >= 1000 {
		unit *= 10
	}
	return d.Round(unit).String()
}
