package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/load"
	"github.com/remotedram/remotedram/internal/transport/ucx"
)

func newDemo() *cobra.Command {
	return &cobra.Command{
		Use:   "demo",
		Short: "Start a node, try and time every path to it, and stop it",
		Args:  cobra.NoArgs,
		RunE:  action(func(ctx context.Context, _ []string) error { return demo(ctx) }),
	}
}

func demo(ctx context.Context) (err error) {
	program, err := os.Executable()
	if err != nil {
		return err
	}
	data, err := os.ReadFile(program)
	if err != nil {
		return err
	}
	node := exec.Command(program, "serve", "--listen", "127.0.0.1:0", "--memory", "256MiB")
	node.Stderr = os.Stderr
	// The node must not outlive a demo that is killed.
	node.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM}
	output, err := node.StdoutPipe()
	if err != nil {
		return err
	}
	if err := node.Start(); err != nil {
		return err
	}
	defer func() {
		_ = node.Process.Signal(syscall.SIGTERM)
		if err = errors.Join(err, node.Wait()); err == nil {
			fmt.Println("\nStopped the node.")
		}
	}()
	line, _ := bufio.NewReader(output).ReadString('\n')
	address, ready := strings.CutPrefix(strings.TrimSpace(line), "ready ")
	if !ready {
		return errors.New("the node did not start")
	}
	fmt.Printf("Started a node with 256 MiB on %s, as process %d.\n", address, node.Process.Pid)
	for _, path := range []string{"shm", "ucx", "grpc"} {
		if path == "ucx" && !ucx.Built {
			fmt.Printf("\nucx: skipped, since %v\n", ucx.ErrNotBuilt)
			continue
		}
		conn := connection{addresses: address, transport: path}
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
	for _, w := range []load.Workload{{Size: 100, WorkingSet: 1 << 20}, {Size: 8 << 20, WorkingSet: 128 << 20}} {
		w.Workers, w.Duration = 1, 500*time.Millisecond
		if err := bench(ctx, store, w, []int64{int64(w.Size)}, false); err != nil {
			return err
		}
	}
	return nil
}
