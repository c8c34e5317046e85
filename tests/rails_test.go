package tests

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// setSim changes the provider's settings, such as "DELAY=0", for the nodes and clients that start from now on.
func setSim(t *testing.T, settings ...string) {
	t.Helper()
	for _, setting := range settings {
		name, value, _ := strings.Cut(setting, "=")
		t.Setenv("UCX_SIM_"+name, value)
	}
}

const noFailingRail = "FAIL_DEVICE=-1"

// onSim runs a test of a fault that only the provider sim can make. No rail fails unless the test says so.
func onSim(t *testing.T, test func(*testing.T, testutil.Path)) {
	t.Helper()
	if !testutil.OnSim() {
		t.Skip("this test runs in `make test-sim`")
	}
	setSim(t, noFailingRail)
	test(t, testutil.RDMA)
}

// carried returns how much each NIC has carried so far. A real device counts its own packets, and for sim the client counts bytes.
func carried(t *testing.T, c *client.Client) (amounts []uint64) {
	t.Helper()
	for _, nic := range c.NICs() {
		amount := nic.MovedBytes
		if !testutil.OnSim() {
			text, err := os.ReadFile("/sys/class/infiniband/" + strings.Replace(nic.Name, ":", "/ports/", 1) + "/hw_counters/sent_pkts")
			must(t, err)
			amount, err = strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64)
			must(t, err)
		}
		amounts = append(amounts, amount)
	}
	return amounts
}

// wantSpread checks that during work each NIC carries four fifths of an equal share, which is 40% for each of two.
func wantSpread(t *testing.T, c *client.Client, what string, work func() error) {
	t.Helper()
	before := carried(t, c)
	must(t, work())
	amounts := carried(t, c)
	var total uint64
	for i := range amounts {
		amounts[i] -= before[i]
		total += amounts[i]
	}
	t.Logf("%s: the NICs carried %v", what, amounts)
	for _, amount := range amounts {
		if amount == 0 || 5*amount*uint64(len(amounts)) < 4*total {
			t.Errorf("%s: a NIC carried %d of %d", what, amount, total)
		}
	}
}

func TestLargeTransfersAndBatchesUseEveryNIC(t *testing.T) {
	const count, size = 64, 256 << 10
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		setSim(t, noFailingRail, "DELAY=0")
		node := path.Serve(t, "--memory=64MiB")
		c, ctx := path.Dial(t, node.Addr), t.Context()
		if nics := c.NICs(); len(nics) != strings.Count(path.Devices, ",")+1 {
			t.Fatalf("the client uses %v of %s", nics, path.Devices)
		}
		buffer, err := c.Alloc(count * size)
		must(t, err)
		defer buffer.Free()
		all := buffer.Bytes()
		writes, reads := make([]kvstore.Write, count), make([]kvstore.Read, count)
		for i := range count {
			part := all[i*size:][:size]
			copy(part, pattern.New(uint64(i+1), size))
			writes[i], reads[i] = kvstore.Write{Key: key(i), Value: part}, kvstore.Read{Key: key(i), Dst: part}
		}
		wantSpread(t, c, "a batch of puts", func() error { return c.PutBatch(ctx, writes) })
		wantSpread(t, c, "a large put", func() error { _, err := c.Put(ctx, "large", all); return err })
		wantParts := func() {
			for i := range count {
				if got := pattern.Identify(reads[i].Dst); got != uint64(i+1) {
					t.Fatalf("part %d is of write %d", i, got)
				}
			}
		}
		clear(all)
		wantSpread(t, c, "a batch of gets", func() error { return c.GetBatch(ctx, reads) })
		wantParts()
		clear(all)
		wantSpread(t, c, "a large get", func() error { _, _, err := c.GetInto(ctx, "large", all); return err })
		wantParts()

		if log := node.Log(); strings.Contains(log, "invalid configuration") {
			t.Errorf("UCX does not use some of its settings: %s", log)
		}
		status, err := output(t, "status", "--addr", node.Addr, "--transport=ucx", "--devices", path.Devices)
		must(t, err)
		for _, nic := range testutil.Status(t, node.Addr).GetNics() {
			if nic.GetLockedBytes() < 64<<20 || nic.GetMovedBytes() == 0 || strings.Count(status, "   "+nic.GetName()) != 2 {
				t.Errorf("the node has %v, and the status should show it for both ends:\n%s", nic, status)
			}
		}
	}, testutil.RDMA)
}

