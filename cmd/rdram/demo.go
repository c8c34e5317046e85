package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/cli/load"
	"github.com/remotedram/remotedram/internal/transport/ucx"
)

// newDemo returns `rdram demo`. It takes no connection flags: it starts its own nodes on loopback, as child processes,
// and ends them before it returns.
func newDemo() *cobra.Command {
	return &cobra.Command{
		Use:   "demo",
		Short: "Time every path to a node, then kill one node of three under load",
		Args:  cobra.NoArgs,
		RunE: action(func(ctx context.Context, _ []string) error {
			ctx = auth.With(ctx, auth.Anonymous) // the demo's nodes must not be sent the user's credentials
			if err := demoPaths(ctx); err != nil {
				return err
			}
			return demoCluster(ctx)
		}),
	}
}

// demoPaths is the first half of the demo. It starts one node, and runs demoPath over each transport.
func demoPaths(ctx context.Context) error {
	node, err := startChild("--memory=256MiB")
	if err != nil {
		return err
	}
	defer node.kill()
	data, err := os.ReadFile(node.Path) // this program is the demo's sample value
	if err != nil {
		return err
	}
	fmt.Printf("Started a node with 256 MiB on %s, as process %d.\n", node.address, node.Process.Pid)
	for _, path := range []string{"shm", "tcp", "ucx", "grpc"} {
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

// demoPath puts data and gets it back, and then times small and large values.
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
	for _, options := range []load.Options{{Size: 100, WorkingSet: 1 << 20}, {Size: 8 << 20, WorkingSet: 128 << 20}} {
		options.Ops = []string{load.Put, load.Get}
		options.Workers, options.Batch, options.MaxKeys, options.Duration = 1, 1, 100_000, 500*time.Millisecond
		if err := bench(ctx, store, options, []int64{int64(options.Size)}, false); err != nil {
			return err
		}
	}
	return nil
}

// child is a node that the demo runs as a child process. kill ends it and waits for it, and may be called repeatedly.
type child struct {
	*exec.Cmd
	address string
	kill    func()
}

// startChild runs `rdram serve` on a free loopback port with these extra flags, and waits until it is ready.
func startChild(flags ...string) (*child, error) {
	program, err := os.Executable()
	if err != nil {
		return nil, err
	}
	// The pipe to the node's standard input closes when this process ends, even by SIGKILL, and the node then stops.
	node := exec.Command(program, append([]string{"serve", "--listen=127.0.0.1:0", "--until-input-ends"}, flags...)...)
	node.Stderr = os.Stderr
	// The user's settings could make the node join their real cluster, or write into its data folder.
	node.Env = slices.DeleteFunc(os.Environ(), func(entry string) bool { return strings.HasPrefix(entry, "RDRAM_") })
	_, inputErr := node.StdinPipe()
	output, outputErr := node.StdoutPipe()
	if err := errors.Join(inputErr, outputErr); err != nil {
		return nil, err
	}
	if err := node.Start(); err != nil {
		return nil, err
	}
	kill := sync.OnceFunc(func() {
		_ = node.Process.Kill()
		_ = node.Wait()
	})
	line, _ := bufio.NewReader(output).ReadString('\n')
	address, ready := strings.CutPrefix(strings.TrimSpace(line), "ready ")
	if !ready {
		kill()
		return nil, errors.New("the node did not start")
	}
	return &child{node, address, kill}, nil
}
