package tests

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/compound"
	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/disks"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/internal/testutil/seed"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// quickRestart keeps restarts short: a restarted node waits until its previous incarnation's lease has ended.
var quickRestart = []string{"--lease=400ms", "--partitions=16"}

func serveOn(t *testing.T, dir string, flags ...string) testutil.Node {
	t.Helper()
	return testutil.Shm.Serve(t, slices.Concat(quickRestart, []string{"--memory=2MiB", "--data-dir", dir}, flags)...)
}

func stop(t *testing.T, node testutil.Node) {
	t.Helper()
	node.Signal(syscall.SIGTERM)
	must(t, node.Wait())
}

// stateKeys is how many keys a state can have.
const stateKeys = 60

// state has, for each key, the id of the write that made its value, or 0 if the key is absent.
type state [stateKeys]uint64

// promise describes what a node may contain after a restart.
type promise struct {
	// The two states differ if a write was under way at the end.
	acknowledged, attempted state
	// unflushed has the keys that were written after the last flush.
	unflushed [stateKeys]bool
}

// check compares a node's keys with the promise, and returns their state. If mayLose is set, an unflushed key may be
// lost. Its read must then fail with ErrDataLost, and check deletes the key.
func (p *promise) check(t *testing.T, c *client.Client, mayLose bool) (found state) {
	t.Helper()
	for i := range found {
		value, _, err := c.Get(t.Context(), key(i))
		if errors.Is(err, kvstore.ErrDataLost) && mayLose && p.unflushed[i] {
			must(t, c.Delete(t.Context(), key(i)))
			continue
		}
		if !errors.Is(err, kvstore.ErrNotFound) {
			must(t, err)
		}
		found[i] = pattern.Identify(value)
		if found[i] != p.acknowledged[i] && found[i] != p.attempted[i] {
			t.Fatalf("%s has write %d, but %d was acknowledged", key(i), found[i], p.acknowledged[i])
		}
	}
	return found
}

// writeUntil writes and now and then flushes, until ctx ends or a write fails. start must have been flushed.
func writeUntil(ctx context.Context, c *client.Client, random *rand.Rand, start state) (p promise) {
	for p.acknowledged, p.attempted = start, start; ctx.Err() == nil; {
		i := random.IntN(stateKeys)
		p.unflushed[i] = true
		var err error
		if random.IntN(5) == 0 {
			p.attempted[i] = 0
			err = c.Delete(ctx, key(i))
		} else {
			p.attempted[i] = random.Uint64() | 1
			_, err = c.Put(ctx, key(i), pattern.New(p.attempted[i], []int{100, 5000, 200_000}[random.IntN(3)]))
		}
		if err != nil {
			break
		}
		p.acknowledged = p.attempted
		if random.IntN(50) == 0 && c.Flush(ctx) == nil {
			clear(p.unflushed[:])
		}
	}
	return p
}

func TestEachDurabilityKeepsItsPromiseThroughKills(t *testing.T) {
	for _, durability := range []string{"none", "async", "replicated", "sync"} {
		t.Run(durability, func(t *testing.T) {
			random, dir := rand.New(rand.NewPCG(testutil.Seed(t), 0)), t.TempDir()
			var promised promise
			var crashed bool
			for round := range 5*seed.Runs() + 1 {
				node := serveOn(t, dir, "--durability", durability)
				c := testutil.Shm.Dial(t, node.Addr)
				if crashed && durability == "none" {
					_, _, err := c.Get(t.Context(), key(0))
					wantError(t, err, kvstore.ErrDataLost)
					must(t, exec.Command(testutil.Program(t, "rdram"), "accept-loss", "--addr", node.Addr).Run())
					promised = promise{}
				}
				found := promised.check(t, c, crashed && durability == "async")
				must(t, c.Flush(t.Context()))

				crashed = round%5 != 1
				ctx, cancel := context.WithCancel(t.Context())
				time.AfterFunc(time.Duration(random.IntN(500))*time.Millisecond, func() {
					defer cancel()
					if crashed {
						node.Kill()
					}
				})
				promised = writeUntil(ctx, c, random, found)
				<-ctx.Done()
				if !crashed {
					stop(t, node)
				}
				must(t, c.Close())
			}
		})
	}
}

