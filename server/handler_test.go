package server

import (
	"bytes"
	"testing"

	"github.com/remotedram/remotedram/internal/engine"
	"github.com/remotedram/remotedram/internal/wire"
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
		{Op: wire.OpDeleteRange},
		{Op: wire.OpRelease, Handle: 2},
	} {
		frame = r.Append(frame)
		f.Add(bytes.Clone(frame))
	}
	f.Fuzz(func(t *testing.T, frame []byte) {
		const size = 64 << 10
		n := &Node{config: Config{Memory: size}, engine: engine.New(make([]byte, size))}
		h := &handler{node: n, holds: map[uint64]*hold{}}
		replies, err := h.handle(frame, make([]byte, 0, 4*wire.Overhead))
		for err == nil && len(replies) > 0 {
			if replies, err = new(wire.Reply).Decode(replies); err != nil {
				t.Fatal(err)
			}
		}
		h.releaseAll()
		n.engine.DeleteRange("", "")
		if stats := n.engine.Stats(); stats.Keys+stats.PayloadBytes+stats.Pool.Used+stats.Pool.Held != 0 {
			t.Fatalf("an emptied node has %+v", stats)
		}
	})
}
