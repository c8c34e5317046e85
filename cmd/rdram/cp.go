package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/remotedram/remotedram/client"
)

const (
	urlScheme = "rdram://"
	maxJobs   = 256
)

var otherURL = regexp.MustCompile(`^\w+://`)

// copier is one run of cp.
type copier struct {
	store     *client.Client
	recursive bool
	jobs      int
}

// copyItem is a file and its key.
type copyItem struct {
	path, key string
	size      int64
}

func newCp() *cobra.Command {
	var c copier
	command := &cobra.Command{
		Use:   "cp [-r] SOURCE TARGET",
		Short: "Copy a file or a folder into the store, or out of it",
		Long: "Copy a file or a folder into the store, or out of it. One side is rdram://HOST:PORT/PATH, or\n" +
			"rdram:///PATH for the node of --addr. With -r, what is inside SOURCE goes inside TARGET.\n" +
			"Each file or key is replaced whole, and nothing is deleted.",
		Example: "  rdram cp -r scan.zarr rdram://node1:7400/scan.zarr\n  rdram cp -r rdram:///scan.zarr copy.zarr",
		Args:    cobra.ExactArgs(2),
	}
	conn := connectionFlags(command)
	command.Flags().BoolVarP(&c.recursive, "recursive", "r", false, "copy a folder")
	command.Flags().IntVarP(&c.jobs, "jobs", "j", 8, "files to copy at once")
	command.RunE = action(func(ctx context.Context, args []string) error {
		source, out := strings.CutPrefix(args[0], urlScheme)
		target, in := strings.CutPrefix(args[1], urlScheme)
		remote, local, run := target, source, c.copyIn
		if out {
			remote, local, run = source, target, c.copyOut
		}
		switch {
		case in == out || local == "" || otherURL.MatchString(local):
			return usageError{errors.New("one side must be a path, and the other rdram://HOST:PORT/PATH or rdram:///PATH")}
		case c.jobs < 1 || c.jobs > maxJobs:
			return usageError{fmt.Errorf("%d jobs is not between 1 and %d", c.jobs, maxJobs)}
		}
		address, key, _ := strings.Cut(remote, "/")
		conn.addresses = cmp.Or(address, conn.addresses)
		if in && key != "" && !isPathInside(strings.TrimSuffix(key, "/")) {
			return usageError{fmt.Errorf("%s has a part that is empty, . or .., so it could not be copied back", quote(key))}
		}
		if c.recursive && !isFolderKey(key) {
			key += "/"
		}
		return conn.with(ctx, func(ctx context.Context, store *client.Client) error {
			c.store = store
			return run(ctx, local, key)
		})
	})
	return command
}

func isFolderKey(key string) bool { return key == "" || strings.HasSuffix(key, "/") }

// each copies the items in parallel. After a failure it starts no more, but cancels none.
func (c *copier) each(ctx context.Context, items []copyItem, copyOne func(item copyItem, progress io.Writer) error) error {
	var total int64
	for _, item := range items {
		total += item.size
	}
	progress, finish := newProgress(total, true)
	defer finish()
	workers, running := errgroup.WithContext(ctx)
	workers.SetLimit(c.jobs)
	for _, item := range items {
		if running.Err() != nil {
			return cmp.Or(workers.Wait(), ctx.Err())
		}
		workers.Go(func() error { return about("copy", item.key, copyOne(item, progress)) })
	}
	return workers.Wait()
}
