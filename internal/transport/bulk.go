package transport

// MaxBulkSize is the size limit of a bulk payload. It bounds how long the session's other frames wait behind one.
const MaxBulkSize = 8 << 20

// BulkPayload is a large value that travels beside a frame instead of inside it. It is sent from the memory where it
// already lies and received into its final place, which spares a two-sided path the copies into and out of the frame.
type BulkPayload struct {
	// Bytes is the data to send if Outgoing is set. It is sent only if the node asks for it. Otherwise Bytes is the
	// buffer for whatever payload the node sends.
	Bytes    []byte
	Outgoing bool
	// Received is the number of bytes that the node has sent. [Conn.Receive] sets it.
	Received int
}

// BulkConn is implemented by a [Conn] that supports bulk payloads.
type BulkConn interface {
	// SendWith is like [Conn.Send], and attaches a payload to the slot. The path uses the payload until the slot's next
	// Receive returns.
	SendWith(slot, n int, bulk *BulkPayload) error
}

// BulkTransfer moves a frame's bulk payload at the node. It is valid only during the [Handler] call that received it.
// Once a method returns, with any result, nothing touches p. An error ends the session.
type BulkTransfer interface {
	// Send sends p to the client, ahead of the frame's reply.
	Send(p []byte) error
	// Receive asks the client for its payload and receives it into p. It reports false if the client sent less, as it
	// does when its call has been cancelled.
	Receive(p []byte) (filled bool, err error)
}