// chain puts and gets values of all sizes under one key. Each put is conditional on the one before, so it fails if it is run twice.
func chain(ctx context.Context, c *client.Client, key string, steps int) error {
	condition := kvstore.IfAbsent()
	for step := range steps {
		id := uint64(step + 1)
		generation, err := c.Put(ctx, key, pattern.New(id, 100<<(step%15)), condition)
		if err != nil {
			return err
		}
		value, _, err := c.Get(ctx, key)
		if got := pattern.Identify(value); err != nil || got != id {
			return fmt.Errorf("%s holds write %d, want %d: %w", key, got, id, err)
		}
		condition = kvstore.IfGeneration(generation)
	}
	return nil
}

func TestAFailingRailLosesNoCallAndNoSession(t *testing.T) {
	onSim(t, func(t *testing.T, path testutil.Path) {
		seed := testutil.Seed(t)
		// The messages of a session take a random rail, so some rounds hit that one.
		for round := range uint64(testutil.Repeats(8, 64)) {
			setSim(t, fmt.Sprint("SEED=", (seed+round)%1e9), "FAIL_AFTER=24")
			atNode, atClient := noFailingRail, fmt.Sprint("FAIL_DEVICE=", round/2%4)
			if round%2 == 1 {
				atNode, atClient = atClient, atNode
			}
			setSim(t, atNode)
			node := path.Serve(t, "--memory=64MiB", "--partitions=16")
			setSim(t, atClient)
			c := path.Dial(t, node.Addr)
			// A reservation lasts only as long as its session.
			witness, err := c.Reserve(t.Context(), "witness", 1<<20)
			must(t, err)
			var chains errgroup.Group
			for i := range 4 {
				chains.Go(func() error { return chain(t.Context(), c, key(i), 45) })
			}
			must(t, chains.Wait())
			must(t, witness.Fill(t.Context(), pattern.New(7, 1<<20), 0))
			_, err = witness.Commit(t.Context())
			must(t, err)
			wantValue(t, c, "witness", 7)
			for i, nic := range c.NICs() {
				if failed := uint64(i) == round/2%4; failed != (nic.Failures == 1) {
					t.Errorf("in round %d, the client has %v", round, nic)
				}
			}
			must(t, c.Close())
			node.Kill()
		}
	})
}

// This runs in the virtual machine alone, whose network is the test's to change.
func TestAPortThatGoesDownLosesNoCallAndNoSession(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		testutil.SkipOnSim(t, "it has no ports")
		if path.Devices != "rxe0,rxe1" {
			t.Skip("this test needs both devices")
		}
		setPort := func(state string) { must(t, exec.Command("ip", "link", "set", "fabric1", state).Run()) }
		c := path.Dial(t, path.Serve(t).Addr)
		witness, err := c.Reserve(t.Context(), "witness", 0)
		must(t, err)
		// However long the port takes to go down, calls are under way then, and a whole chain follows.
		var isDown atomic.Bool
		var chains errgroup.Group
		for i := range 2 {
			chains.Go(func() (err error) {
				for isLast := false; !isLast && err == nil; {
					isLast = isDown.Load()
					err = errors.Join(chain(t.Context(), c, key(i), 15), c.Delete(t.Context(), key(i)))
				}
				return err
			})
		}
		testutil.Await(t, "transfers on the second port", func() bool { return c.NICs()[1].MovedBytes > 100_000 })
		setPort("down")
		defer setPort("up")
		isDown.Store(true)
		must(t, chains.Wait())
		_, err = witness.Commit(t.Context())
		must(t, err)
		if nics := c.NICs(); nics[0].Failures != 0 || nics[1].Failures != 1 {
			t.Errorf("the client has %v", nics)
		}
	}, testutil.RDMA)
}

