package tcp

import (
	"context"
	"fmt"
	"os"
	"runtime/pprof"
	"strings"
	"testing"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	tcppath "github.com/remotedram/remotedram/internal/transport/tcp"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
	"github.com/remotedram/remotedram/server"
)

// pastTheStart is more bytes than a hello and a request take, so a stall after them falls inside a value.
const pastTheStart = 500

func TestSmallCallsPassStalledTransfers(t *testing.T) {
	const size = 1 << 20
	node := start(t, server.Config{Memory: 32 << 20})
	put(t, dial(t, node, anonymous), "large", 1, size)
	c, p := dialProxied(t, node, anonymous)
	// Gets and puts take all of the session's bulk connections.
	var stalls []*stall
	var results []<-chan error
	for i := range tcppath.MaxBulkConns {
		isPut := i%2 == 0
		stalls = append(stalls, p.stallAfter(flow{bulk, isPut}, pastTheStart))
		results = append(results, begin(func() error {
			value := pattern.New(2, size)
			if isPut {
				_, err := c.Put(t.Context(), fmt.Sprint(i), value)
				return err
			}
			err := getInto(t.Context(), c, "large", value)
			if id := pattern.Identify(value); err == nil && id != 1 {
				return fmt.Errorf("a stalled get has write %d", id)
			}
			return err
		}))
		stalls[i].await()
	}
	for _, size := range []int{100, 100_000} {
		put(t, c, "small", 3, size)
		wantValue(t, c, "small", 3)
	}
	for i, s := range stalls {
		if len(results[i]) > 0 {
			t.Fatalf("transfer %d has ended during its stall: %v", i, <-results[i])
		}
		s.end()
		must(t, <-results[i])
	}
	wantValue(t, c, "0", 2)
	testutil.AwaitStatus(t, node, testutil.NothingHeld)
}

// zeroCopySize is short enough for the kernel to take a whole payload at once.
const zeroCopySize = 1 << 20

// stallZeroCopyGet starts a get of "k", and returns once the node has begun to send the value without a copy, and the
// proxy has stopped reading it. The kernel then refers to the node's memory.
func stallZeroCopyGet(t *testing.T, node string, credentials client.Credentials, buffer []byte) (*proxy, *stall, <-chan error) {
	t.Helper()
	// The node copies if the connection's round trips have been slow, as they may be on a busy machine.
	for range 20 {
		c, p := dialProxied(t, node, credentials)
		s := p.stallAfter(flow{bulk, false}, pastTheStart)
		result := begin(func() error { return getInto(t.Context(), c, "k", buffer) })
		s.await()
		if p.sawZeroCopy() {
			return p, s, result
		}
		s.end()
		must(t, <-result)
	}
	if os.Getenv("CI") == "" {
		t.Skip("this host's kernel does not send from the node's memory")
	}
	t.Fatal("the node has sent no payload without a copy")
	return nil, nil, nil
}

func TestAZeroCopyGetKeepsItsRecordUntilTheClientHasIt(t *testing.T) {
	node, buffer := start(t, server.Config{Memory: 4 << 20}), make([]byte, zeroCopySize)
	writer := dial(t, node, anonymous)
	put(t, writer, "k", 1, zeroCopySize)
	_, s, result := stallZeroCopyGet(t, node, anonymous, buffer)
	// These writes go through all of the node's free memory several times.
	for id := range uint64(10) {
		put(t, writer, "k", id+2, zeroCopySize)
	}
	if holders := testutil.Status(t, node).GetHolders(); len(holders) != 1 || holders[0].GetHeldBytes() != zeroCopySize {
		t.Errorf("the holders are %v", holders)
	}
	s.end()
	must(t, <-result)
	wantPattern(t, buffer, 1)
	testutil.AwaitStatus(t, node, testutil.NothingHeld)
}

func TestAZeroCopyGetThatOutlastsItsSessionStartsOver(t *testing.T) {
	node, buffer := start(t, server.Config{Memory: 2 << 20}), make([]byte, zeroCopySize)
	writer := dial(t, node, anonymous)
	put(t, writer, "k", 1, zeroCopySize)
	p, s, result := stallZeroCopyGet(t, node, anonymous, buffer)
	p.endSessionsUnnoticed()
	testutil.AwaitStatus(t, node, testutil.NothingHeld)
	// The node has room for one such value, so the rest of the stalled payload is now that of write 2.
	must(t, writer.Delete(t.Context(), "k"))
	put(t, writer, "k", 2, zeroCopySize)
	s.end()
	must(t, <-result)
	wantPattern(t, buffer, 2)
}

