package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"runtime"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/internal/base/memory/trim"
	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/internal/base/version"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/server"
)

// newServe returns `rdram serve`. Its flags fill a [server.Config], which package server checks. Tokens and the cluster's
// key have no flag, because other users of the host can read a command line.
func newServe() *cobra.Command {
	var config server.Config
	command := &cobra.Command{
		Use:   "serve",
		Short: "Run a node",
		Long: "Run a node. It prints \"ready HOST:PORT\" once it takes clients. On SIGTERM or Ctrl-C it hands\n" +
			"its keys to the other nodes, if there are any, saves what is left to its data folder, if it has\n" +
			"one, and stops. A second signal stops it at once, as a crash would.\n" +
			"On SIGHUP it reads its tokens and certificates again. Without --secrets, it listens only on\n" +
			"loopback, and serves only its own user and root; see --allow-users.",
		Example: "  rdram serve --memory 64GiB --listen node1:7400 --secrets secrets --numa interleave\n" +
			"  rdram serve --memory 64GiB --data-dir /nvme/rdram --disk 2TiB\n" +
			"  rdram serve --listen node2:7400 --secrets secrets --bootstrap-expect 3 --join node1,node2,node3",
		Args: cobra.NoArgs,
	}
	flags := command.Flags()
	flags.StringVar(&config.Listen, "listen", "127.0.0.1:"+parse.DefaultPort, "address to serve on; port 0 picks a free one")
	flagOf(command, &config.Memory, positiveSize, "memory", "size", "1GiB", "memory for values, keys and index")
	storageFlags(command, &config)
	flags.StringVar(&config.NUMA, "numa", "", "place memory: bind:0, interleave:0-3 or interleave")
	ucxFlags(command, &config.Devices, &config.UCXTransports, &config.UCXWorkers)
	flagOf(command, &config.MaxRegion, positiveSize, "max-region", "size", "", "a limit on the memory to register at once, if the device needs one")
	flags.DurationVar(&config.Lease, "lease", 1500*time.Millisecond, "how long a node serves without hearing from a quorum")
	flags.DurationVar(&config.SessionTimeout, "session-timeout", 0, "how long to wait for a silent client (default 10s, or twice the lease)")
	flags.DurationVar(&config.ClockSkew, "clock-skew", 250*time.Millisecond, "how far stock TensorStore clients' clocks may lag the node's")
	untilInputEnds := flags.Bool("until-input-ends", false, "stop when standard input ends, so as not to outlive a parent process")
	clusterFlags(command, &config)
	handover := flags.Duration("handover-timeout", 10*time.Minute, "how long to hand keys over before stopping anyway; 0 stops at once")
	securityFlags(command, &config.Security)
	limitFlags(command, &config)
	flags.BoolVar(&config.EmulateRDMA, "emulate-rdma", false, "for development, on loopback only: offer one-sided UCX through its emulation over TCP")
	flags.BoolVar(&config.Pprof, "pprof", false, "serve profiles to admins, at /debug/pprof/NAME on the node's port")
	newLogger := logFlags(command)
	markShared(flags)
	command.RunE = action(func(ctx context.Context, _ []string) error {
		config.ClockSkew = cmp.Or(config.ClockSkew, time.Nanosecond) // zero would mean the default
		config.Logger = newLogger()
		config.Security.Tokens, config.Security.ClusterKey = os.Getenv("RDRAM_TOKENS"), os.Getenv("RDRAM_CLUSTER_KEY")
		if *untilInputEnds {
			ctx = untilEnd(ctx, os.Stdin)
		}
		return serve(ctx, config, *handover)
	})
	return command
}

