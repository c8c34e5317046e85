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
	"github.com/remotedram/remotedram/internal/parse"
	"github.com/remotedram/remotedram/kvstore"
)

// connection is the flags that client commands share.
type connection struct {
	addresses, transport string
	devices              []string
	timeout              time.Duration
}

func connectionFlags(command *cobra.Command) *connection {
	c := new(connection)
	flags := command.Flags()
	flags.StringVar(&c.addresses, "addr", cmp.Or(os.Getenv("RDRAM_ADDR"), "127.0.0.1:"+parse.DefaultPort), "the node's address (RDRAM_ADDR)")
	flags.StringVar(&c.transport, "transport", cmp.Or(os.Getenv("RDRAM_TRANSPORT"), "auto"), "auto, shm, ucx or grpc (RDRAM_TRANSPORT)")
	flags.DurationVar(&c.timeout, "timeout", 0, "give up after this long, such as 30s")
	devicesFlag(command, &c.devices)
	completeWith(command, "transport", parse.Transports...)
	return c
}

func (c *connection) check() error {
	if !slices.Contains(parse.Transports, strings.ToLower(strings.TrimSpace(c.transport))) {
		return fmt.Errorf("transport %q is not one of %s", c.transport, strings.Join(parse.Transports, ", "))
	}
	if c.timeout < 0 {
		return fmt.Errorf("timeout %v is negative", c.timeout)
	}
	_, err := parse.Addresses(c.addresses)
	return err
}

// with runs work on a connected client.
func (c *connection) with(ctx context.Context, work func(context.Context, *client.Client) error) error {
	if err := c.check(); err != nil {
		return usageError{err}
	}
	if c.timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, c.timeout)
		defer cancel()
	}
	store, err := client.Dial(ctx, c.addresses, client.WithTransport(c.transport), client.WithDevices(c.devices...))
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