// Here a NIC would take an hour to report that its link is dead.
func TestCallsLeaveARailThatHasGoneSilent(t *testing.T) {
	onSim(t, func(t *testing.T, path testutil.Path) {
		devices := client.WithDevices("sim0", "sim1")
		// The messages of a session take a random rail, so about half of the rounds start on the one that fails.
		for round := range 8 {
			setSim(t, noFailingRail, "TIMEOUT=3600s", "FAIL_AFTER=40")
			node := path.Serve(t, "--devices=sim0,sim1", "--partitions=16")
			setSim(t, fmt.Sprint("FAIL_DEVICE=", round%2))
			c, err := client.Dial(t.Context(), node.Addr, client.WithTransport("ucx"), devices)
			must(t, err)
			ctx, cancel := context.WithTimeout(t.Context(), testutil.Patience)
			witness, err := c.Reserve(ctx, "witness", 0)
			must(t, err)
			for i := range 100 {
				_, err := c.Put(ctx, key(i), pattern.New(1, 100), kvstore.IfAbsent())
				must(t, err)
			}
			// A read on that rail can only be cancelled, which must cost no more than the rail.
			for i := range 100 {
				limited, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
				if _, _, err := c.Get(limited, key(i)); err != nil {
					wantError(t, err, context.DeadlineExceeded)
				}
				cancel()
			}
			_, err = witness.Commit(ctx)
			must(t, err)
			cancel()
			must(t, c.Close())
			node.Kill()
		}
	})
}

// On EFA a failed read costs its whole worker, which other sessions may share.
func TestAFailingRailOfAPolledNICLosesNoCall(t *testing.T) {
	onSim(t, func(t *testing.T, path testutil.Path) {
		setSim(t, "EVENTS=n", "FAIL_DEVICE=1", "FAIL_AFTER=60")
		node := path.Serve(t, "--memory=64MiB")
		var chains errgroup.Group
		for i := range 6 {
			c := path.Dial(t, node.Addr)
			chains.Go(func() error { return chain(t.Context(), c, key(i), 45) })
		}
		must(t, chains.Wait())
		if nic := testutil.Status(t, node.Addr).GetNics()[1]; nic.GetFailures() == 0 {
			t.Errorf("the node has %v", nic)
		}
	})
}

// wrongAfterPuts returns how many of some large puts another client finds with wrong bytes, as soon as each has returned.
// Nothing is overwritten, so that bytes that land late cannot damage the node itself.
func wrongAfterPuts(t *testing.T, path testutil.Path, node testutil.Node) (wrong int) {
	t.Helper()
	writer, reader := path.Dial(t, node.Addr), path.Dial(t, node.Addr)
	for i := range fewerInVM(40, 5) {
		put(t, writer, key(i), uint64(i+1), 600_000)
		value, _, err := reader.Get(t.Context(), key(i))
		must(t, err)
		if pattern.Identify(value) != uint64(i+1) {
			wrong++
		}
	}
	return wrong
}

func TestAPutIsCommittedOnlyOnceItHasLanded(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		// Only the node's NICs are slow, so a commit or a get that did not wait for them would win.
		setSim(t, "DELAY=10ms", "REORDER=y")
		node := path.Serve(t)
		setSim(t, "DELAY=0")
		if wrong := wrongAfterPuts(t, path, node); wrong > 0 {
			t.Errorf("%d values were committed before they had landed", wrong)
		}
	}, testutil.RDMA)
}

// This shows that the test above can fail. Here the node's NICs report a read before its bytes have landed.
func TestAPutThatIsCommittedEarlyIsNoticed(t *testing.T) {
	onSim(t, func(t *testing.T, path testutil.Path) {
		setSim(t, "DELAY=10ms", "REORDER=y", "EARLY_COMPLETION=y")
		node := path.Serve(t)
		setSim(t, "DELAY=0", "EARLY_COMPLETION=n")
		if wrongAfterPuts(t, path, node) == 0 {
			t.Error("puts that were committed too early passed the check")
		}
	})
}

