package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/cli/load"
	"github.com/remotedram/remotedram/internal/transport/ucx"
)

func newDemo() *cobra.Command {
	return &cobra.Command{
		Use:   "demo",
		Short: "Time every path to a node, then kill one node of three under load",
		Args:  cobra.NoArgs,
		RunE: action(func(ctx context.Context, _ []string) error {
			ctx = auth.With(ctx, auth.Anonymous) // its nodes are its own
			if err := demoPaths(ctx); err != nil {
				return err
			}
			return demoCluster(ctx)
		}),
	}
}

func demoPaths(ctx context.Context) error {
	program, err := os.Executable()
	if err != nil {
		return err
	}
	data, err := os.ReadFile(program)
	if err != nil {
		return err
	}
	node, err := startChild("--memory=256MiB")
	if err != nil {
		return err
	}
	defer node.kill()
	fmt.Printf("Started a node with 256 MiB on %s, as process %d.\n", node.address, node.pid)
	for _, path := range []string{"shm", "ucx", "grpc"} {
		if path == "ucx" && !ucx.Built {
			fmt.Printf("\nucx: skipped, since %v\n", ucx.ErrNotBuilt)
			continue
		}
		conn := connection{addresses: node.address, transport: path}
		if err := conn.with(ctx, func(ctx context.Context, store *client.Client) error { return demoPath(ctx, store, data) }); err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
	}
	return nil
}

func demoPath(ctx context.Context, store *client.Client, data []byte) error {
	const key = "demo/rdram"
	fmt.Printf("\n%v\n", store.Path())
	if _, err := store.Put(ctx, key, data); err != nil {
		return err
	}
	back, _, err := store.Get(ctx, key)
	if err != nil {
		return err
	}
	if !bytes.Equal(back, data) {
		return errors.New("the value came back with wrong bytes")
	}
	fmt.Printf("  Put this program (%s) and got it back: every byte matches.\n", humanize.IBytes(uint64(len(data))))
	if err := store.Delete(ctx, key); err != nil {
		return err
	}
	printResultHeader()
	for _, w := range []load.Plan{{Size: 100, WorkingSet: 1 << 20}, {Size: 8 << 20, WorkingSet: 128 << 20}} {
		w.Ops, w.Workers, w.Batch, w.MaxKeys, w.Duration = []string{load.Put, load.Get}, 1, 1, 100_000, 500*time.Millisecond
		if err := bench(ctx, store, w, []int64{int64(w.Size)}, false); err != nil {
			return err
		}
	}
	return nil
}
