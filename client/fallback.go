package client

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/internal/protocol/stable"
	"github.com/remotedram/remotedram/kvstore"
)

// The fallback
//
// A client is out of range while some node that is up speaks no version of the protocol that the client may use. It then
// sends its calls to the stable gRPC service of any one node, which makes them as a client of its own cluster.
//
// No call asks beforehand which way to go, so the fast paths pay nothing. The follower publishes routes that have no primaries,
// but an error that names both ranges. Every call of the private protocol fails at once with that error, before it has sent
// anything. A call that the stable service has too is then made again here, and any other returns the error to its user. The
// same happens to a call that is under way when the routes change, unless it is a write in doubt.
//
// The stable service has no identity for a write, so a write that gets no answer cannot be resolved. To make that rare, a write
// is sent only after the node has answered with its headers, and a node that stops finishes the calls that it has so accepted.
// Any failure before a write's last message leaves it unapplied, and it moves to another node as a read does.
//
//	fallback_follow.go   how the follower notices that the client has left the range, and that it is back
//	fallback_links.go    the connections to the stable service
//	fallback_read.go     gets, readers, listings and waits
//	fallback_write.go    puts, deletes and flushes
//	fallback_staged.go   writers and reservations, whose bytes stay in the client until their commit

// fallback makes calls of the stable service. It is safe for concurrent use.
type fallback struct {
	// allowed is false if the user has demanded a faster path.
	allowed   bool
	router    *router
	dialer    *nodeconn.Dialer
	unflushed *flushTracker
	links     linkPool
}

// takes reports whether a call that has failed with err is to be made again on the fallback.
func (f *fallback) takes(err error) bool {
	return err != nil && f.takesFailure(err)
}

// takesFailure is the part of takes that is too long to be inlined.
func (f *fallback) takesFailure(err error) bool {
	if err == kvstore.ErrNotFound { //nolint:errorlint // Misses are common enough for a shortcut.
		return false
	}
	return f.allowed && errors.Is(err, compat.ErrMismatch) && !errors.Is(err, kvstore.ErrOutcomeUnknown)
}

// stableTry is one try at a call, on one node.
type stableTry struct {
	// ctx ends with the try.
	ctx context.Context
	*link
	view *stableView
	// committed is set just before the message that lets the node apply a write.
	committed bool
}

// maxStablePause is the longest pause between the tries of a call. It is longer than maxPause, since each try may connect anew.
const maxStablePause = 500 * time.Millisecond

// call runs try on one node after another, until it has a result that no other node would change, or has failed for
// routeTimeout. try returns gRPC's errors as they are. With the error, call returns the value that a read has found, if any.
func (f *fallback) call(ctx context.Context, try func(*stableTry) error) (kvstore.Info, error) {
	return f.callLasting(ctx, routeTimeout, try)
}

// callLasting is call for tries that may take long. One that is cut off after more than fineAfter was working until then, so the
// failures before it no longer count.
func (f *fallback) callLasting(ctx context.Context, fineAfter time.Duration, try func(*stableTry) error) (kvstore.Info, error) {
	var failingSince time.Time
	pauses := retry.NewBackoff(minPause, maxStablePause)
	for {
		began := time.Now()
		found, err := f.tryOnce(ctx, try)
		passing, mayPass := errors.AsType[*passingError](err)
		if !mayPass {
			return found, err
		}
		if failingSince.IsZero() || passing.wasCut && time.Since(began) > fineAfter {
			failingSince = time.Now()
		}
		if time.Since(failingSince) > routeTimeout || refusesFailover(ctx, passing.error) {
			return kvstore.Info{}, passing.error
		}
		f.router.refresh()
		retry.SleepUnless(ctx, pauses.NextBackOff(), f.router.alive.Done())
		if ctx.Err() != nil {
			return kvstore.Info{}, fmt.Errorf("%w: %w", passing.error, ctx.Err())
		}
	}
}

// passingError is the failure of a try that had no effect, and that another node may not have.
type passingError struct {
	error
	// wasCut is whether the connection ended while the node was still answering.
	wasCut bool
}

