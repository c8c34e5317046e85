package tests

import (
	"io"
	"slices"
	"testing"

	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/internal/testutil/seed"
	"github.com/remotedram/remotedram/kvstore"
)

func TestAValueOfFiveGiB(t *testing.T) {
	if !seed.Long() {
		t.Skip("this test needs 11 GiB; run it with make test-long")
	}
	const size = 5 << 30
	value := make([]byte, size)
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		node := path.Serve(t, "--memory=5200MiB", "--max-region=1GiB")
		c := path.Dial(t, node.Addr)
		pattern.Fill(value, 1)
		_, err := c.Put(t.Context(), "k", value)
		must(t, err)
		clear(value)
		n, _, err := c.GetInto(t.Context(), "k", value)
		must(t, err)
		if n != size || pattern.Identify(value) != 1 {
			t.Fatalf("%d bytes came back, of write %d", n, pattern.Identify(value))
		}
		tail, _, err := c.Get(t.Context(), "k", kvstore.Range(size-1000, 1000))
		must(t, err)
		if string(tail) != string(value[size-1000:]) {
			t.Error("a range past 4 GiB has other bytes")
		}

		must(t, c.Delete(t.Context(), "k"))
		pattern.Fill(value, 2)
		w, err := c.NewWriter(t.Context(), "streamed")
		must(t, err)
		for piece := range slices.Chunk(value, 8<<20) {
			_, err = w.Write(piece)
			must(t, err)
		}
		_, err = w.Commit()
		must(t, err)
		clear(value)
		r, _, err := c.NewReader(t.Context(), "streamed")
		must(t, err)
		defer r.Close()
		_, err = io.ReadFull(r, value)
		must(t, err)
		if pattern.Identify(value) != 2 {
			t.Error("a streamed value came back with other bytes")
		}
	})
}
