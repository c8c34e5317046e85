package tcp

import (
	"fmt"
	"testing"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/server"
)

// batchOf returns puts of value 1 to keys that start with each of the prefixes in turn.
func batchOf(count, size int, prefixes ...string) (writes []kvstore.Write) {
	for i := range count {
		writes = append(writes, kvstore.Write{Key: fmt.Sprint(prefixes[i%len(prefixes)], i), Value: pattern.New(1, size)})
	}
	return writes
}

func TestABatchWhoseReplyIsLostIsAppliedOnce(t *testing.T) {
	node := start(t, server.Config{Memory: 8 << 20})
	c, p := dialProxied(t, node, anonymous)
	other, writes := dial(t, node, anonymous), batchOf(50, 100, "k")
	put(t, c, "first", 1, 100)
	s := p.stallAfter(flow{frames, false}, 0)
	result := begin(func() error { return c.PutBatch(t.Context(), writes) })
	s.await()
	put(t, other, writes[7].Key, 2, 100)
	p.hangUp(frames)
	must(t, <-result)
	s.end()
	wantValue(t, other, writes[7].Key, 2)
	if info, err := other.Stat(t.Context(), writes[8].Key); err != nil || info.Generation != writes[8].Generation {
		t.Errorf("the key has generation %v, and the batch gave %v: %v", info.Generation, writes[8].Generation, err)
	}
}

func TestATokenIsCheckedForEachKeyOfABatch(t *testing.T) {
	s := testutil.NewSecrets(t)
	token := s.Add("own", auth.ReadWrite, "own/").Token
	node := start(t, server.Config{Memory: 8 << 20, Security: tokensOnly(s)})
	admin, c := dial(t, node, client.Credentials{Token: s.Admin().Token}), dial(t, node, client.Credentials{Token: token})
	writes := batchOf(80, 100, "own/", "own/", "own/", "other/")
	reads := make([]kvstore.Read, len(writes))
	for i, w := range writes {
		reads[i].Key = w.Key
		put(t, admin, w.Key, 2, 100)
	}
	wantError(t, c.PutBatch(t.Context(), writes), kvstore.ErrDenied)
	wantError(t, c.GetBatch(t.Context(), reads), kvstore.ErrDenied)
	for i, w := range writes {
		if i%4 == 3 {
			wantError(t, w.Err, kvstore.ErrDenied)
			wantError(t, reads[i].Err, kvstore.ErrDenied)
			wantValue(t, admin, w.Key, 2)
		} else {
			wantPattern(t, reads[i].Value, 1)
		}
	}
}

// The node can have the last frame only if the client has sent it without waiting for the reply to the first.
func TestTheFramesOfABatchAreInFlightTogether(t *testing.T) {
	node := start(t, server.Config{Memory: 8 << 20})
	c, p := dialProxied(t, node, anonymous)
	writes := batchOf(40, 30_000, "k")
	put(t, c, "first", 1, 100)
	s := p.stallAfter(flow{frames, false}, 0)
	result := begin(func() error { return c.PutBatch(t.Context(), writes) })
	testutil.Await(t, "the whole batch", func() bool { return len(p.bytesOf(flow{frames, true})) > 40*30_000 })
	s.end()
	must(t, <-result)
}
