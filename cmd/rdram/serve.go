package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/internal/parse"
	"github.com/remotedram/remotedram/server"
)

func newServe() *cobra.Command {
	config := server.Config{Logger: slog.New(slog.NewTextHandler(os.Stderr, nil))}
	var mode string
	var untilInputEnds bool
	var handover time.Duration
	command := &cobra.Command{
		Use:   "serve",
		Short: "Run a node",
		Long: "Run a node. It prints \"ready HOST:PORT\" once it takes clients. On SIGTERM or Ctrl-C it hands\n" +
			"its keys to the other nodes, if there are any, and stops; a second signal stops it at once.\n" +
			"Anyone who can reach it can read and write all keys.",
		Example: "  rdram serve --memory 64GiB --listen node1:7400 --numa interleave\n" +
			"  rdram serve --listen node2:7400 --bootstrap-expect 3 --join node1,node2,node3",
		Args: cobra.NoArgs,
		RunE: action(func(ctx context.Context, _ []string) error {
			if mode != "store" {
				return usageError{fmt.Errorf("mode %q is not supported; the only mode is store", mode)}
			}
			config.ClockSkew = cmp.Or(config.ClockSkew, time.Nanosecond) // zero would mean the default
			if untilInputEnds {
				ctx = untilEnd(ctx, os.Stdin)
			}
			return serve(ctx, config, handover)
		}),
	}
	flags := command.Flags()
	flags.StringVar(&config.Listen, "listen", "127.0.0.1:"+parse.DefaultPort, "address to serve on; port 0 picks a free one")
	flagOf(command, &config.Memory, positiveSize, "memory", "size", "1GiB", "memory for values, keys and index")
	flags.StringVar(&mode, "mode", "store", "store: refuse writes when full")
	flags.StringVar(&config.NUMA, "numa", "", "place memory: bind:0, interleave:0-3 or interleave")
	devicesFlag(command, &config.Devices)
	flagOf(command, &config.MaxRegion, positiveSize, "max-region", "size", "", "most memory to register at once (default: what the device takes)")
	flags.DurationVar(&config.Lease, "lease", 1500*time.Millisecond, "how long a node serves without hearing from a quorum")
	flags.DurationVar(&config.SessionTimeout, "session-timeout", 0, "how long to wait for a silent client (default 10s, or twice the lease)")
	flags.DurationVar(&config.ClockSkew, "clock-skew", 250*time.Millisecond, "how far stock TensorStore clients' clocks may lag the node's")
	flags.BoolVar(&untilInputEnds, "until-input-ends", false, "stop when standard input ends, so as not to outlive a parent process")
	clusterFlags(command, &config)
	flags.DurationVar(&handover, "handover-timeout", 10*time.Minute, "how long to hand keys over before stopping anyway; 0 stops at once")
	completeWith(command, "mode", "store")
	return command
}

func clusterFlags(command *cobra.Command, config *server.Config) {
	flags := command.Flags()
	flagOf(command, &config.Join, func(text string) ([]string, error) {
		addresses, err := parse.Addresses(text)
		return append(config.Join, addresses...), err
	}, "join", "list", "", "addresses of nodes of the cluster; this one's may be among them")
	flagOf(command, &config.BootstrapExpect, positiveCount, "bootstrap-expect", "count", "", "start a new cluster once so many nodes have met (default: 1, or never with --join)")
	flagOf(command, &config.Replicas, positiveCount, "replicas", "count", "", "copies of each key in a new cluster (default: 2, or 1 if it starts with one node)")
	flagOf(command, &config.Partitions, positiveCount, "partitions", "count", "", "partitions of a new cluster; have 32 for each node it may grow to (default 4096)")
	flags.StringVar(&config.Advertise, "advertise", "", "the address that others reach this node at (default: that of --listen)")
	flags.StringVar(&config.Cluster, "cluster", "default", "the cluster's name; a node with another is refused")
	flags.StringVar(&config.Zone, "zone", "", "this node's rack or room; replicas go to different ones")
	flags.StringVar(&config.Transport, "transport", "auto", "the path to other nodes: auto, shm, ucx or grpc")
	flagOf(command, &config.CopyRate, func(text string) (int64, error) { return positiveSize(strings.TrimSuffix(text, "/s")) },
		"copy-rate", "size", "256MiB", "the most to send each second when rebalancing")
	completeWith(command, "transport", parse.Transports...)
}

func positiveCount(text string) (int, error) {
	count, err := strconv.Atoi(strings.TrimSpace(text))
	if err != nil || count < 1 {
		return 0, errors.New("it must be a whole number above 0")
	}
	return count, nil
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

func serve(ctx context.Context, config server.Config, handover time.Duration) error {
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
	select {
	case <-node.Removed():
		config.Logger.Info("stopping: this node was removed from its cluster")
	case <-ctx.Done():
		if handover > 0 {
			leaving, cancel := context.WithTimeout(context.WithoutCancel(ctx), handover)
			defer cancel()
			err = node.Leave(leaving)
		}
	}
	return errors.Join(err, node.Close())
}