var errRestarted = fmt.Errorf("%w: the node has been restarted, and has not yet joined its cluster", kvstore.ErrUnavailable)

// tryOnce runs try on one node. Its error is one for users, or a [passingError].
func (f *fallback) tryOnce(ctx context.Context, try func(*stableTry) error) (none kvstore.Info, _ error) {
	view := f.router.current.Load().view()
	switch {
	case ctx.Err() != nil:
		return none, ctx.Err()
	case f.router.alive.Err() != nil:
		return none, kvstore.ErrClosed
	case view.gone != nil:
		return none, view.gone
	case view.cluster == 0:
		return none, &passingError{error: errForming}
	}
	l, err := f.links.acquire(ctx, view.addresses)
	if err != nil {
		return none, err
	}
	defer l.release()
	if f.router.current.Load().isUnjudged(l.node) {
		// The link may also be to an incarnation that has ended.
		err = &passingError{error: errRestarted}
		l.retireIfFailed(err)
		return none, err
	}
	tryCtx, cancel := withoutDeadline(ctx)
	defer cancel()
	t := &stableTry{ctx: tryCtx, link: l, view: view}
	failed := try(t)
	_, isStatus := status.FromError(failed)
	if failed == nil || !isStatus {
		return none, failed
	}
	found, err := stable.DecodeError(failed)
	switch {
	case errors.Is(err, kvstore.ErrUnavailable):
		err = &passingError{error: err}
	case err == nil:
		err = f.explain(ctx, l, failed)
		if t.committed {
			l.retireIfFailed(err)
			return none, nodeconn.OutcomeUnknown(withoutRetry(err))
		}
	}
	l.retireIfFailed(err)
	return found, err
}

// withoutRetry returns the error inside a [passingError], and any other as it is.
func withoutRetry(err error) error {
	passing, mayPass := errors.AsType[*passingError](err)
	if mayPass {
		return passing.error
	}
	return err
}

// explain returns the error for a status that has no failure of a known kind.
func (f *fallback) explain(ctx context.Context, l *link, failed error) error {
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case f.router.alive.Err() != nil:
		return kvstore.ErrClosed
	}
	plain := control.PlainError(failed)
	switch status.Code(failed) {
	case codes.ResourceExhausted:
		return &passingError{error: plain}
	case codes.Unavailable, codes.Canceled, codes.Internal:
		lost := fmt.Errorf("%w: the node at %s: %s", kvstore.ErrUnavailable, l.address, plain.Error())
		return &passingError{error: lost, wasCut: !l.wasSilent.Load()}
	default:
		return plain
	}
}

// withoutDeadline returns a context that ends with ctx, but whose deadline gRPC does not pass on. The node could otherwise give
// up a moment before the caller does, whose error would then not be that of its own context.
func withoutDeadline(ctx context.Context) (context.Context, context.CancelFunc) {
	detached, cancel := context.WithCancel(context.Background())
	stop := context.AfterFunc(ctx, cancel)
	return detached, func() {
		stop()
		cancel()
	}
}

// stableCallsAtOnce bounds the calls of one batch that are under way together.
const stableCallsAtOnce = 32

// runAll calls run for the items of a batch, up to limit at once. Once the cluster is out of reach, it calls fail for the
// remaining items, so that they do not wait for it again. It returns that error, if any.
func runAll[T any](items []T, limit int, run func(T) error, fail func(T, error)) error {
	var next atomic.Int64
	var unreachable atomic.Pointer[error]
	parallel.Each(min(len(items), limit), func(int) {
		for i := next.Add(1) - 1; i < int64(len(items)); i = next.Add(1) - 1 {
			failure := unreachable.Load()
			if failure != nil {
				fail(items[i], *failure)
				continue
			}
			err := run(items[i])
			if errors.Is(err, kvstore.ErrUnavailable) {
				unreachable.Store(&err)
			}
		}
	})
	failure := unreachable.Load()
	if failure != nil {
		return *failure
	}
	return nil
}
