package bench

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/proto"
)

const largeSize, largeCount = 8 << 20, 256

// timed runs work for each large value, on one goroutine per buffer, and returns how long that took.
func timed(b *testing.B, buffers [][]byte, work func(i int, buffer []byte) error) time.Duration {
	b.Helper()
	var next atomic.Int64
	var group errgroup.Group
	start := time.Now()
	for _, buffer := range buffers {
		group.Go(func() (err error) {
			for i := next.Add(1) - 1; i < largeCount && err == nil; i = next.Add(1) - 1 {
				err = work(int(i), buffer)
			}
			return err
		})
	}
	must(b, group.Wait())
	return time.Since(start)
}

// plainFiles times writing and syncing each value as a file, and reading those past the page cache.
func plainFiles(b *testing.B, buffers [][]byte) (writing, reading time.Duration) {
	dir := b.TempDir()
	defer os.RemoveAll(dir)
	writing = timed(b, buffers, func(i int, buffer []byte) error {
		f, err := os.Create(filepath.Join(dir, key(i)))
		if err != nil {
			return err
		}
		_, err = f.Write(buffer)
		return errors.Join(err, f.Sync(), unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED), f.Close())
	})
	return writing, timed(b, buffers, func(i int, buffer []byte) error {
		f, err := os.Open(filepath.Join(dir, key(i)))
		if err != nil {
			return err
		}
		_, err = f.ReadAt(buffer, 0)
		return errors.Join(err, unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED), f.Close())
	})
}

// 2 GiB go through a node of 256 MiB. Plain files take turns with it, and count with the better of one goroutine and eight.
func BenchmarkSpillAndLoadBesidePlainFiles(b *testing.B) {
	buffers := make([][]byte, 8)
	for i := range buffers {
		buffers[i] = make([]byte, largeSize)
		_, _ = rand.NewChaCha8([32]byte{byte(i)}).Read(buffers[i])
	}
	for _, durability := range []string{"none", "async", "sync"} {
		b.Run(durability, func(b *testing.B) {
			var writing, reading, spilling, loading time.Duration
			var spilled, loaded uint64
			const rounds = 3
			for range rounds {
				oneWriting, oneReading := plainFiles(b, buffers[:1])
				manyWriting, manyReading := plainFiles(b, buffers)
				writing += min(oneWriting, manyWriting)
				reading += min(oneReading, manyReading)

				dir := b.TempDir()
				node := testutil.Shm.Serve(b, "--memory=256MiB", "--data-dir", dir, "--durability", durability)
				c, start := testutil.Shm.Dial(b, node.Addr), time.Now()
				timed(b, buffers, func(i int, buffer []byte) error {
					_, err := c.Put(b.Context(), key(i), buffer)
					return err
				})
				must(b, c.Flush(b.Context()))
				spilling += time.Since(start)
				files, err := filepath.Glob(filepath.Join(dir, "values", "*", "*"))
				must(b, err)
				spilled += uint64(len(files)) * largeSize
				// With durability none, the first loads would spill the rest.
				for i := range 64 {
					_, _, err := c.GetInto(b.Context(), key(largeCount-1-i), buffers[0])
					must(b, err)
				}
				before := testutil.Status(b, node.Addr).GetDisk().GetLoadedBytes()
				loading += timed(b, buffers, func(i int, buffer []byte) error {
					_, _, err := c.GetInto(b.Context(), key(i), buffer)
					return err
				})
				loaded += testutil.Status(b, node.Addr).GetDisk().GetLoadedBytes() - before
				node.Kill()
				must(b, os.RemoveAll(dir))
			}
			compare := func(name string, bytes uint64, ours, plain time.Duration) {
				rate, plainRate := float64(bytes>>20)/ours.Seconds(), float64(rounds*largeCount*largeSize>>20)/plain.Seconds()
				b.ReportMetric(rate, name+"-MiB/s")
				b.ReportMetric(100*rate/plainRate, name+"-%-of-files")
			}
			compare("spill", spilled, spilling, writing)
			compare("load", loaded, loading, reading)
			b.ReportMetric(0, "ns/op")
		})
	}
}

// This compares gets with and without reports of use, by switching one node's policy back and forth. With few keys,
// every key soon reaches the highest hit count, and reports stop. With many keys none does, so the client reports as
// much as it is allowed to.
func BenchmarkTouchReports(b *testing.B) {
	for _, count := range []int{10_000, 4_000_000} {
		b.Run(fmt.Sprint(count, "-keys"), func(b *testing.B) {
			node := testutil.Shm.Serve(b, "--memory=1GiB")
			fill(b, testutil.Shm.Dial(b, node.Addr), 0, count, 100)
			keys, dst := make([]string, count), make([]byte, 100)
			for i, number := range rand.Perm(count) {
				keys[i] = key(number)
			}
			spent, next := map[string]time.Duration{}, 0
			for round := range 48 {
				mode := []string{"store", "cache", "cache", "store"}[round%4]
				testutil.SetPolicy(b, node.Addr, &proto.PolicyChange{Mode: &mode})
				c := testutil.Shm.Dial(b, node.Addr)
				// A new client first has to fault the node's pages in.
				for _, timing := range []bool{false, true} {
					start := time.Now()
					for range 400_000 {
						if _, _, err := c.GetInto(b.Context(), keys[next], dst); err != nil {
							b.Fatal(err)
						}
						next = (next + 1) % count
					}
					if timing {
						spent[mode] += time.Since(start)
					}
				}
				must(b, c.Close())
			}
			b.ReportMetric(float64(spent["store"])/24/400_000, "ns/op")
			b.ReportMetric(100*(1-spent["store"].Seconds()/spent["cache"].Seconds()), "%-lost")
		})
	}
}
