package client_test

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/transport/device"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/server"
)

// An accelerator's memory looks like this to a UCX that lacks its driver.
func TestMemoryThatTheHostCannotReadIsRefused(t *testing.T) {
	unknown, err := unix.Mmap(-1, 0, 1<<20, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	testutil.Must(t, err)
	defer func() { testutil.Must(t, unix.Munmap(unknown)) }()
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		c, ctx := path.Dial(t, path.Start(t, server.Config{Memory: 8 << 20}).Addr()), t.Context()
		_, err := c.Put(ctx, "k", []byte("value"))
		testutil.Must(t, err)
		writer, err := c.NewWriter(ctx, "k")
		testutil.Must(t, err)
		defer writer.Abort()
		reservation, err := c.Reserve(ctx, "k", 1<<20)
		testutil.Must(t, err)
		defer reservation.Abort()
		reader, _, err := c.NewReader(ctx, "k")
		testutil.Must(t, err)
		defer reader.Close()

		refused := func(_ any, err error) {
			t.Helper()
			testutil.WantError(t, err, device.ErrUnusable)
		}
		refused(c.Put(ctx, "k", unknown[:8]))
		refused(c.PutParts(ctx, "k", [][]byte{{1}, unknown}))
		refused(c.GetParts(ctx, "k", []kvstore.Part{{Buf: unknown[:2]}}))
		refused(nil, c.GetBatch(ctx, []kvstore.Read{{Key: "k", Dst: unknown}}))
		refused(nil, c.PutBatch(ctx, []kvstore.Write{{Key: "k", Value: unknown}}))
		refused(writer.Write(unknown[:8]))
		refused(nil, reservation.Fill(ctx, unknown, 0))
		refused(reader.ReadAt(unknown[:2], 0))
	})
}
