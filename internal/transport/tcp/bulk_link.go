package tcp

import (
	"context"
	"errors"
	"io"
	"time"

	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/internal/transport"
)

// ServeBulk serves a further connection of the link's session, until either ends. The caller then closes it.
func (l *Link) ServeBulk(hello *Hello) {
	handler := l.beginBulk()
	if handler == nil {
		hello.Refuse()
		return
	}
	defer l.endBulk()
	defer context.AfterFunc(l.alive, func() { _ = hello.stream.Socket.Close() })()
	s, err := hello.accept(bulkBuffer, l.config.Timeout)
	if err != nil {
		return
	}
	b := &bulkServer{stream: s, config: &l.config, answers: make(chan []byte, 1)}
	s.Socket.reading.spin = func(ready func() bool) bool {
		return ready() || b.load.ShouldSpin() && transport.NodeSpinner.Spin(ready)
	}
	for err == nil {
		err = b.serveCall(l.alive, handler)
	}
	// A client gives up on a call by ending its connection, so only a breach of the protocol ends the session.
	if !errors.Is(err, transport.ErrPeerGone) {
		l.fail(err)
		return
	}
	// An empty reply tells such a client that no more of its payload will be stored.
	_ = b.write(appendFrame(nil, 0, nil), nil, nil)
}

// beginBulk counts a bulk connection, and returns its handler. It returns nil if the link takes no more.
func (l *Link) beginBulk() transport.Handler {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.handler == nil || l.bulkConns == MaxBulkConns {
		return nil
	}
	l.bulkConns++
	l.bulkDone.Add(1)
	return l.handler
}

func (l *Link) endBulk() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.bulkConns--
	l.bulkDone.Done()
}

// bulkServer answers the calls on one bulk connection. It is the [transport.BulkTransfer] of each.
type bulkServer struct {
	*stream
	config *LinkConfig
	// request is a copy of the call's frame. answered is whether the handler has sent the reply itself.
	request  []byte
	answered bool
	// remaining is how much of the client's payload has not been read.
	remaining int
	// answers passes a deferred reply to the connection's goroutine.
	answers chan []byte
	load    transport.LinkLoad
}

// serveCall reads one call and answers it.
func (b *bulkServer) serveCall(ctx context.Context, handler transport.Handler) error {
	_, frame, err := b.in.frame()
	if err == nil {
		b.request = append(b.request[:0], frame...)
		b.remaining, err = b.in.begin(kindPayload)
	}
	if err != nil {
		return peerGone(err)
	}
	buffer := replyBuffers.Get().(*[frameSize]byte)
	defer replyBuffers.Put(buffer)
	b.load.CountFrame()
	b.answered = false
	reply, deferred, err := handler.Handle(b.request, buffer[:0], b)
	if err != nil || b.answered {
		return err
	}
	if deferred != nil {
		deferred(answerChannel(b.answers))
		handler.Flush()
		select {
		case reply = <-b.answers:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	// The payload of a request that was refused is still on its way.
	if _, err := io.CopyN(io.Discard, &b.in, int64(b.remaining)); err != nil {
		return peerGone(err)
	}
	return peerGone(b.write(appendFrame(nil, 0, reply), nil, nil))
}

// answerChannel is a [transport.Responder] that passes its one answer on.
type answerChannel chan []byte

func (c answerChannel) Send(answer []byte) { c <- answer }
func (c answerChannel) Flush()             {}

// Remaining implements [transport.BulkTransfer].
func (b *bulkServer) Remaining() int { return b.remaining }

// Receive implements [transport.BulkTransfer].
func (b *bulkServer) Receive(p []byte) error {
	b.remaining -= len(p)
	_, err := io.ReadFull(&b.in, p)
	return peerGone(err)
}

// Answer implements [transport.BulkTransfer].
func (b *bulkServer) Answer(reply, p []byte, addr uint64) error {
	if b.remaining > 0 {
		return errGarbage
	}
	b.answered = true
	reply = appendFrame(nil, 0, reply)
	if !b.zeroCopyPays(len(p)) {
		return peerGone(b.write(header{kind: kindPayload, length: len(p)}.appendTo(nil), p, reply))
	}
	err := b.write(header{kind: kindZeroCopyPayload, length: len(p)}.appendTo(nil), nil, nil)
	if err == nil {
		err = b.Socket.sendFile(b.config.SpaceFD, int64(addr), len(p))
	}
	if err == nil {
		_, err = b.in.begin(kindReceipt)
	}
	if err == nil {
		err = b.write(reply, nil, nil)
	}
	return peerGone(err)
}

const (
	// minZeroCopy is the shortest payload whose copy costs more than the system calls for a receipt.
	minZeroCopy = 256 << 10
	// Leaving out the copy saves about a microsecond for so many bytes, since it overlaps with the client's own.
	savedPerMicrosecond = 32 << 10
)

// zeroCopyPays reports whether a payload may be sent without a copy, and if that saves more than the round trip for its
// receipt takes.
func (b *bulkServer) zeroCopyPays(length int) bool {
	return b.config.ZeroCopy && !b.Encrypted && length >= minZeroCopy &&
		b.Socket.roundTrip() < time.Duration(length/savedPerMicrosecond)*time.Microsecond
}

// CanSendFrom reports whether the kernel can send from a file without a copy. Some cannot from reserved huge pages.
func CanSendFrom(fd int) bool {
	var pipe [2]int
	if err := unix.Pipe2(pipe[:], unix.O_CLOEXEC); err != nil {
		return false
	}
	defer unix.Close(pipe[0])
	defer unix.Close(pipe[1])
	_, err := unix.Splice(fd, new(int64), pipe[1], nil, 1, 0) // sendfile does the same inside
	return err == nil
}