// cancelDuringStall fills the start of a reservation, and cancels that once the proxy is holding its bytes back.
func cancelDuringStall(t *testing.T, r *client.Reservation, s *stall, value []byte) {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	result := begin(func() error { return r.Fill(ctx, value, 0) })
	s.await()
	cancel()
	wantError(t, <-result, context.Canceled)
}

func TestTheLateBytesOfACancelledFillDoNotOverwriteALaterOne(t *testing.T) {
	const size = 1 << 20
	for name, late := range map[string]struct {
		kind connKind
		size int
	}{"in a frame": {frames, 10_000}, "in a payload": {bulk, 100_000}} {
		t.Run(name, func(t *testing.T) {
			c, p := dialProxied(t, start(t, server.Config{Memory: 8 << 20}), anonymous)
			r, err := c.Reserve(t.Context(), "k", size)
			must(t, err)
			s := p.stallAfter(flow{late.kind, true}, pastTheStart)
			cancelDuringStall(t, r, s, pattern.New(1, late.size))

			// The later fill may wait for the late bytes. If it does not, it has ample time to overtake them.
			ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
			defer cancel()
			err = r.Fill(ctx, pattern.New(2, size), 0)
			s.end()
			if err != nil {
				wantError(t, err, context.DeadlineExceeded)
				must(t, r.Fill(t.Context(), pattern.New(2, size), 0))
			}
			_, err = r.Commit(t.Context())
			must(t, err)
			wantValue(t, c, "k", 2)
		})
	}
}

func TestAProxyThatHangsUpDoesNotProveThatACancelledFillHasEnded(t *testing.T) {
	const size = 1 << 20
	c, p := dialProxied(t, start(t, server.Config{Memory: 16 << 20}), client.Credentials{})
	r, err := c.Reserve(t.Context(), "k", size)
	must(t, err)
	defer r.Abort()
	s := p.stallAfter(flow{bulk, true}, size/2)
	defer s.end()
	cancelDuringStall(t, r, s, pattern.New(1, size))
	p.hangUp(bulk)
	testutil.WantError(t, r.Fill(t.Context(), pattern.New(2, size), 0), kvstore.ErrUnavailable)
}

func TestAnAbortedReservationIsHeldUntilItsLastByteHasCome(t *testing.T) {
	const size = 1 << 20
	node := start(t, server.Config{Memory: 4 << 20})
	c, p := dialProxied(t, node, anonymous)
	r, err := c.Reserve(t.Context(), "aborted", size)
	must(t, err)
	s := p.stallAfter(flow{bulk, true}, size/8)
	cancelDuringStall(t, r, s, pattern.New(1, size))
	// The release must find the node in the middle of the payload.
	testutil.Await(t, "the node to receive", func() bool {
		var stacks strings.Builder
		must(t, pprof.Lookup("goroutine").WriteTo(&stacks, 1))
		return strings.Contains(stacks.String(), "(*bulkServer).Receive")
	})
	r.Abort()
	other := dial(t, node, anonymous)
	put(t, other, "k", 2, size)
	if holders := testutil.Status(t, node).GetHolders(); len(holders) != 1 || holders[0].GetHeldBytes() != size {
		t.Errorf("the holders are %v", holders)
	}
	s.end()
	testutil.AwaitStatus(t, node, func(s *proto.NodeStatus) bool { return testutil.NothingHeld(s) && len(s.GetHolders()) == 0 })
	wantValue(t, other, "k", 2)
}

func TestAPutThatIsCancelledInItsPayloadStoresNothing(t *testing.T) {
	node := start(t, server.Config{Memory: 16 << 20})
	c, p := dialProxied(t, node, anonymous)
	put(t, c, "k", 1, 100)
	s := p.stallAfter(flow{bulk, true}, 100_000)
	ctx, cancel := context.WithCancel(t.Context())
	result := begin(func() error {
		_, err := c.Put(ctx, "k", pattern.New(2, 1<<20))
		return err
	})
	s.await()
	testutil.AwaitStatus(t, node, func(s *proto.NodeStatus) bool { return len(s.GetHolders()) == 1 })
	cancel()
	wantError(t, <-result, kvstore.ErrOutcomeUnknown)
	p.endSessionsUnnoticed()
	testutil.AwaitStatus(t, node, testutil.NothingHeld)
	s.end()
	wantValue(t, dial(t, node, anonymous), "k", 1)
}
