package client_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"reflect"
	"testing"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/server"
)

// randomWrites returns puts whose sizes lie around the limit of a short value. Most have no options.
func randomWrites(random *rand.Rand, count int) (writes []kvstore.Write) {
	options := []kvstore.WriteOption{kvstore.Meta([]byte("meta")), kvstore.TTL(time.Hour), kvstore.TTL(time.Nanosecond), kvstore.Pinned()}
	for _, number := range random.Perm(2 * count)[:count] {
		size := []int{0, 100, 100, 5000, request.MaxShortValue, request.MaxShortValue + 1}[random.IntN(6)]
		w := kvstore.Write{Key: fmt.Sprint("k", number), Value: make([]byte, size)}
		_, _ = rand.NewChaCha8([32]byte{byte(random.Uint32())}).Read(w.Value)
		if choice := random.IntN(3 * len(options)); choice < len(options) {
			w.Options = options[choice : choice+1]
		}
		writes = append(writes, w)
	}
	return writes
}

// Single calls never take the shortcuts for many short values, so they are the reference.
func TestABatchGivesWhatSingleCallsGive(t *testing.T) {
	const count = 150
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		for name, config := range map[string]server.Config{"in memory": {Memory: 32 << 20}, "spilling": {Memory: 2 << 20, DataDir: t.TempDir()}} {
			t.Run(name, func(t *testing.T) {
				c, random := path.Dial(t, path.Start(t, config).Addr()), rand.New(rand.NewPCG(testutil.Seed(t), 0))
				for range 3 {
					writes := randomWrites(random, count)
					must(t, c.PutBatch(t.Context(), writes))
					time.Sleep(2 * time.Millisecond) // the shortest TTL has then ended
					for _, w := range writes {
						wantWritten(t, c, w)
					}
					compareBatchOfGets(t, c, random, 2*count)
				}
			})
		}
	}, testutil.Shm, testutil.TCP)
}

func wantWritten(t *testing.T, c *client.Client, w kvstore.Write) {
	t.Helper()
	value, info, err := c.Get(t.Context(), w.Key)
	if request.NewWriteOptions(w.Options...).TTL == time.Nanosecond {
		testutil.WantError(t, err, kvstore.ErrNotFound)
	} else if err != nil || !bytes.Equal(value, w.Value) || info.Generation != w.Generation {
		t.Fatalf("%s has %d bytes of generation %v, want %d of %v: %v", w.Key, len(value), info.Generation, len(w.Value), w.Generation, err)
	}
}

// compareBatchOfGets reads keys into buffers of several lengths, and into none.
func compareBatchOfGets(t *testing.T, c *client.Client, random *rand.Rand, keys int) {
	t.Helper()
	reads := make([]kvstore.Read, keys)
	for i := range reads {
		reads[i].Key = fmt.Sprint("k", i)
		if size := []int{-1, 0, 99, 100, request.MaxShortValue, 2 * request.MaxShortValue}[random.IntN(6)]; size >= 0 {
			reads[i].Dst = make([]byte, size)
		}
	}
	_ = c.GetBatch(t.Context(), reads) // each read has its own error
	for _, r := range reads {
		value, info, err := c.Get(t.Context(), r.Key)
		if r.Dst != nil && len(value) > len(r.Dst) {
			value, err = nil, io.ErrShortBuffer
		}
		if !errors.Is(r.Err, err) || !bytes.Equal(r.Value, value) || !reflect.DeepEqual(r.Info, info) {
			t.Fatalf("in a batch %s gave %d bytes, %+v and %v; alone %d bytes, %+v and %v", r.Key, len(r.Value), r.Info, r.Err, len(value), info, err)
		}
	}
}

func TestABatchOfShortValuesTakesOneFrame(t *testing.T) {
	onEveryPath(t, func(t *testing.T, c *client.Client) {
		var writes []kvstore.Write
		var reads []kvstore.Read
		for i := range 100 {
			writes = append(writes, kvstore.Write{Key: fmt.Sprint(i), Value: make([]byte, 100)})
			reads = append(reads, kvstore.Read{Key: fmt.Sprint(i)})
		}
		_, frames := costOf(c, func() { must(t, errors.Join(c.PutBatch(t.Context(), writes), c.GetBatch(t.Context(), reads))) })
		if frames != 2 {
			t.Errorf("a batch of puts and one of gets took %d frames", frames)
		}
	}, testutil.TCP)
}
