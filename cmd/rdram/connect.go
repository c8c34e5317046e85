package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/internal/transport/ucx"
	"github.com/remotedram/remotedram/kvstore"
)

// connection has the values of the flags that say how to reach a cluster. It has no open client: see
// [connection.with].
type connection struct {
	addresses, transport string
	ucx                  ucx.Preference
	timeout              time.Duration
	credentials          auth.Credentials
}

// connectionFlags adds the connection flags to command. The result has their values once cobra has parsed them.
func connectionFlags(command *cobra.Command) *connection {
	// The flags are built on a scratch command, so that markShared does not reach the other flags of command.
	c, scratch := new(connection), new(cobra.Command)
	flags := scratch.Flags()
	flags.StringVar(&c.addresses, "addr", defaultAddress, "addresses of any of the cluster's nodes (RDRAM_ADDR)")
	flagOf(scratch, &c.addresses, func(path string) (string, error) {
		addresses, err := parse.HostFile(path)
		return strings.Join(addresses, ","), err
	}, "addr-file", "file", "", "a file of node addresses, one per line")
	flags.StringVar(&c.transport, "transport", "auto", "auto, shm, ucx, tcp or grpc (RDRAM_TRANSPORT)")
	flags.DurationVar(&c.timeout, "timeout", 0, "give up after this long, such as 30s")
	ucxFlags(scratch, &c.ucx.Devices, &c.ucx.Transports, &c.ucx.Workers)
	pathFlag(scratch, &c.credentials.TokenFile, "token-file", "file", "a file with your token (default: the token in RDRAM_TOKEN)")
	pathFlag(scratch, &c.credentials.CAFile, "tls-ca", "file", "the CA certificate that signed the nodes' certificates; turns TLS on")
	pathFlag(scratch, &c.credentials.CertFile, "client-cert", "file", "your certificate, for mutual TLS")
	pathFlag(scratch, &c.credentials.KeyFile, "client-key", "file", "the private key of --client-cert")
	flags.BoolVar(&c.credentials.RequireEncryption, "require-encryption", false, "use only the transports tcp and grpc, with TLS")
	flags.BoolVar(&c.credentials.PlainToken, "plain-token", false, "send the token to other hosts even without TLS")
	markShared(flags)
	command.Flags().AddFlagSet(flags)
	completeWith(command, "transport", parse.Transports...)
	return c
}

const defaultAddress = "127.0.0.1:" + parse.DefaultPort

// identify returns a context that carries the user's credentials, unless ctx has an identity already.
func (c *connection) identify(ctx context.Context) (context.Context, error) {
	if _, given := auth.From(ctx); given {
		return ctx, nil
	}
	// Only the token is read from the environment here. applySettings has put the other variables into the flags.
	id, err := c.credentials.Identity(func(name string) string { return map[string]string{"RDRAM_TOKEN": os.Getenv(name)}[name] })
	if err != nil {
		return nil, usageError{err}
	}
	return auth.With(ctx, id), nil
}

// check validates the flags without connecting, so that a mistake in them can be reported as wrong usage.
func (c *connection) check() error {
	if !slices.Contains(parse.Transports, strings.ToLower(strings.TrimSpace(c.transport))) {
		return fmt.Errorf("transport %q is not one of %s", c.transport, strings.Join(parse.Transports, ", "))
	}
	if c.timeout < 0 {
		return fmt.Errorf("timeout %v is negative", c.timeout)
	}
	_, err := parse.Addresses(c.addresses)
	return cmp.Or(err, c.ucx.Check())
}

// options returns the client options that choose a path. The credentials travel in the context: see identify.
func (c *connection) options() []client.Option {
	return []client.Option{
		client.WithTransport(c.transport), client.WithDevices(c.ucx.Devices...),
		client.WithUCXTransports(c.ucx.Transports...), client.WithUCXWorkers(c.ucx.Workers),
	}
}

