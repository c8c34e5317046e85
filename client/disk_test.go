package client_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"sync"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/kvstore/kvstoretest"
	"github.com/remotedram/remotedram/proto"
	"github.com/remotedram/remotedram/server"
)

func TestConformanceWithADataFolder(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		node := path.Start(t, server.Config{Memory: 32 << 20, DataDir: t.TempDir(), Disk: 48 << 20})
		kvstoretest.Run(t, path.Dial(t, node.Addr()))
		testutil.AwaitStatus(t, node.Addr(), testutil.NothingHeld)
	}, testutil.SomeOf([]testutil.Path{testutil.Shm, testutil.GRPC}, testutil.Shm)...)
}

func TestEveryKindOfReadReachesColdValues(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		const size, count = 500_000, 85
		node := path.Start(t, server.Config{Memory: 4 << 20, DataDir: t.TempDir(), Durability: "none"})
		c, ctx := path.Dial(t, node.Addr()), t.Context()
		name, whole := func(i int) string { return fmt.Sprintf("%02d", i) }, func(i int) []byte { return pattern.New(uint64(i+1), size) }
		writes, reads := make([]kvstore.Write, count), make([]kvstore.Read, count)
		for i := range writes {
			writes[i], reads[i] = kvstore.Write{Key: name(i), Value: whole(i), Options: []kvstore.WriteOption{kvstore.Meta([]byte("m"))}}, kvstore.Read{Key: name(i)}
		}
		must(t, c.PutBatch(ctx, writes))
		same := func(got []byte, i, offset int) {
			t.Helper()
			if len(got) == 0 || !bytes.Equal(got, whole(i)[offset:][:len(got)]) {
				t.Fatalf("%d bytes at %d of value %d are wrong", len(got), offset, i)
			}
		}

		short, info, err := c.Get(ctx, name(0), kvstore.Range(300_001, 100))
		must(t, err)
		same(short, 0, 300_001)
		long, _, err := c.Get(ctx, name(1), kvstore.Suffix(70_000))
		must(t, err)
		same(long, 1, size-70_000)
		parts := []kvstore.Part{{Offset: 490_000, Buf: make([]byte, 9)}, {Offset: 1000, Buf: make([]byte, 40_000)}}
		_, err = c.GetParts(ctx, name(2), parts)
		must(t, err)
		same(parts[0].Buf, 2, 490_000)
		same(parts[1].Buf, 2, 1000)
		view, _, err := c.View(ctx, name(3), kvstore.Range(99_999, 50))
		must(t, err)
		same(view.Bytes(), 3, 99_999)
		view.Release()
		reader, _, err := c.NewReader(ctx, name(4), kvstore.From(size-1000))
		must(t, err)
		streamed, err := io.ReadAll(reader)
		must(t, err)
		must(t, reader.Close())
		same(streamed, 4, size-1000)
		_, _, err = c.GetInto(ctx, name(5), make([]byte, 10))
		wantError(t, err, io.ErrShortBuffer)
		_, _, err = c.Get(ctx, name(5), kvstore.IfNoneMatch(writes[5].Generation))
		wantError(t, err, kvstore.ErrConflict)
		_, err = c.Put(ctx, name(5), nil, kvstore.IfAbsent())
		wantError(t, err, kvstore.ErrConflict)
		page, err := c.List(ctx, kvstore.Query{})
		must(t, err)
		disk := testutil.Status(t, node.Addr()).GetDisk()
		if info.Generation != writes[0].Generation || string(info.Meta) != "m" || len(page.Entries) != count || disk.GetLoadedBytes() == 0 || disk.GetLoadedBytes() > 300_000 {
			t.Fatalf("the first value is %+v, %d keys are listed, and the disk is %v", info, len(page.Entries), disk)
		}

		// Each of these batches is ten times the memory.
		var readers sync.WaitGroup
		for range 2 {
			batch, c := append([]kvstore.Read(nil), reads...), path.Dial(t, node.Addr())
			readers.Go(func() {
				_ = c.GetBatch(ctx, batch)
				for i, r := range batch {
					if r.Err != nil || pattern.Identify(r.Value) != uint64(i+1) || r.Info.Generation != writes[i].Generation {
						t.Errorf("value %d is write %d: %v", i, pattern.Identify(r.Value), r.Err)
					}
				}
			})
		}
		readers.Wait()
		must(t, c.DeleteRange(ctx, "", ""))
		testutil.AwaitStatus(t, node.Addr(), func(s *proto.NodeStatus) bool { return s.GetKeys()+s.GetPool().GetUsedBytes() == 0 })
	})
}

// A call that is given up on while its value is loaded must not leave that pinned.
func TestAbandonedColdReadsLeaveNothingPinned(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		node := path.Start(t, server.Config{Memory: 4 << 20, DataDir: t.TempDir()})
		c := path.Dial(t, node.Addr())
		for i := range 12 {
			put(t, c, fmt.Sprint(i), 1, 1<<20)
		}
		for i := range 100 {
			ctx, cancel := context.WithTimeout(t.Context(), time.Duration(i)*10*time.Microsecond)
			_, _, _ = c.Get(ctx, fmt.Sprint(i%12))
			cancel()
		}
		testutil.AwaitStatus(t, node.Addr(), testutil.NothingHeld)
	}, testutil.Shm, testutil.GRPC)
}
