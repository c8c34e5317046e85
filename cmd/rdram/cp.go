package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/protocol/zarrkey"
)

const maxJobs = 256

// otherURL matches a URL such as s3://bucket, which must not be taken for a local path.
var otherURL = regexp.MustCompile(`^\w+://`)

// copier is one run of `rdram cp`. In either direction it first lists and checks all items, and only then copies them,
// so most mistakes stop it before anything has changed. cp_in.go and cp_out.go have the two directions, and
// cp_arrays.go has the checks and the order that protect Zarr arrays.
type copier struct {
	store     *client.Client
	recursive bool
	allowLoss bool
	jobs      int
}

// copyItem is one file and its key. When a folder is copied out, path is relative to the target folder.
type copyItem struct {
	path, key string
	size      int64
	// requireNonEvictable is set for a part of a Zarr array, unless --allow-loss was given.
	requireNonEvictable bool
}

// newCp returns `rdram cp`. The direction follows from which of the two arguments is a URL.
func newCp() *cobra.Command {
	var c copier
	command := &cobra.Command{
		Use:   "cp [-r] SOURCE TARGET",
		Short: "Copy a file or a folder into the store, or out of it",
		Long: "Copy a file or a folder into the store, or out of it. One side is rdram://HOST:PORT/PATH, or\n" +
			"rdram:///PATH for the node of --addr. With -r, what is inside SOURCE goes inside TARGET.\n" +
			"Each file or key is replaced in one step, and nothing else is deleted. A Zarr array is refused if\n" +
			"chunks of an older array in the target would be read as part of it.",
		Example: "  rdram cp -r scan.zarr rdram://node1:7400/scan.zarr\n  rdram cp -r rdram:///scan.zarr copy.zarr",
		Args:    cobra.ExactArgs(2),
	}
	conn := connectionFlags(command)
	command.Flags().BoolVarP(&c.recursive, "recursive", "r", false, "copy a folder")
	command.Flags().BoolVar(&c.allowLoss, "allow-loss", false, "copy a Zarr array even if its policy evicts or expires keys")
	command.Flags().IntVarP(&c.jobs, "jobs", "j", 8, "files to copy at once")
	command.RunE = action(func(ctx context.Context, args []string) error {
		// A URL as the source means a copy out of the store, and a URL as the target a copy into it.
		source, out := conn.followURL(args[0])
		target, in := conn.followURL(args[1])
		key, local, run := target, source, c.copyIn
		if out {
			key, local, run = source, target, c.copyOut
		}
		switch {
		case in == out || local == "" || otherURL.MatchString(local):
			return usageError{errors.New("one side must be a path, and the other rdram://HOST:PORT/PATH or rdram:///PATH")}
		case c.jobs < 1 || c.jobs > maxJobs:
			return usageError{fmt.Errorf("%d jobs is not between 1 and %d", c.jobs, maxJobs)}
		}
		if in && key != "" && !isPathInside(strings.TrimSuffix(key, "/")) {
			return usageError{fmt.Errorf("%s has a part that is empty, . or .., so it could not be copied back", quote(key))}
		}
		if c.recursive {
			key = zarrkey.Folder(key)
		}
		return conn.with(ctx, func(ctx context.Context, store *client.Client) error {
			c.store = store
			return run(ctx, local, key)
		})
	})
	return command
}

// copyStages copies one stage after another, and up to c.jobs items of a stage at once. After a failure it starts no
// more items, but lets the running ones finish.
func (c *copier) copyStages(ctx context.Context, copyOne func(item copyItem, progress io.Writer) error, stages ...[]copyItem) error {
	var total int64
	for _, item := range slices.Concat(stages...) {
		total += item.size
	}
	progress, finish := newProgress(total, true)
	defer finish()
	work := func(item copyItem) error { return about("copy", item.key, copyOne(item, progress)) }
	for _, items := range stages {
		if err := parallel.Limited(ctx, c.jobs, slices.Values(items), work); err != nil {
			return err
		}
	}
	return nil
}
