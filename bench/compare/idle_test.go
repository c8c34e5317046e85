package compare

import (
	"context"
	"fmt"
	"io"
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/cli/load"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/proto"
)

const (
	idleClients = 500
	// A session becomes idle at its first renewal after half its timeout without a call. This timeout is a node's default.
	sessionTimeout, idleTime = 10 * time.Second, 7 * time.Second
)

// holdIdleClients takes a node's address, the transport, and the number of clients.
func holdIdleClients(args []string) error {
	count, err := strconv.Atoi(args[2])
	if err != nil {
		return err
	}
	for range count {
		c, err := client.Dial(context.Background(), args[0], client.WithTransport(args[1]), client.WithDevices("none"))
		if err == nil {
			_, err = c.Put(context.Background(), "idle", nil)
		}
		if err != nil {
			return err
		}
	}
	fmt.Println("ready")
	_, err = io.Copy(io.Discard, os.Stdin)
	return err
}

// The idle clients share a process on the same machine, so their own work counts too. Gets and puts are in one row, so
// that they share the wait for the clients to become idle.
func BenchmarkIdle(b *testing.B) {
	for _, path := range []testutil.Path{testutil.Shm, testutil.TCP} {
		b.Run(path.Transport, func(b *testing.B) {
			node, set := serve(b, "--session-timeout="+sessionTimeout.String()), load.NewSet(keyPrefix, keysOf(smallSize), smallSize)
			fill(b, node, set, smallSize)
			var crowd *testutil.Process
			var sessionsAlone uint32
			gather := func() {
				if crowd == nil {
					sessionsAlone = testutil.Status(b, node.address).GetSessions()
					crowd = startHelper(b, "idle-clients", node.address, path.Transport, strconv.Itoa(scaled(idleClients))).Process
					time.Sleep(time.Duration(scaled(int(idleTime))))
				}
			}
			disperse := func() {
				if crowd != nil {
					crowd.Kill()
					crowd = nil
					testutil.AwaitStatus(b, node.address, func(s *proto.NodeStatus) bool { return s.GetSessions() <= sessionsAlone })
				}
			}
			var alone, crowded []contestant
			for _, op := range []string{load.Get, load.Put} {
				c := ours(site{}, path).contest(b, node, set, single(op, smallSize))
				c.name, c.before = op+" alone", disperse
				alone = append(alone, c)
				c.name, c.before = op+" crowded", gather
				crowded = append(crowded, c)
			}
			race(b, single("", smallSize), 2*roundTime, append(alone, crowded...)...)
			verify(b, node, set, smallSize)
		})
	}
}