// storageFlags adds the flags that say what a node does when it is full, and what it keeps on disk.
func storageFlags(command *cobra.Command, config *server.Config) {
	flagOf(command, &config.Mode, nonEmpty, "mode", "mode", "",
		"mode of a new cluster: store refuses writes when full, and cache evicts (default store)", clustermap.ModeStore, clustermap.ModeCache)
	pathFlag(command, &config.DataDir, "data-dir", "folder", "keep keys on disk here, so that they survive a restart and cold ones can leave memory")
	flagOf(command, &config.Disk, positiveSize, "disk", "size", "", "the most space that keys may take in --data-dir (default: 3/4 of its file system)")
	flagOf(command, &config.Durability, nonEmpty, "durability", "name", "",
		"acknowledge a write once it is: replicated (on two nodes, or synced if it has one replica), sync (synced on all), "+
			"async (in memory; saved soon) or none (in memory; a crash empties the folder) (default replicated)", store.Durabilities...)
	flagOf(command, &config.ScrubRate, positiveRate, "scrub-rate", "size", "8MiB", "the most to read from --data-dir each second to look for damage")
}

// securityFlags adds the flags that say who may use a node.
func securityFlags(command *cobra.Command, s *server.Security) {
	flags := command.Flags()
	pathFlag(command, &s.Secrets, "secrets", "folder", "a folder made by 'rdram secrets', which has the tokens, the cluster's key and the files for TLS")
	pathFlag(command, &s.TokensFile, "tokens-file", "file", "lines of NAME ROLE SECRET [PREFIX]; RDRAM_TOKENS may have more")
	pathFlag(command, &s.ClusterKeyFile, "cluster-key-file", "file", "a file with the key that all nodes share, unless RDRAM_CLUSTER_KEY is set")
	pathFlag(command, &s.CertFile, "tls-cert", "file", "this node's certificate, which turns TLS on")
	pathFlag(command, &s.KeyFile, "tls-key", "file", "the private key of --tls-cert")
	pathFlag(command, &s.CAFile, "tls-ca", "file", "the CA certificates that sign the certificates of nodes and clients")
	flags.BoolVar(&s.MutualTLS, "mutual-tls", false, "require a certificate from every caller")
	flags.BoolVar(&s.RequireEncryption, "require-encryption", false, "offer only the transports tcp and grpc, with TLS, to clients and to other nodes")
	flags.BoolVar(&s.Insecure, "insecure", false, "listen beyond loopback even without TLS and tokens; with no tokens, serve whoever can reach the node")
	listFlag(command, &s.AllowUsers, "allow-users", "users of this host who may use a node without secrets, besides its own and root, or any")
	appendFlag(command, &s.TensorStorePrefixes, func(text string) ([]string, error) {
		prefix, err := nonEmpty(text)
		return []string{prefix}, err
	}, "tensorstore-prefix", repeatedKind, "open these keys to stock TensorStore, and so to anyone; may be repeated")
	listFlag(command, &s.ShmUsers, "shm-users", "users who may map the node's memory, besides its own and root, or any")
}

// limitFlags adds the flags that bound what clients may use of a node.
func limitFlags(command *cobra.Command, config *server.Config) {
	flagOf(command, &config.MaxSessions, positiveCount, "max-sessions", "count", "4096", "the most clients at once")
	flagOf(command, &config.MaxStreams, positiveCount, "max-streams", "count", "4096", "the most concurrent calls from stock TensorStore, and from clients of another release")
	flagOf(command, &config.MaxHeld, positiveSize, "max-held", "size", "",
		"the most memory in one client's views, streams and reservations (default: half of --memory for a limited token)")
}

