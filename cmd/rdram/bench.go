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
	// maxInFlight bounds the total size of the buffers of all workers.
	maxInFlight = 16 << 30
)

// resultJSON is one line of `rdram bench --json`. Scripts depend on its field names.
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

// newBench returns `rdram bench`. It checks the limits before it connects, because each worker allocates a buffer for a
// whole batch of values. Package load does the measuring.
func newBench() *cobra.Command {
	var options load.Options
	var sizes []int64
	var blockSize int64
	command := &cobra.Command{
		Use:   "bench",
		Short: "Measure puts and gets, or the hit rate of a KV cache",
		Long: "Measure puts and gets of random keys against a node, and check the bytes.\n" +
			"It uses only keys under rdram-bench/, and removes them. Rates count keys, and latencies are per call.\n" +
			"With --trace, replay an LLM server's prompts through a KV cache instead, and measure its prefix hit rate.",
		Example: "  rdram bench --addr node1 --transport ucx --sizes 100,1MiB --workers 8\n" +
			"  rdram bench --sizes 100 --keys 1000000 --ops get,mixed --batch 100 --zipf\n" +
			"  rdram bench --trace conversation_trace.jsonl --block-size 64KiB",
		Args: cobra.NoArgs,
	}
	conn := connectionFlags(command)
	flagOf(command, &sizes, parse.Sizes, "sizes", "list", "100B,4KiB,1MiB,8MiB", "value sizes to measure")
	flagOf(command, &options.WorkingSet, positiveSize, "working-set", "size", "128MiB", "bytes of values to cycle through")
	flagOf(command, &options.Ops, parseOps, "ops", "list", "put,get", "operations to measure: put, get or mixed (one put in ten calls)", load.Put, load.Get, load.Mixed)
	command.Flags().IntVar(&options.MaxKeys, "keys", 100_000, "the most keys in the working set")
	command.Flags().IntVar(&options.Batch, "batch", 1, "keys in one call")
	command.Flags().BoolVar(&options.Zipf, "zipf", false, "choose keys from a Zipf distribution instead of uniformly")
	command.Flags().IntVar(&options.Workers, "workers", 1, "concurrent calls")
	command.Flags().DurationVar(&options.Duration, "duration", time.Second, "how long to measure each size and operation")
	trace := command.Flags().String("trace", "", "a `file` of requests in Mooncake's JSONL format, or - for standard input")
	flagOf(command, &blockSize, positiveSize, "block-size", "size", "64KiB", "bytes in each block of --trace")
	for _, name := range []string{"sizes", "working-set", "ops", "keys", "batch", "zipf", "workers", "duration"} {
		command.MarkFlagsMutuallyExclusive("trace", name)
	}
	asJSON := command.Flags().Bool("json", false, "print one JSON object per line")
	command.RunE = action(func(ctx context.Context, _ []string) error {
		switch {
		case command.Flags().Changed("trace"):
			return benchTrace(ctx, conn, *trace, blockSize, *asJSON)
		case command.Flags().Changed("block-size"):
			return usageError{errors.New("--block-size needs --trace; use --sizes for puts and gets")}
		case options.Workers < 1 || options.Workers > maxWorkers || options.Duration <= 0:
			return usageError{fmt.Errorf("--workers must be from 1 to %d, and --duration more than 0", maxWorkers)}
		case options.Batch < 1 || options.Batch > maxBatch || options.MaxKeys < 1 || options.MaxKeys > maxBenchKeys:
			return usageError{fmt.Errorf("--batch must be from 1 to %d, and --keys from 1 to %d", maxBatch, maxBenchKeys)}
		case slices.Max(sizes) > int64(maxInFlight/options.Workers/options.Batch):
			return usageError{fmt.Errorf("--workers times --batch times the largest of --sizes may be up to %s", humanize.IBytes(maxInFlight))}
		}
		return conn.with(ctx, func(ctx context.Context, store *client.Client) error {
			if !*asJSON {
				fmt.Printf("path: %v\n", store.Path())
				printResultHeader()
			}
			return bench(ctx, store, options, sizes, *asJSON)
		})
	})
	return command
}

// parseOps reads the value of --ops. The operations are measured in the order given.
func parseOps(text string) ([]string, error) {
	ops := parse.List(strings.ToLower(text))
	if len(ops) == 0 || slices.ContainsFunc(ops, func(op string) bool { return op != load.Put && op != load.Get && op != load.Mixed }) {
		return nil, errors.New("list some of put, get and mixed")
	}
	return ops, nil
}

// bench runs the load once for each size of value, and prints one row for each operation.
func bench(ctx context.Context, store *client.Client, options load.Options, sizes []int64, asJSON bool) error {
	for _, size := range sizes {
		options.Size = int(size)
		results, err := load.Run(ctx, store, options)
		if err != nil {
			return err
		}
		for i, r := range results {
			bytesPerSecond := r.Rate * float64(size)
			if !asJSON {
				fmt.Printf(resultRow, options.Ops[i], humanize.IBytes(uint64(size)), humanize.Comma(int64(r.Rate)),
					humanize.IBytes(uint64(bytesPerSecond))+"/s", shortDuration(r.P50), shortDuration(r.P99))
			} else if err := printJSON(os.Stdout, resultJSON{
				store.Path().Name, options.Ops[i], options.Size, options.Workers, options.Batch, options.Zipf, r.Rate, bytesPerSecond, int64(r.P50), int64(r.P99),
			}); err != nil {
				return err
			}
		}
	}
	return nil
}

// resultRow is a line of the table that bench and the demo print: operation, size, rate, throughput and two latencies.
const resultRow = "  %-5s %8s %11s %12s %9s %9s\n"

func printResultHeader() { fmt.Printf(resultRow, "op", "size", "ops/s", "throughput", "p50", "p99") }

// shortDuration rounds d to three significant digits.
func shortDuration(d time.Duration) string {
	unit := time.Nanosecond
	for d/unit >= 1000 {
		unit *= 10
	}
	return d.Round(unit).String()
}
