package tcp

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/remotedram/remotedram/internal/transport"
)

// LinkConfig is what the node decides for one session.
type LinkConfig struct {
	// Timeout is the session's.
	Timeout time.Duration
	// ZeroCopy lets payloads be sent from SpaceFD, the file of the node's memory. A client that delays its reading until
	// its session has ended can then see whatever that memory has next. So it is only for one that may read every key.
	ZeroCopy bool
	SpaceFD  int
}

// Link is the node's end of the path. It implements [transport.Link].
type Link struct {
	config LinkConfig
	hello  *Hello

	// mu guards the fields below.
	mu sync.Mutex
	// alive, fail and handler are set once Serve runs. The cause of alive says why the link has ended.
	alive   context.Context
	fail    context.CancelCauseFunc
	handler transport.Handler
	// bulkConns counts the calls of ServeBulk under way, and bulkDone waits for them.
	bulkConns int
	bulkDone  sync.WaitGroup
}

// NewLink returns the link whose frame connection has said hello. The caller closes that connection after [Link.Fence].
func NewLink(hello *Hello, config LinkConfig) *Link { return &Link{config: config, hello: hello} }

// Serve implements [transport.Link]. Once it returns, no connection of the link touches the node's memory.
func (l *Link) Serve(ctx context.Context, handler transport.Handler) error {
	ctx, fail := context.WithCancelCause(ctx)
	l.mu.Lock()
	l.alive, l.fail, l.handler = ctx, fail, handler
	l.mu.Unlock()
	context.AfterFunc(ctx, func() { _ = l.hello.stream.Socket.Close() })
	s, err := l.hello.accept(frameBuffer, l.config.Timeout)
	if err != nil {
		fail(peerGone(err))
	} else {
		fail(newFrameServer(s, handler, fail).serve(ctx))
	}
	// ServeBulk looks at alive under mu, so none begins after this.
	l.mu.Lock()
	l.handler = nil
	l.mu.Unlock()
	l.bulkDone.Wait()
	return context.Cause(ctx)
}

// Fence implements [transport.Link]. It has nothing to do, because the client never had access to the node's memory.
func (l *Link) Fence(context.Context, func(uint64)) {}

// frameServer answers the frames of one frame connection.
type frameServer struct {
	stream   *stream
	handler  transport.Handler
	out      outbox
	deferred transport.DeferredSender
	load     transport.LinkLoad
}

func newFrameServer(s *stream, handler transport.Handler, fail func(error)) *frameServer {
	f := &frameServer{stream: s, handler: handler}
	f.out.stream, f.out.fail = s, fail
	f.deferred.Init(slots, func(slot int, answer []byte) { f.out.add(slot, answer) }, func() { f.out.flush(false) })
	s.Socket.reading.spin = f.spin
	return f
}

// spin polls for the next frame, if that is likely to pay. It does not while the client waits for a deferred reply, since
// others then need the processor more.
func (f *frameServer) spin(ready func() bool) bool {
	if !f.stream.Socket.reading.drained && ready() {
		return true
	}
	return f.load.ShouldSpin() && !f.deferred.Pending() && transport.NodeSpinner.Spin(ready)
}

// serve returns why the connection has ended.
func (f *frameServer) serve(ctx context.Context) error {
	defer f.deferred.Close()
	return f.stream.Socket.readLoop(func() error {
		for ctx.Err() == nil {
			slot, frame, err := f.stream.in.frame()
			if err != nil && errors.Is(err, errNothingYet) {
				return nil
			} else if err != nil {
				return peerGone(err)
			}
			err = f.answerArrived(slot, frame)
			f.handler.Flush()
			if err != nil {
				return err
			}
			f.flush()
		}
		return ctx.Err()
	})
}

// answerArrived answers a frame and all that have arrived with it, so that their replies can share a system call.
func (f *frameServer) answerArrived(slot int, frame []byte) error {
	buffer := replyBuffers.Get().(*[frameSize]byte)
	defer replyBuffers.Put(buffer)
	for {
		f.load.CountFrame()
		reply, deferred, err := f.handler.Handle(frame, buffer[:0], nil)
		if deferred != nil {
			err = f.deferred.Start(slot, deferred)
		} else if err == nil {
			f.send(slot, reply)
		}
		if err != nil || !f.stream.in.hasMessage() {
			return err
		}
		slot, frame, err = f.stream.in.frame()
		if err != nil {
			return err
		}
	}
}

// flushFrom is the length of queued replies from which the client does better to start on them than to wait for more.
const flushFrom = 4 << 10

// send queues a reply.
func (f *frameServer) send(slot int, reply []byte) {
	if queued := f.out.add(slot, reply); queued >= flushFrom {
		f.handler.Flush()
		f.flush()
	}
}

// flush sends the queued replies. It waits while the client does not read, so that no more replies pile up for it.
func (f *frameServer) flush() {
	f.out.flush(false)
	f.out.awaitBacklog()
}
