package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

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
	for deadline := time.Now().Add(time.Minute); ; {
		r, err := askStatus(ctx, conn)
		switch {
		case err != nil:
			return err
		case ready(r.GetCluster()):
			return printStatus(r, false)
		case time.Now().After(deadline):
			return fmt.Errorf("the cluster is still %s: %s", r.GetCluster().GetHealth(), strings.Join(r.GetCluster().GetProblems(), "; "))
		}
		_ = retry.Sleep(ctx, pollInterval)
	}
}

// demoWriter stores new keys, and remembers those that were acknowledged.
type demoWriter struct {
	acknowledged []kvstore.Read
	slowest      time.Duration
}

// demoValue derives a value from its key, so that the check needs to remember only the keys.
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
	return printf("\nNothing was lost: all %d acknowledged writes read back intact.\nNo write failed, and the longest wait was %.1f s.\n",
		len(all.acknowledged), all.slowest.Seconds())
}
