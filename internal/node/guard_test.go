package node

import (
	"context"
	"testing"
	"time"

	"google.golang.org/grpc"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/testutil/check"
)

// silentStream has a context, and no messages.
type silentStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (s silentStream) Context() context.Context { return s.ctx }

// A caller with a node's credentials may use the gateway too, although its calls are in none of the gateway's pools.
func TestTheGuardForgetsWhatAnEndedCallHasHeld(t *testing.T) {
	for _, p := range []pool{stablePool, tensorStorePool, uncounted} {
		var g Guard
		c := &call{grant: new(auth.Grant), pool: p, stalled: time.NewTimer(time.Hour)}
		ctx := context.WithValue(t.Context(), callKey{}, c)
		err := g.interceptStream(nil, silentStream{ctx: ctx}, nil, func(any, grpc.ServerStream) error {
			g.ReportUsage(ctx, 1)
			return nil
		})
		check.Must(t, err)
		_, isKept := g.heldBytes.Load(c)
		if isKept {
			t.Errorf("a call of pool %d still counts as a holder", p)
		}
	}
}