func TestAReaderKeepsItsPiecesThoughACrashLosesARenewalOfItsLease(t *testing.T) {
	const size = 100_000
	dir, ctx := t.TempDir(), t.Context()
	node := serveOn(t, dir, "--durability=async")
	c := testutil.Shm.Dial(t, node.Addr, client.WithStripesAbove(16<<10))
	_, err := c.Put(ctx, "k", pattern.New(1, size))
	must(t, err)
	reader, _, err := c.NewReader(ctx, "k")
	must(t, err)
	lease := testutil.HiddenKeys(t, c)[0]
	must(t, reader.Close())
	// The test renews the lease itself, and for longer than any restart takes.
	renewal := []compound.Write{{Key: lease.Key, Options: request.WriteOptions{Meta: lease.Info.Meta, TTL: request.MaxLeaseTime}}}
	must(t, c.Stored().Write(ctx, renewal))
	must(t, c.Delete(ctx, "k"))
	must(t, c.Flush(ctx))
	must(t, c.Stored().Write(ctx, renewal))
	node.Kill()

	c = testutil.Shm.Dial(t, serveOn(t, dir, "--durability=async").Addr)
	must(t, compound.Sweep(ctx, c.Stored(), "k"))
	if got := testutil.HiddenBytes(t, c); got != size {
		t.Fatalf("the reader's pieces have %d bytes, want %d", got, size)
	}
}

func TestALeaseThatACrashHasLostStillExpires(t *testing.T) {
	dir, ctx := t.TempDir(), t.Context()
	node := serveOn(t, dir, "--durability=async")
	c := testutil.Shm.Dial(t, node.Addr)
	key := hidden.Name{Kind: hidden.ReaderLease, ID: hidden.NewID()}.Key("k")
	renewal := []compound.Write{{Key: key, Options: request.WriteOptions{TTL: 3 * time.Second}}}
	must(t, c.Stored().Write(ctx, renewal))
	must(t, c.Flush(ctx))
	must(t, c.Stored().Write(ctx, renewal))
	node.Kill()

	c = testutil.Shm.Dial(t, serveOn(t, dir, "--durability=async").Addr)
	testutil.Await(t, "the lease to go", func() bool { return len(testutil.HiddenKeys(t, c)) == 0 })
}

func TestAFlushTellsOfWritesThatACrashHasUndone(t *testing.T) {
	dir := t.TempDir()
	node := serveOn(t, dir, "--durability=async")
	writer, idle := testutil.Shm.Dial(t, node.Addr), testutil.Shm.Dial(t, node.Addr)
	generation := put(t, writer, "flushed", 1, 100)
	must(t, writer.Flush(t.Context()))
	// With a file in the place of their folder, no large value can be saved.
	obstacle := filepath.Join(dir, "values/0")
	must(t, os.WriteFile(obstacle, nil, 0o600))
	reservation, err := writer.Reserve(t.Context(), "not flushed", 200_000)
	must(t, errors.Join(err, writer.Flush(t.Context())))
	_, err = reservation.Commit(t.Context())
	must(t, err)
	node.Kill()
	must(t, os.Remove(obstacle))

	node = serveOn(t, dir, "--durability=async", "--listen", node.Addr)
	wantError(t, writer.Flush(t.Context()), kvstore.ErrDataLost)
	_, _, err = idle.Get(t.Context(), "not flushed")
	wantError(t, err, kvstore.ErrDataLost)
	_, err = idle.Put(t.Context(), "flushed", nil, kvstore.IfGeneration(generation))
	must(t, errors.Join(err, idle.Flush(t.Context()), writer.Flush(t.Context())))
	output, err := exec.Command(testutil.Program(t, "rdram"), "flush", "--addr", node.Addr).CombinedOutput()
	if err == nil || !bytes.Contains(output, []byte("1 keys have lost their latest values: not flushed;")) {
		t.Errorf("rdram flush gave %v: %s", err, output)
	}

	put(t, writer, "not flushed", 3, 100)
	stop(t, node)
	serveOn(t, dir, "--listen", node.Addr)
	must(t, writer.Flush(t.Context()))
	wantValue(t, writer, "not flushed", 3)
}

