package transport

// MaxBulkSize bounds a cargo, and so how long the session's other frames wait behind it.
const MaxBulkSize = 8 << 20

// BulkPayload is bytes that travel beside a frame, from and to the memory in which they belong. That spares
// a two-sided path the copies into the frame and out of it.
type BulkPayload struct {
	// Bytes is sent if Outgoing is set and the node asks for it. Otherwise it is room for what the node may send.
	Bytes    []byte
	Outgoing bool
	// Received is how much the node has sent.
	Received int
}

// BulkConn is a [Conn] that takes cargo.
type BulkConn interface {
	// SendWith is [Conn.Send]. The cargo is in use until the slot's next Receive returns.
	SendWith(slot, n int, cargo *BulkPayload) error
}

// BulkTransfer moves a frame's cargo at the node, during the call of its [Handler]. Once a call returns, with any
// result, nothing touches its bytes. An error ends the session.
type BulkTransfer interface {
	Send(p []byte) error
	// Receive reports false if the client has given up instead.
	Receive(p []byte) (filled bool, err error)
}