// clusterFlags adds the flags that say how a node finds its cluster or starts one. --replicas and --partitions count only
// for a new cluster, since afterwards the cluster map has both.
func clusterFlags(command *cobra.Command, config *server.Config) {
	flags := command.Flags()
	appendFlag(command, &config.Join, parse.Addresses, "join", "list", "addresses of nodes of the cluster; this node's own may be among them")
	appendFlag(command, &config.Join, parse.HostFile, "join-file", "file", "a file of addresses for --join, one per line")
	flagOf(command, &config.BootstrapExpect, positiveCount, "bootstrap-expect", "count", "", "start a new cluster once this many nodes have found each other (default: 1, or never with --join)")
	flagOf(command, &config.Replicas, positiveCount, "replicas", "count", "", "copies of each key in a new cluster (default: 2, or 1 while the cluster has one node)")
	flagOf(command, &config.Partitions, positiveCount, "partitions", "count", "", "partitions of a new cluster; have 32 for each node it may grow to (default 4096)")
	flags.StringVar(&config.Advertise, "advertise", "", "the address that others reach this node at (default: that of --listen)")
	flags.StringVar(&config.Cluster, "cluster", "default", "the cluster's name; a node with a different name cannot join")
	flags.StringVar(&config.Zone, "zone", "", "this node's rack or room; a key's replicas go to different zones")
	flags.StringVar(&config.Transport, "transport", "auto", "the path to other nodes: auto, shm, ucx, tcp or grpc")
	flagOf(command, &config.CopyRate, positiveRate, "copy-rate", "size", "256MiB", "the most to send each second when rebalancing")
	completeWith(command, "transport", parse.Transports...)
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

// serve runs a node until it is removed from its cluster, fails, or ctx ends. In the last case the node first hands
// its partitions to the other nodes, for up to handover. Programs that start a node wait for the "ready" line.
func serve(ctx context.Context, config server.Config, handover time.Duration) error {
	// The heap profiler keeps an entry for each stack and size that it has ever sampled.
	if !config.Pprof {
		runtime.MemProfileRate = 0
	}
	// SIGHUP is caught before the node starts, since by default it would end the process.
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)
	node, err := server.Start(ctx, config)
	switch {
	case errors.Is(err, server.ErrConfig):
		return usageError{err}
	case errors.Is(err, context.Canceled):
		return nil
	case err != nil:
		return err
	}
	go reloadOn(hangups, node, config.Logger)
	go trim.Run(ctx)
	config.Logger.Debug("ready", "address", node.Addr(), "version", version.String(), "memory", config.Memory)
	fmt.Println("ready", node.Addr())
	select {
	case <-node.Removed():
		config.Logger.Info("stopping: this node was removed from its cluster")
	case <-node.Failed(): // Close returns the reason
	case <-ctx.Done():
		if handover > 0 {
			// ctx has ended, so the handover needs a context of its own. A second signal kills the process.
			leaving, cancel := context.WithTimeout(context.WithoutCancel(ctx), handover)
			defer cancel()
			err = node.Leave(leaving)
		}
	}
	return errors.Join(err, node.Close())
}

// reloadOn makes the node read its tokens and certificates again on each signal. It runs until the process ends.
func reloadOn(signals <-chan os.Signal, node *server.Node, log *slog.Logger) {
	for range signals {
		if err := node.Reload(); err != nil {
			log.Error("could not reload; the old tokens and certificates stay in use", "error", err)
		} else {
			log.Info("reloaded tokens and certificates")
		}
	}
}

// logFlags adds --log-level and --log-format. It returns a function that makes the logger, to call once the flags are
// parsed.
func logFlags(command *cobra.Command) func() *slog.Logger {
	var level slog.Level
	var asJSON bool
	flagOf(command, &level, func(text string) (l slog.Level, _ error) {
		text = strings.Replace(strings.ToLower(strings.TrimSpace(text)), "warning", "warn", 1)
		if err := l.UnmarshalText([]byte(text)); err != nil {
			return l, errors.New("it is not debug, info, warn or error")
		}
		return l, nil
	}, "log-level", "level", "info", "the lowest level to log: debug, info, warn or error", "debug", "info", "warn", "error")
	flagOf(command, &asJSON, func(text string) (bool, error) {
		text = strings.ToLower(strings.TrimSpace(text))
		if text != "text" && text != "json" {
			return false, errors.New("it is neither text nor json")
		}
		return text == "json", nil
	}, "log-format", "format", "text", "text or json", "text", "json")
	return func() *slog.Logger {
		options := &slog.HandlerOptions{Level: level}
		if asJSON {
			return slog.New(slog.NewJSONHandler(escapingWriter{os.Stderr, escapeJSON}, options))
		}
		return slog.New(slog.NewTextHandler(os.Stderr, options))
	}
}
