package client_test

import (
	"fmt"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/server"
)

// Each stream has over a third of the node and needs as much again, so one of them has to let go.
func TestStreamsThatNeedEachOthersMemoryBothGrow(t *testing.T) {
	const half = 2 << 20
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		node := path.Start(t, server.Config{Memory: 3 * half, DataDir: t.TempDir()})
		c := path.Dial(t, node.Addr())
		var finishes []func() error
		for id := uint64(1); id <= 2; id++ {
			value := pattern.New(id, 2*half)
			w, err := c.NewWriter(t.Context(), fmt.Sprint(id), kvstore.Whole())
			must(t, err)
			// The first write reserves half as much again as it needs.
			const first = half * 3 / 4
			_, err = w.Write(value[:first])
			must(t, err)
			finishes = append(finishes, func() error {
				defer w.Abort()
				_, err := w.Write(value[first:])
				if err == nil {
					_, err = w.Commit()
				}
				return err
			})
		}
		var group errgroup.Group
		for _, finish := range finishes {
			group.Go(finish)
		}
		must(t, group.Wait())
		wantValue(t, c, "1", 1)
		wantValue(t, c, "2", 2)
		testutil.AwaitStatus(t, node.Addr(), testutil.NothingHeld)
	})
}
