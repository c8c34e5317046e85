package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/internal/parse"
	"github.com/remotedram/remotedram/server"
)

func newServe() *cobra.Command {
	config := server.Config{Logger: slog.New(slog.NewTextHandler(os.Stderr, nil))}
	var mode string
	var untilInputEnds bool
	command := &cobra.Command{
		Use:   "serve",
		Short: "Run a node",
		Long: "Run a node. It prints \"ready HOST:PORT\" once it serves, and stops on SIGTERM or Ctrl-C.\n" +
			"Its values are lost when it stops. Anyone who can reach it can read and write them all.",
		Example: "  rdram serve --memory 64GiB --listen node1:7400 --numa interleave",
		Args:    cobra.NoArgs,
		RunE: action(func(ctx context.Context, _ []string) error {
			if mode != "store" {
				return usageError{fmt.Errorf("mode %q is not supported; the only mode is store", mode)}
			}
			config.ClockSkew = cmp.Or(config.ClockSkew, time.Nanosecond) // zero would mean the default
			if untilInputEnds {
				ctx = untilEnd(ctx, os.Stdin)
			}
			return serve(ctx, config)
		}),
	}
	flags := command.Flags()
	flags.StringVar(&config.Listen, "listen", "127.0.0.1:"+parse.DefaultPort, "address to serve on; port 0 picks a free one")
	flagOf(command, &config.Memory, positiveSize, "memory", "size", "1GiB", "memory for values, keys and index")
	flags.StringVar(&mode, "mode", "store", "store: refuse writes when full")
	flags.StringVar(&config.NUMA, "numa", "", "place memory: bind:0, interleave:0-3 or interleave")
	devicesFlag(command, &config.Devices)
	flagOf(command, &config.MaxRegion, positiveSize, "max-region", "size", "", "most memory to register at once (default: what the device takes)")
	flags.DurationVar(&config.Lease, "lease", 2*time.Second, "how long clients may read without hearing from the node")
	flags.DurationVar(&config.SessionTimeout, "session-timeout", 0, "how long to wait for a silent client (default 10s, or twice the lease)")
	flags.DurationVar(&config.ClockSkew, "clock-skew", 250*time.Millisecond, "how far stock TensorStore clients' clocks may lag the node's")
	flags.BoolVar(&untilInputEnds, "until-input-ends", false, "stop when standard input ends, so as not to outlive a parent process")
	completeWith(command, "mode", "store")
	return command
}

// untilEnd returns a context that ends when input does.
func untilEnd(ctx context.Context, input io.Reader) context.Context {
	ctx, cancel := context.WithCancel(ctx)
	go func() {
		defer cancel()
		_, _ = io.Copy(io.Discard, input)
	}()
	return ctx
}

func positiveSize(text string) (int64, error) {
	size, err := parse.Size(text)
	if err == nil && size == 0 {
		return 0, errors.New("the size must be more than 0")
	}
	return size, err
}

func serve(ctx context.Context, config server.Config) error {
	node, err := server.Start(ctx, config)
	switch {
	case errors.Is(err, server.ErrConfig):
		return usageError{err}
	case errors.Is(err, context.Canceled):
		return nil
	case err != nil:
		return err
	}
	fmt.Println("ready", node.Addr())
	<-ctx.Done()
	return node.Close()
}
