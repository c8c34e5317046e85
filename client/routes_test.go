package client

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

const errNoLease = request.RetryError("the node has no lease")

// New routes and the end of the context are both ready when the pause begins, and either may be seen first.
func TestACallThatEndsBetweenTriesIsUnavailable(t *testing.T) {
	for range 100 {
		var rt router
		rt.init(t.Context())
		ctx, cancel := context.WithCancel(t.Context())
		err := rt.withRoutes(ctx, func(*routes) error {
			rt.publish(&routes{})
			cancel()
			return errNoLease
		})
		if !errors.Is(err, kvstore.ErrUnavailable) || !errors.Is(err, context.Canceled) {
			t.Fatalf("got %v; want both the node's refusal and the end of the context", err)
		}
	}
}

func TestACallThatEndsDuringATryNamesTheFailureBefore(t *testing.T) {
	var rt router
	rt.init(t.Context())
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	tries := 0
	err := rt.withRoutes(ctx, func(*routes) error {
		tries++
		if tries == 1 {
			return errNoLease
		}
		cancel()
		return ctx.Err()
	})
	if !errors.Is(err, context.Canceled) || !strings.Contains(err.Error(), errNoLease.Error()) {
		t.Errorf("got %v; want the end of the context, with the text of the node's refusal", err)
	}
	if errors.Is(err, kvstore.ErrUnavailable) {
		t.Errorf("%v says that the call was not applied, although its last try was cut short", err)
	}
}