// action adapts a command's work to cobra's RunE, and runs it inside [connection.with].
func (c *connection) action(work func(context.Context, *client.Client, []string) error) func(*cobra.Command, []string) error {
	return action(func(ctx context.Context, args []string) error {
		return c.with(ctx, func(ctx context.Context, store *client.Client) error { return work(ctx, store, args) })
	})
}

// with connects to the cluster, runs work with the client, and closes the client. --timeout covers all of that.
//
// work runs in another goroutine, because it may block on a pipe where no context can interrupt it. If it has not
// returned gracePeriod after ctx ends, with returns without it. So a caller may read what work has written only if
// with returned nil.
func (c *connection) with(ctx context.Context, work func(context.Context, *client.Client) error) error {
	if err := c.check(); err != nil {
		return usageError{err}
	}
	ctx, err := c.identify(ctx)
	if err != nil {
		return err
	}
	if c.timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, c.timeout)
		defer cancel()
	}
	// Every buffer of this program is in host memory, so the client need not ask UCX about any.
	store, err := client.Dial(ctx, c.addresses, append(c.options(), client.WithHostMemory())...)
	if errors.Is(err, syscall.ECONNREFUSED) {
		return fmt.Errorf("%w; start a node with `rdram serve`, or name one with --addr", err)
	}
	if err != nil {
		return err
	}
	defer store.Close()
	// The first result counts. The buffer has room for both, so that neither sender is left waiting.
	results := make(chan error, 2)
	go func() { results <- work(ctx, store) }()
	giveUp := func() { results <- ctx.Err() }
	defer context.AfterFunc(ctx, func() { time.AfterFunc(gracePeriod, giveUp) })()
	return <-results
}

// withAnyPath is with for work that needs no fast path. If the path that the user has chosen is ruled out because the cluster is
// of another release, it connects again by gRPC.
func (c *connection) withAnyPath(ctx context.Context, work func(context.Context, *client.Client) error) error {
	var connected atomic.Bool
	err := c.with(ctx, func(ctx context.Context, store *client.Client) error {
		connected.Store(true)
		return work(ctx, store)
	})
	if connected.Load() || !errors.Is(err, compat.ErrMismatch) {
		return err
	}
	return c.viaGRPC().with(ctx, work)
}

// viaGRPC returns a copy that chooses the path which works with every node.
func (c *connection) viaGRPC() *connection {
	changed := *c
	changed.transport, changed.ucx = "grpc", ucx.Preference{Devices: []string{ucx.NoDevices}}
	return &changed
}

// gracePeriod is how long interrupted work gets to return its own error, which may say that a write's outcome is
// unknown. Work that takes longer is stuck on a pipe, and ends with the process.
const gracePeriod = 2 * time.Second

// completeKey is the shell completion of a command's first argument. It offers the cluster's keys, one folder at a
// time. It applies the settings itself, because cobra runs no hook for the command that is being completed.
func (c *connection) completeKey(command *cobra.Command, args []string, prefix string) ([]string, cobra.ShellCompDirective) {
	if len(args) > 0 {
		return nil, cobra.ShellCompDirectiveDefault
	}
	var keys []string
	directive := cobra.ShellCompDirectiveNoFileComp
	_ = applySettings(command) // there is nowhere to show an error
	// A user is waiting at the prompt, so give up soon, and skip the setup of the faster paths.
	c.timeout, c.transport = time.Second, "grpc"
	_ = c.with(command.Context(), func(ctx context.Context, store *client.Client) error {
		page, err := store.List(ctx, kvstore.Query{Prefix: prefix, Delimiter: "/"})
		for _, entry := range page.Entries {
			if quote(entry.Key) == entry.Key { // only keys that are plain text
				keys = append(keys, entry.Key)
			}
			// The user will go on typing inside a folder, so the shell must not end the word.
			if entry.IsPrefix {
				directive |= cobra.ShellCompDirectiveNoSpace
			}
		}
		return err
	})
	return keys, directive
}
