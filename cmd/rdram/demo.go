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
	"golang.org/x/sync/errgroup"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/cli/load"
	"github.com/remotedram/remotedram/internal/transport/ucx"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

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

// demoCluster is the second half of the demo. It starts three nodes, kills one while writers are busy, waits until the
// other two have every replica again, and checks that no acknowledged write was lost.
func demoCluster(ctx context.Context) error {
	var nodes []*child
	var addresses []string
	for range 3 {
		flags := []string{"--memory=128MiB", "--bootstrap-expect=3", "--replicas=2", "--handover-timeout=0"}
		if len(nodes) > 0 {
			flags = append(flags, "--join="+addresses[0])
		}
		node, err := startChild(flags...)
		if err != nil {
			return err
		}
		defer node.kill()
		nodes = append(nodes, node)
		addresses = append(addresses, node.address)
	}
	fmt.Printf("\nStarted three nodes that keep two replicas of each key.\n\n")
	conn := &connection{addresses: strings.Join(addresses, ","), transport: "auto"}
	if err := showWhen(ctx, conn, func(c *proto.ClusterStatus) bool { return c.GetHealth() == "healthy" }); err != nil {
		return err
	}
	err := conn.with(ctx, func(ctx context.Context, store *client.Client) error {
		writers := make([]demoWriter, 4)
		var group errgroup.Group
		writing, stop := context.WithCancel(ctx)
		defer stop()
		for i := range writers {
			group.Go(func() error { return writers[i].write(ctx, writing, store, i) })
		}
		time.Sleep(time.Second)
		nodes[0].kill()
		fmt.Printf("\nKilled %s with SIGKILL, while %d writers were busy.\n\n", addresses[0], len(writers))
		err := showWhen(ctx, conn, func(c *proto.ClusterStatus) bool {
			// Until the dead node is known to be down, its replicas still count.
			return c.GetHealth() == "degraded" && c.GetUnderReplicatedPartitions()+c.GetMovingPartitions() == 0 &&
				!strings.Contains(strings.Join(c.GetProblems(), ""), "does not answer")
		})
		stop()
		if err := errors.Join(err, group.Wait()); err != nil {
			return err
		}
		return checkWriters(ctx, store, writers)
	})
	if err == nil {
		fmt.Println("Stopped the nodes.")
	}
	return err
}

// showWhen polls the cluster's status for up to a minute, and prints it once ready accepts it.
func showWhen(ctx context.Context, conn *connection, ready func(*proto.ClusterStatus) bool) error {
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(100 * time.Millisecond) {
		r, err := askStatus(ctx, conn)
		switch {
		case err != nil:
			return err
		case ready(r.GetCluster()):
			return printStatus(r, false)
		case time.Now().After(deadline):
			return fmt.Errorf("the cluster is still %s: %s", r.GetCluster().GetHealth(), strings.Join(r.GetCluster().GetProblems(), "; "))
		}
	}
}

// demoWriter stores new keys, and remembers those that were acknowledged.
type demoWriter struct {
	acknowledged []kvstore.Read
	slowest      time.Duration
}

func demoValue(key string) []byte { return bytes.Repeat([]byte(key), 8) }

// write stores keys until writing ends. The puts use ctx instead, so that the last one is not cancelled halfway.
func (w *demoWriter) write(ctx, writing context.Context, store *client.Client, id int) error {
	const most = 50_000 // so that a fast machine does not fill the nodes
	for i := 0; writing.Err() == nil && i < most; i++ {
		began := time.Now()
		key := fmt.Sprintf("demo/%d/%d", id, i)
		if _, err := store.Put(ctx, key, demoValue(key), kvstore.IfAbsent()); err != nil {
			return err
		}
		w.acknowledged = append(w.acknowledged, kvstore.Read{Key: key})
		w.slowest = max(w.slowest, time.Since(began))
	}
	return nil
}

// checkWriters reads back every acknowledged write, and prints the result of the demo.
func checkWriters(ctx context.Context, store *client.Client, writers []demoWriter) error {
	var all demoWriter
	for _, w := range writers {
		all.acknowledged = append(all.acknowledged, w.acknowledged...)
		all.slowest = max(all.slowest, w.slowest)
	}
	if err := store.GetBatch(ctx, all.acknowledged); err != nil {
		return fmt.Errorf("read an acknowledged write: %w", err)
	}
	for _, r := range all.acknowledged {
		if !bytes.Equal(r.Value, demoValue(r.Key)) {
			return fmt.Errorf("%s came back with wrong bytes", r.Key)
		}
	}
	_, err := fmt.Printf("\nNothing was lost: all %d acknowledged writes read back intact.\nNo write failed, and the longest wait was %.1f s.\n",
		len(all.acknowledged), all.slowest.Seconds())
	return err
}

// child is a node that the demo runs as a child process. kill ends it and waits for it, and may be called repeatedly.
type child struct {
	address string
	pid     int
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
	return &child{address, node.Process.Pid, kill}, nil
}
