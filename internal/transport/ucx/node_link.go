//go:build ucx

package ucx

import (
	"context"
	"sync"

	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/proto"
)

// nodeLink is the node's end of the path. It implements [transport.Link].
type nodeLink struct {
	link *link
	// spaces, which is by NIC, and word are nil in the two-sided mode.
	spaces []registeredSpace
	word   *word
	// pulls has the goroutines that wait for the reads of pulls.
	pulls sync.WaitGroup
}

// response returns what the client needs to connect its end.
func (l *nodeLink) response() *proto.AttachedUCX {
	response := &proto.AttachedUCX{}
	for i, worker := range l.link.describeWorkers() {
		n := &proto.AttachedNIC{Worker: worker}
		if l.word != nil {
			n.Regions, n.Word, response.Word = l.spaces[i].regions, l.word.regions[i], l.word.cell.Load()
		}
		response.Nics = append(response.Nics, n)
	}
	return response
}

// Serve returns only once the session's pulls have ended, so nothing writes to its reservations afterwards.
func (l *nodeLink) Serve(ctx context.Context, handler transport.Handler) (err error) {
	defer l.pulls.Wait()
	defer l.link.shutDown()
	var deferredSender transport.DeferredSender
	deferredSender.Init(transport.Slots, l.link.sendReply, func() {})
	defer deferredSender.Close()
	for err == nil && ctx.Err() == nil {
		var slot int
		var request []byte
		slot, request, err = l.link.nextRequest(ctx)
		switch {
		case err != nil:
		case slot < transport.Slots:
			err = l.serveFrame(slot, request, handler, &deferredSender)
		default:
			err = l.startPull(ctx, slot, request, handler)
		}
	}
	if err != nil {
		return err
	}
	return ctx.Err()
}

// replyBuffers are shared by all sessions, so that an idle one has none.
var replyBuffers = sync.Pool{New: func() any { return new([frameSize]byte) }}

func (l *nodeLink) serveFrame(slot int, request []byte, handler transport.Handler, deferredSender *transport.DeferredSender) error {
	buffer := replyBuffers.Get().(*[frameSize]byte)
	defer replyBuffers.Put(buffer)
	reply, deferred, err := handler.Handle(request, buffer[:0], nil)
	if deferred != nil {
		defer handler.Flush()
		return deferredSender.Start(slot, deferred)
	} else if err == nil {
		l.link.sendReply(slot, reply)
	}
	return err
}

// Fence does not wait. The client never writes the node's memory, and its word tells it that what it reads no longer counts.
func (l *nodeLink) Fence(context.Context, func(uint64)) {
	if l.word != nil {
		l.word.clear()
	}
	l.link.close()
}
