package server

import (
	"bytes"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/protocol/wire"
	"github.com/remotedram/remotedram/internal/replication"
	"github.com/remotedram/remotedram/kvstore"
)

// FuzzHandler runs any frame against a node. Its replies must decode, and the
// node must be whole afterwards.
func FuzzHandler(f *testing.F) {
	var frame []byte
	for _, r := range []wire.Request{
		{Op: wire.OpPut, Key: "a/b", Data: []byte("value")},
		{Op: wire.OpReserve, Key: "c", Handle: 1, Size: 5000},
		{Op: wire.OpGet, Key: "a/b", Want: wire.WantPin, Handle: 2, Size: 100},
		{Op: wire.OpGrow, Handle: 1, Size: 9000},
		{Op: wire.OpWrite, Handle: 1, Offset: 10, Data: []byte("data")},
		{Op: wire.OpCommit, Handle: 1, Size: 20},
		{Op: wire.OpRead, Handle: 2, Offset: 1, Size: 3},
		{Op: wire.OpList, Query: kvstore.Query{Delimiter: "/"}},
		{Op: wire.OpFollow, Key: "a/b", Epoch: 1, Sequence: 1},
		{Op: wire.OpDelete, Key: "c"},
		{Op: wire.OpRelease, Handle: 2},
		{Op: wire.OpTouch, Data: make([]byte, 20)},
		{Op: wire.OpFlush},
		{Op: wire.OpAttach, Key: "w", Handle: 3, Size: 100},
		{Op: wire.OpEvict, Size: 100},
		{Op: wire.OpPut, Key: "d"},
	} {
		frame = r.Append(frame)
		f.Add(bytes.Clone(frame))
	}
	n, err := Start(f.Context(), Config{Listen: "127.0.0.1:0", Memory: 2 << 20, Devices: []string{"none"}, Partitions: 8, Lease: time.Hour})
	if err != nil {
		f.Fatal(err)
	}
	defer n.Close()
	f.Fuzz(func(t *testing.T, frame []byte) {
		h := newHandler(n, &session{alive: t.Context(), end: func(error) {}, grant: &auth.Grant{Role: auth.Node}})
		replies, later, err := h.handle(frame, make([]byte, 0, 6*wire.Overhead), nil)
		if later != nil {
			answers := make(chan []byte, 1)
			later(func(answer []byte) { answers <- answer })
			replies = <-answers
		}
		for err == nil && len(replies) > 0 {
			if replies, err = new(wire.Reply).Decode(replies); err != nil {
				t.Fatal(err)
			}
		}
		h.releaseAll()
		_ = n.store.Walk(t.Context(), func(string) bool { return true }, func(page []kvstore.Entry) bool {
			for _, entry := range page {
				n.member.Write(t.Context(), []*replication.Write{{Key: entry.Key}})
			}
			return true
		})
		if stats := n.engine.Stats(); stats.Keys+stats.PayloadBytes+stats.Pool.Used+stats.Pool.Held != 0 {
			t.Fatalf("an emptied node has %+v", stats)
		}
	})
}