func TestACancelledPutStoresNothingThatItsBufferHoldsLater(t *testing.T) {
	const size = 2 << 20
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		c := path.Dial(t, path.Serve(t).Addr)
		buffer, err := c.Alloc(size)
		must(t, err)
		defer buffer.Free()
		start := time.Now()
		put(t, c, "k", 1, size)
		putTime, random := time.Since(start), rand.New(rand.NewPCG(testutil.Seed(t), 0))
		const later = 1 << 40
		laterBytes := pattern.New(later, size)
		for id := range uint64(fewerInVM(100, 10)) {
			copy(buffer.Bytes(), pattern.New(id+2, size))
			ctx, cancel := context.WithTimeout(t.Context(), time.Duration(random.Int64N(int64(putTime))))
			_, putErr := c.Put(ctx, "k", buffer.Bytes())
			copy(buffer.Bytes(), laterBytes)
			cancel()
			value, _, err := c.Get(t.Context(), "k")
			must(t, err)
			if got := pattern.Identify(value); got == 0 || got > id+2 || putErr == nil && got != id+2 {
				t.Fatalf("write %d gave %v, and the key holds write %d", id+2, putErr, got)
			}
		}
	}, testutil.RDMA)
}

func TestAPullThatOutlivesItsCallIsNeverCommitted(t *testing.T) {
	const size = 1 << 20
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		node := path.Serve(t)
		c := path.Dial(t, node.Addr)
		buffer, err := c.Alloc(size)
		must(t, err)
		defer buffer.Free()
		r, err := c.Reserve(t.Context(), "k", size)
		must(t, err)
		node.Freeze()
		// The pull must be sent before the deadline, even on a busy machine.
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
		defer cancel()
		wantError(t, r.Fill(ctx, buffer.Bytes(), 0), context.DeadlineExceeded)
		// The node finds the pull when it wakes, and the buffer is the caller's again.
		copy(buffer.Bytes(), pattern.New(2, size))
		node.Resume()
		testutil.AwaitStatus(t, node.Addr, testutil.NothingHeld)
		if _, err := r.Commit(t.Context()); err == nil {
			t.Error("the commit succeeded")
		}
		_, _, err = c.Get(t.Context(), "k")
		wantError(t, err, kvstore.ErrNotFound)
	}, testutil.RDMA)
}

func TestNICsThatRaiseNoEventsArePolled(t *testing.T) {
	onSim(t, func(t *testing.T, path testutil.Path) {
		setSim(t, "EVENTS=n")
		node := path.Serve(t)
		c := path.Dial(t, node.Addr)
		if !c.NICs()[0].Polled || !testutil.Status(t, node.Addr).GetNics()[0].GetPolled() {
			t.Error("the NICs are not reported as polled")
		}
		for i := range 5 {
			// Both ends stop spinning meanwhile, and would go to sleep.
			time.Sleep(50 * time.Millisecond)
			must(t, chain(t.Context(), c, key(i), 15))
		}
	})
}

func TestEmulatedReadsAreNotCalledOneSided(t *testing.T) {
	onSim(t, func(t *testing.T, path testutil.Path) {
		setSim(t, "RMA=n")
		c, err := client.Dial(t.Context(), path.Serve(t).Addr, client.WithTransport("ucx"), client.WithDevices(path.Devices))
		must(t, err)
		defer c.Close()
		if got := c.Path(); got.OneSided || !strings.HasPrefix(got.String(), "ucx (two-sided, sim/") {
			t.Errorf("the path is %v", got)
		}
		must(t, chain(t.Context(), c, "k", 15))
	})
}

func TestSessionsShareAFewWorkers(t *testing.T) {
	const first, more = 4, 12
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		setSim(t, noFailingRail)
		node := path.Serve(t)
		dial := func(count int) (clients []*client.Client) {
			for range count {
				clients = append(clients, path.Dial(t, node.Addr))
			}
			return clients
		}
		staying := dial(first)
		before := len(socketsOf(node))
		leaving := dial(more)
		// A session has its gRPC connection, and over TCP one or two more. A worker of its own would have at least six.
		if added := len(socketsOf(node)) - before; added > 3*more {
			t.Errorf("%d sessions added %d descriptors", more, added)
		}
		var chains errgroup.Group
		for i, c := range staying {
			chains.Go(func() error { return chain(t.Context(), c, key(i), 15) })
		}
		for _, c := range leaving {
			must(t, c.Close())
		}
		must(t, chains.Wait())
		testutil.AwaitStatus(t, node.Addr, func(s *proto.NodeStatus) bool { return s.GetSessions() == first })
	}, testutil.UCXOverTCP, testutil.RDMA)
}
