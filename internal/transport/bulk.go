package transport

import (
	"context"
	"errors"
	"time"
)

// MaxBulkSize is the size limit of a bulk payload. A longer value is cut into several, which can travel side by side.
const MaxBulkSize = 32 << 20

// ErrNoBulkConn says that a bulk call has not been sent, because it has found no connection. The path still works, so
// the caller can use frames instead.
var ErrNoBulkConn = errors.New("no bulk connection is free")

// BulkPayload is a large value that travels beside a frame instead of inside it. It is sent from the memory where it
// already lies and received into its final place, which spares a two-sided path the copies into and out of the frame.
type BulkPayload struct {
	// Bytes is the data to send if Outgoing is set. Otherwise it is the buffer for whatever payload the node sends.
	Bytes    []byte
	Outgoing bool
	// WaitForConn has the call wait for a bulk connection that is in use, if there is no other.
	WaitForConn bool
	// Received is the number of bytes that the node has sent.
	Received int
}

// BulkConn is implemented by a [Conn] that supports bulk payloads. It is safe for concurrent use.
//
// A bulk call has a connection to itself and takes no slot. So it holds up no other call, and it is not in order with
// the session's other frames: one that is sent after a bulk call was cancelled may overtake it.
type BulkConn interface {
	// CallBulk is like [Caller.Call], with a payload. The bytes that it has received count only if it succeeds.
	CallBulk(ctx context.Context, payload *BulkPayload, encode func([]byte) []byte, decode func([]byte) error) (sent bool, err error)
	// AwaitAbandoned waits until the node has finished with all bulk calls that have been cancelled so far.
	AwaitAbandoned(ctx context.Context) error
	// RoundTrip returns the shortest round trip to the node that has been seen, or 0 if that is not known.
	RoundTrip() time.Duration
}

// BulkTransfer moves a bulk call's payload at the node. It is valid only during the call of [Handler.Handle] that
// received it. Its methods wait for the client, and once one returns, with any result, nothing writes to p.
type BulkTransfer interface {
	// Remaining returns how much of the client's payload has not been received. The link drops what the handler leaves.
	Remaining() int
	// Receive fills p with the next bytes of the client's payload. p must be no longer than Remaining.
	Receive(p []byte) error
	// Answer ends a call that has no payload of its own. It sends p as the payload, and then the reply, in place of the one that
	// the handler returns. p lies at addr in the node's memory, and must not change until Answer returns.
	Answer(reply, p []byte, addr uint64) error
}
