// Package transport is what a path between a client and a node must do. A path
// moves bytes and knows no keys.
//
// Every path carries frames in a fixed number of slots: a slot holds one
// request and then its reply, which bounds all queues. The node starts on a
// session's frames one at a time, in the order sent, but may answer out of order.
// Some paths can also read and write the node's memory directly.
package transport

import (
	"context"
	"errors"

	"github.com/remotedram/remotedram/internal/transport/device"
)

// Slots is how many frames a session can have in flight.
const Slots = 16

// Secret binds a path to a session.
type Secret [16]byte

var (
	// ErrShutDown is the failure of a path that this side ended.
	ErrShutDown = errors.New("session ended")
	// ErrPeerGone is the failure of a path that the other side ended, or left.
	ErrPeerGone = errors.New("connection lost")
	// ErrOutside is an address that is not in the node's memory.
	ErrOutside = errors.New("address outside the node's memory")
	// ErrUnregistered is a device's buffer that a NIC has refused.
	ErrUnregistered = errors.New("the buffer cannot be registered")
)

// Conn is the client's end of a path. Different slots may be used concurrently.
type Conn interface {
	// FrameSize is the most bytes in a frame, either way.
	FrameSize() int
	// Buffer returns an empty slice, of capacity FrameSize, to build a slot's request in.
	Buffer(slot int) []byte
	// Send sends the first n bytes of the slot's buffer. It does not wait for the node.
	Send(slot, n int) error
	// Receive waits for the slot's reply, which is valid until the slot's next Send.
	// After ctx ends it may be called again.
	Receive(ctx context.Context, slot int) ([]byte, error)
	// Memory returns nil if the path is two-sided.
	Memory() Memory
	// ShutDown makes all calls fail, those under way too. It may be repeated.
	ShutDown()
	// Close frees the path, after ShutDown, once nothing uses it.
	Close()
}

// Piece pairs a buffer with as many bytes of the node's memory.
type Piece struct {
	Addr uint64
	Buf  []byte
}

// Memory is a node's memory, reached without its CPU. Once a call returns, with
// any result, nothing touches its buffers.
type Memory interface {
	// Read fills the pieces, in any order, but after all earlier Reads that returned.
	Read(ctx context.Context, pieces []Piece) error
	// Write returns once the pieces are in the node's memory.
	Write(ctx context.Context, pieces []Piece) error
}

// Mapped is a [Memory] that lies in this process's own addresses.
type Mapped interface {
	Memory
	// Slice returns the memory itself, valid until [Conn.Close].
	Slice(addr, length uint64, writable bool) ([]byte, error)
	// GiveBack tells the node of an ended session that these loans are no longer
	// touched, though others may be. It is best effort: Close gives back all.
	GiveBack(handles []uint64)
}

// DeviceMemory is a [Memory] whose NIC may be able to use a device's buffers in place.
type DeviceMemory interface {
	// MoveDevice is Read or Write for pieces on a device. After [ErrUnregistered] some may have moved, and the path still works.
	MoveDevice(ctx context.Context, d *device.Device, pieces []Piece, write bool) error
	// Registered reports whether the user has registered b.
	Registered(b []byte) bool
}

// Handler appends the answer to a request frame to reply, within its capacity.
// If that needs a wait, it returns a [DeferredReply] instead. An error ends the session.
// dock is nil on a path that takes no cargo.
type Handler func(request, reply []byte, dock BulkTransfer) ([]byte, DeferredReply, error)

// Link is the node's end of a path.
type Link interface {
	// Serve handles frames until ctx ends or something fails.
	Serve(ctx context.Context, handle Handler) error
	// Fence frees the link, whether or not it served. It returns once the client
	// provably cannot touch the node's memory through it, or when ctx ends.
	// Until then it passes on the handles of [Mapped.GiveBack].
	Fence(ctx context.Context, givenBack func(handle uint64))
}