func TestAnOpenFolderIsClosedToOtherUsers(t *testing.T) {
	dir := t.TempDir()
	must(t, os.Chmod(dir, 0o755))
	put(t, testutil.Shm.Dial(t, serveOn(t, dir).Addr), "k", 1, 300_000)
	for _, part := range []string{"", "pebble", "values"} {
		info, err := os.Stat(filepath.Join(dir, part))
		must(t, err)
		if info.Mode().Perm()&0o077 != 0 {
			t.Errorf("%s/%s has mode %v", dir, part, info.Mode())
		}
	}
}

// A frozen node answers no request, so any read that succeeds is one-sided.
func TestHitsAndMissesAreOneSidedAgainAfterARestart(t *testing.T) {
	dir := t.TempDir()
	node := serveOn(t, dir, "--lease=3s")
	put(t, testutil.Shm.Dial(t, node.Addr), "k", 1, 300_000)
	stop(t, node)
	node = serveOn(t, dir)
	c := testutil.Shm.Dial(t, node.Addr)
	testutil.Await(t, "one-sided reads", func() bool {
		time.Sleep(100 * time.Millisecond)
		node.Freeze()
		defer node.Resume()
		ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
		defer cancel()
		value, _, _ := c.Get(ctx, "k")
		_, _, err := c.Get(ctx, "missing")
		return pattern.Identify(value) == 1 && errors.Is(err, kvstore.ErrNotFound)
	})
}

func TestAFlippedBitIsAnErrorUntilTheKeyIsWrittenAgain(t *testing.T) {
	dir := t.TempDir()
	node := serveOn(t, dir)
	c := testutil.Shm.Dial(t, node.Addr)
	put(t, c, "a", 1, 100)
	put(t, c, "k", 1, 300_000)
	stop(t, node)
	path := filepath.Join(dir, "values/0/1")
	content, err := os.ReadFile(path)
	must(t, err)
	content[200_000] ^= 4
	must(t, os.WriteFile(path, content, 0o600))

	// The scrub never gets past the first key, so it is a read that finds the damage.
	node = serveOn(t, dir, "--scrub-rate=1")
	c = testutil.Shm.Dial(t, node.Addr)
	if start, _, err := c.Get(t.Context(), "k", kvstore.Range(0, 1000)); !bytes.Equal(start, pattern.New(1, 300_000)[:1000]) {
		t.Errorf("the part before the damage gave %v", err)
	}
	_, _, err = c.Get(t.Context(), "k")
	wantError(t, err, kvstore.ErrDataLost)
	testutil.AwaitCluster(t, node.Addr, func(s *proto.StatusResponse) bool { return s.GetCluster().GetHealth() == "data lost" })
	put(t, c, "k", 2, 300_000)
	wantValue(t, c, "k", 2)
	testutil.AwaitCluster(t, node.Addr, testutil.Healthy(1))
}

// The node has a file system of its own, which another program fills.
func TestAFullDiskLosesNothing(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		dir := t.TempDir()
		command := path.ServeCommand(t, "--memory=4MiB", "--data-dir", dir+"/data", "--partitions=16")
		node := testutil.Ready(testutil.Spawn(t, disks.WithOwnDisk(t, command, dir, 64<<20)))
		c := path.Dial(t, node.Addr)
		stored := 0
		fill := func() (err error) {
			for ; stored < 1000; stored++ {
				_, err = c.Put(t.Context(), key(stored), pattern.New(uint64(stored+1), 200_000))
				if err != nil {
					break
				}
			}
			return err
		}
		free := disks.Fill(t, node.PID(), dir)
		wantError(t, fill(), kvstore.ErrFull)
		for i := range stored {
			wantValue(t, c, key(i), uint64(i+1))
		}

		free()
		must(t, c.Flush(t.Context()))
		testutil.AwaitStatus(t, node.Addr, func(s *proto.NodeStatus) bool { return s.GetDisk().GetLimitBytes() > 32<<20 })
		wantError(t, fill(), kvstore.ErrFull)
		must(t, c.Flush(t.Context()))
		for i := range stored {
			wantValue(t, c, key(i), uint64(i+1))
		}
		must(t, c.DeleteRange(t.Context(), key(0), key(10)))
		put(t, c, "more", 1, 200_000)
		if stored < 150 {
			t.Errorf("the disk took only %d values", stored)
		}
		stop(t, node)
	}, testutil.Shm, testutil.GRPC)
}
