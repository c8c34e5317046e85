package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/internal/transport/ucx"
	"github.com/remotedram/remotedram/kvstore"
)

// connection is the flags that client commands share.
type connection struct {
	addresses, transport string
	ucx                  ucx.Preference
	timeout              time.Duration
	credentials          auth.Credentials
}

func connectionFlags(command *cobra.Command) *connection {
	c, holder := new(connection), new(cobra.Command)
	flags := holder.Flags()
	flags.StringVar(&c.addresses, "addr", defaultAddress, "addresses of any of the cluster's nodes (RDRAM_ADDR)")
	flagOf(holder, &c.addresses, func(path string) (string, error) {
		addresses, err := parse.HostFile(path)
		return strings.Join(addresses, ","), err
	}, "addr-file", "file", "", "a file of such addresses, one to a line")
	flags.StringVar(&c.transport, "transport", "auto", "auto, shm, ucx or grpc (RDRAM_TRANSPORT)")
	flags.DurationVar(&c.timeout, "timeout", 0, "give up after this long, such as 30s")
	ucxFlags(holder, &c.ucx.Devices, &c.ucx.Transports, &c.ucx.Workers)
	pathFlag(holder, &c.credentials.TokenFile, "token-file", "file", "a file with your token (default: the token in RDRAM_TOKEN)")
	pathFlag(holder, &c.credentials.CAFile, "tls-ca", "file", "the certificate that signs the nodes', which turns TLS on")
	pathFlag(holder, &c.credentials.CertFile, "client-cert", "file", "your certificate, for mutual TLS")
	pathFlag(holder, &c.credentials.KeyFile, "client-key", "file", "its key")
	flags.BoolVar(&c.credentials.RequireEncryption, "require-encryption", false, "take no path but gRPC over TLS")
	flags.BoolVar(&c.credentials.PlainToken, "plain-token", false, "send the token to other hosts even without TLS")
	share(flags)
	command.Flags().AddFlagSet(flags)
	completeWith(command, "transport", parse.Transports...)
	return c
}

const defaultAddress = "127.0.0.1:" + parse.DefaultPort

// identify returns a context that has the credentials.
func (c *connection) identify(ctx context.Context) (context.Context, error) {
	if _, given := auth.From(ctx); given {
		return ctx, nil
	}
	// The flags have the other variables already.
	id, err := c.credentials.Identity(func(name string) string { return map[string]string{"RDRAM_TOKEN": os.Getenv(name)}[name] })
	if err != nil {
		return nil, usageError{err}
	}
	return auth.With(ctx, id), nil
}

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

func (c *connection) options() []client.Option {
	return []client.Option{
		client.WithTransport(c.transport), client.WithDevices(c.ucx.Devices...),
		client.WithUCXTransports(c.ucx.Transports...), client.WithUCXWorkers(c.ucx.Workers),
	}
}

// with runs work on a connected client.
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
	store, err := client.Dial(ctx, c.addresses, append(c.options(), client.WithHostMemory())...)
	if errors.Is(err, syscall.ECONNREFUSED) {
		return fmt.Errorf("%w; start a node with `rdram serve`, or name one with --addr", err)
	} else if err != nil {
		return err
	}
	defer store.Close()
	done := make(chan error, 1)
	go func() { done <- work(ctx, store) }()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
	}
	select {
	case err := <-done:
		return err
	case <-time.After(windDown):
		return ctx.Err()
	}
}

// windDown is how long interrupted work gets to say what became of it. Work that
// takes longer is stuck on a pipe, and ends with the process.
const windDown = 2 * time.Second

// completeKey completes a command's first argument from the node's keys, a folder at a time.
func (c *connection) completeKey(command *cobra.Command, args []string, prefix string) ([]string, cobra.ShellCompDirective) {
	if len(args) > 0 {
		return nil, cobra.ShellCompDirectiveDefault
	}
	var keys []string
	directive := cobra.ShellCompDirectiveNoFileComp
	_ = applySettings(command) // there is nowhere to show an error
	c.timeout, c.transport = time.Second, "grpc"
	_ = c.with(command.Context(), func(ctx context.Context, store *client.Client) error {
		page, err := store.List(ctx, kvstore.Query{Prefix: prefix, Delimiter: "/"})
		for _, entry := range page.Entries {
			if quote(entry.Key) == entry.Key {
				keys = append(keys, entry.Key)
			}
			if entry.IsPrefix {
				directive |= cobra.ShellCompDirectiveNoSpace
			}
		}
		return err
	})
	return keys, directive
}

// about names the key in an error.
func about(verb, key string, err error) error {
	if err == nil {
		return nil
	}
	const shown = 200
	if len(key) > shown {
		key = key[:shown] + "..."
	}
	return fmt.Errorf("%s %s: %w", verb, quote(key), err)
}
