package nodeconn

import (
	"context"
	"errors"
	"time"

	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/wire"
	"github.com/remotedram/remotedram/internal/transport"
)

// Receiver is given the reply to each request of a call, in order. It must not keep the bytes of a reply, and an error
// from it ends the session.
type Receiver func(i int, reply request.Reply) error

// call is a series of requests on their way through frames.
type call struct {
	requests  []request.Request
	frameSize int
	protocol  compat.Version
	// The latest frame had requests[answered:framed]. The node may answer only the first of them, and the next frame then
	// starts with the others.
	answered, framed int
	// replyID is set while the node has deferred the replies to that frame. The next frames only ask for them.
	replyID uint64
}

func (s *Session) newCall(requests []request.Request) call {
	return call{requests: requests, frameSize: s.frameSize, protocol: s.Control.Protocol}
}

// encode appends the call's next frame.
func (c *call) encode(frame []byte) []byte {
	if c.replyID != 0 {
		return request.Append(frame, &request.Collect{ReplyID: c.replyID}, c.protocol)
	}
	for c.framed = c.answered; c.framed < len(c.requests); c.framed++ {
		longer, fits := request.AppendWithin(frame, c.requests[c.framed], c.protocol, c.frameSize)
		if !fits {
			break
		}
		frame = longer
	}
	return frame
}

// decode reads the reply to that frame.
func (c *call) decode(frame []byte, receive Receiver) (err error) {
	for first := true; first || len(frame) > 0; first = false {
		var reply request.Reply
		frame, err = reply.Decode(frame, c.protocol)
		if err != nil || c.answered == c.framed {
			return wire.ErrMalformed
		}
		c.replyID = reply.ReplyID
		if c.replyID != 0 {
			return nil
		}
		if err := receive(c.answered, reply); err != nil {
			return err
		}
		c.answered++
	}
	return nil
}

// Call runs requests in order, in as few frames as it can, and gives each reply to receive.
//
// After an error, the node may have run requests[answered:sent] without an answer coming back. It has not seen any later
// ones.
func (s *Session) Call(ctx context.Context, requests []request.Request, receive Receiver) (answered, sent int, err error) {
	return s.complete(ctx, new(s.newCall(requests)), receive)
}

// minCollectPause and maxCollectPause are the first and the longest pause before asking for deferred replies.
const minCollectPause, maxCollectPause = time.Millisecond, 20 * time.Millisecond

// complete sends a call's remaining frames, one after another. Its results are those of [Session.Call].
func (s *Session) complete(ctx context.Context, c *call, receive Receiver) (answered, sent int, err error) {
	pauses := retry.NewBackoff(minCollectPause, maxCollectPause)
	for c.answered < len(c.requests) {
		collecting := c.replyID != 0
		if collecting {
			_ = retry.Sleep(ctx, pauses.NextBackOff()) // the exchange reports the end of ctx
		}
		frameSent, err := s.exchange(ctx, c, receive)
		if err != nil && (frameSent || collecting) {
			return c.answered, c.framed, s.Fail(ctx, err)
		} else if err != nil {
			return c.answered, c.answered, s.Fail(ctx, err)
		}
	}
	return c.answered, c.answered, nil
}

// exchange sends one frame and decodes its reply. sent is whether the node may have received the frame.
func (s *Session) exchange(ctx context.Context, c *call, receive Receiver) (sent bool, err error) {
	if s.Control.Alive.Err() != nil {
		return false, transport.ErrShutDown
	}
	s.dialer.frames.Add(1)
	return s.caller.Call(ctx, c.encode, func(frame []byte) error { return c.decode(frame, receive) })
}

// CallBulk runs one request with a bulk payload, on a path that supports them. Its results are those of [Session.Call].
// After [transport.ErrNoBulkConn] nothing has been sent, and the session goes on.
func (s *Session) CallBulk(ctx context.Context, payload *transport.BulkPayload, req request.Request, receive Receiver,
) (answered, sent int, err error) {
	if s.Control.Alive.Err() != nil {
		return 0, 0, s.Fail(ctx, transport.ErrShutDown)
	}
	c := new(s.newCall([]request.Request{req}))
	frameSent, err := s.bulk.CallBulk(ctx, payload, c.encode, func(frame []byte) error { return c.decode(frame, receive) })
	switch {
	case errors.Is(err, transport.ErrNoBulkConn):
		return 0, 0, err
	case err != nil && frameSent:
		return 0, 1, s.Fail(ctx, err)
	case err != nil:
		return 0, 0, s.Fail(ctx, err)
	}
	s.dialer.frames.Add(1)
	return s.complete(ctx, c, receive) // the reply may have been deferred
}

// StartedCall is a call whose first frame is on its way. It lets one goroutine have many calls in flight.
type StartedCall struct {
	call
	session *Session
	slot    int
}

// Start sends the first frame of a call, unless that would have to wait or fails. It reports whether it did. The caller
// must then call Await, and stay a user of the session until the call has ended.
func (s *Session) Start(c *StartedCall, requests []request.Request) (started bool) {
	*c = StartedCall{call: s.newCall(requests), session: s}
	c.slot, started = s.caller.Start(c.encode)
	if started {
		s.dialer.frames.Add(1)
	}
	return started
}

// Await waits for the reply to the first frame. It reports whether the call has ended, by an
// error or with all its replies. If it has not, Complete does the rest, which may take long.
func (c *StartedCall) Await(ctx context.Context, receive Receiver) (ended bool, err error) {
	err = c.session.caller.Finish(ctx, c.slot, func(frame []byte) error { return c.decode(frame, receive) })
	if err != nil {
		return true, c.session.Fail(ctx, err)
	}
	return c.answered == len(c.requests), nil
}

// Complete runs what is left of a call after Await.
func (c *StartedCall) Complete(ctx context.Context, receive Receiver) error {
	_, _, err := c.session.complete(ctx, &c.call, receive)
	return err
}
