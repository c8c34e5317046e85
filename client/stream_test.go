package client_test

import (
	"bytes"
	"fmt"
	"io"
	"runtime/debug"
	"testing"
	"testing/iotest"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
)

// churn overwrites all of the node's free memory, so that reuse would show.
func churn(t *testing.T, c *client.Client) {
	t.Helper()
	for i := range 12 {
		put(t, c, fmt.Sprint("churn", i%4), 99, 3<<20+i<<16)
	}
	must(t, c.DeleteRange(t.Context(), "churn", "churo"))
}

func TestAViewOutlivesItsKeyAndItsClient(t *testing.T) {
	onEveryPath(t, func(t *testing.T, c *client.Client) {
		put(t, c, "k", 1, 1<<20)
		view, info, err := c.View(t.Context(), "k")
		must(t, err)
		defer view.Release()
		part, _, err := c.View(t.Context(), "k", kvstore.Range(5, 10))
		must(t, err)
		defer part.Release()
		_, _, err = c.View(t.Context(), "k", kvstore.IfNoneMatch(info.Generation))
		wantError(t, err, kvstore.ErrConflict)

		must(t, c.Delete(t.Context(), "k"))
		churn(t, c)
		_, _, err = c.View(t.Context(), "k")
		wantError(t, err, kvstore.ErrNotFound)
		must(t, c.Close())
		wantPattern(t, view.Bytes(), 1)
		if !bytes.Equal(part.Bytes(), view.Bytes()[5:15]) {
			t.Error("a view of a range has other bytes")
		}
	})
}

func TestAViewIsTheNodesMemoryAndReadOnly(t *testing.T) {
	onEveryPath(t, func(t *testing.T, c *client.Client) {
		put(t, c, "key", 1, 300)
		first, _, err := c.View(t.Context(), "key")
		must(t, err)
		defer first.Release()
		second, _, err := c.View(t.Context(), "key")
		must(t, err)
		defer second.Release()
		if at := memory.Address(first.Bytes()); at != memory.Address(second.Bytes()) || at%16 != 0 {
			t.Errorf("two views lie at %x and %x", at, memory.Address(second.Bytes()))
		}
		defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
		defer func() {
			if recover() == nil {
				t.Error("a view could be written")
			}
		}()
		first.Bytes()[0]++
	}, testutil.Shm)
}

func TestAReaderStreamsOneGeneration(t *testing.T) {
	onEveryPath(t, func(t *testing.T, c *client.Client) {
		put(t, c, "k", 1, 2<<20)
		reader, _, err := c.NewReader(t.Context(), "k")
		must(t, err)
		part, _, err := c.NewReader(t.Context(), "k", kvstore.Range(1000, 50))
		must(t, err)
		head := make([]byte, 1000)
		_, err = io.ReadFull(reader, head)
		must(t, err)
		put(t, c, "k", 2, 2<<20)
		churn(t, c)

		rest, err := io.ReadAll(reader)
		must(t, err)
		wantPattern(t, append(head, rest...), 1)
		must(t, iotest.TestReader(part, rest[:50]))
		must(t, part.Close())
		must(t, reader.Close())
		_, err = reader.ReadAt(head, 0)
		wantError(t, err, kvstore.ErrClosed)
	})
}

func TestAWriterStoresAValueOfUnknownLength(t *testing.T) {
	onEveryPath(t, func(t *testing.T, c *client.Client) {
		// The last size leaves no room for a second copy.
		for _, size := range []int{0, 100, 256 << 10, 1<<20 + 1, 30 << 20} {
			must(t, c.Delete(t.Context(), "k"))
			put(t, c, fmt.Sprint("in the way of ", size), 2, 1000)
			value := pattern.New(1, size)
			w, err := c.NewWriter(t.Context(), "k", kvstore.IfAbsent(), kvstore.Meta([]byte("m")))
			must(t, err)
			for rest, n := value, 1; len(rest) > 0; n = n*7%1_000_003 + 1 {
				written, err := w.Write(rest[:min(n, len(rest))])
				must(t, err)
				rest = rest[written:]
			}
			_, err = c.Stat(t.Context(), "k")
			wantError(t, err, kvstore.ErrNotFound)
			generation, err := w.Commit()
			must(t, err)
			got, info, err := c.Get(t.Context(), "k")
			must(t, err)
			if !bytes.Equal(got, value) || info.Generation != generation || string(info.Meta) != "m" {
				t.Fatalf("a value of %d bytes came back as %+v", size, info)
			}
			_, err = w.Write(nil)
			wantError(t, err, kvstore.ErrClosed)
		}
	})
}

func TestAFailedWriterStoresNothing(t *testing.T) {
	onEveryPath(t, func(t *testing.T, c *client.Client) {
		put(t, c, "k", 1, 8<<20)
		piece := make([]byte, 4<<20)
		w, err := c.NewWriter(t.Context(), "k")
		for i := 0; err == nil && i < 8; i++ {
			_, err = w.Write(piece)
		}
		wantError(t, err, kvstore.ErrFull)
		_, err = w.Commit()
		wantError(t, err, kvstore.ErrFull)

		w, _ = c.NewWriter(t.Context(), "k")
		_, err = w.Write(piece)
		must(t, err)
		w.Abort()
		_, err = w.Commit()
		wantError(t, err, kvstore.ErrClosed)
		wantValue(t, c, "k", 1)
	})
}

func TestAReservationIsFilledInAnyOrderAndShowsNoOldBytes(t *testing.T) {
	onEveryPath(t, func(t *testing.T, c *client.Client) {
		const size = 3 << 20
		source := pattern.New(1, size)
		for _, inPlace := range []bool{false, true} {
			churn(t, c)
			r, err := c.Reserve(t.Context(), "k", size)
			must(t, err)
			want := make([]byte, size)
			if inPlace {
				b, err := r.Bytes()
				must(t, err)
				b[7], want[7] = 7, 7
			}
			for _, span := range [][2]int{{size - 10, size - 1}, {100, 200}, {150, 1 << 20}, {50, 60}, {60, 100}} {
				must(t, r.Fill(t.Context(), source[span[0]:span[1]], int64(span[0])))
				copy(want[span[0]:], source[span[0]:span[1]])
			}
			wantError(t, r.Fill(t.Context(), source[:2], size-1), kvstore.ErrOutOfRange)
			wantError(t, r.Fill(t.Context(), source[:2], -1), kvstore.ErrOutOfRange)
			_, err = r.Commit(t.Context())
			must(t, err)
			if got, _, err := c.Get(t.Context(), "k"); err != nil || !bytes.Equal(got, want) {
				t.Fatalf("in place: %v; the value differs from what was written, or %v", inPlace, err)
			}
			wantError(t, r.Fill(t.Context(), nil, 0), kvstore.ErrClosed)
		}
	})
}

func TestAReservationsConditionIsCheckedTwice(t *testing.T) {
	onEveryPath(t, func(t *testing.T, c *client.Client) {
		r, err := c.Reserve(t.Context(), "k", 100, kvstore.IfAbsent())
		must(t, err)
		aborted, err := c.Reserve(t.Context(), "k", 100)
		must(t, err)
		put(t, c, "k", 1, 100)
		_, err = r.Commit(t.Context())
		wantError(t, err, kvstore.ErrConflict)
		_, err = c.Reserve(t.Context(), "k", 100, kvstore.IfAbsent())
		wantError(t, err, kvstore.ErrConflict)
		aborted.Abort()
		wantValue(t, c, "k", 1)
	})
}
