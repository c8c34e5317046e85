// Package transport defines how bytes move between a client and a node. It knows nothing of keys: the get and put
// protocols are written once, on top of the interfaces in this file. "Client" here means any caller of a node, which
// includes another node. The subpackages shm, ucx, tcp and grpc each implement one path: a way to reach a node.
//
// A path carries frames. A frame is an opaque message that holds a batch of requests, or the replies to them. A session
// has a fixed number of slots, and a slot carries one request frame and then its reply, so no queue in a transport can
// grow. A two-sided path carries only messages, and the node's CPU handles each one. On a one-sided path the client can
// also read the node's memory itself, and large writes bypass the frames.
//
//	client                                  node
//	Caller -> Conn  == frames ==>           Link -> Handler
//	          Memory == reads, writes ==>   the node's memory (one-sided paths only)
//
// Every path keeps these invariants:
//
//   - The node starts handling a session's frames one at a time, in the order in which they were sent. It may reply out
//     of order. Only the calls of a [BulkConn] are apart from that order.
//   - When a call returns, even after an error or a cancellation, nothing touches the caller's buffers any more.
//   - When [Link.Fence] returns before its context has ended, the client can no longer write the node's memory, nor take
//     what it reads there for its pinned value. So the node may reuse what the session had pinned or reserved. A timeout is
//     no such proof, because a stopped process may wake up and go on.
//   - Slot numbers, lengths and addresses that come from the peer are checked before they are used.
//
// Every path implements [Conn] and [Link], and a one-sided path also [Memory]. [Mapped], [DeviceMemory] and [BulkConn] are
// optional, and callers discover them by type assertion. "Add a transport" in docs/design.md has the steps to plug one in.
//
// The package has two locks, which are never held together. SlotPool.mu is a leaf. DeferredSender.mu is held while a
// deferred reply is sent, so it comes before any lock that a link takes to send.
package transport

import (
	"context"
	"errors"

	"github.com/remotedram/remotedram/internal/transport/device"
)

// Slots is the number of frames that a session can have in flight, on the paths that set memory aside for each slot.
const Slots = 16

// Secret is a random value that identifies a session. The client presents it to attach a path to that session.
type Secret [16]byte

var (
	// ErrShutDown means that this side has shut the path down.
	ErrShutDown = errors.New("session ended")
	// ErrPeerGone means that the other side has closed the path, or has died.
	ErrPeerGone = errors.New("connection lost")
	// ErrOutside means that an address range does not lie within the node's memory.
	ErrOutside = errors.New("address outside the node's memory")
	// ErrUnregistered means that the NIC refused to register a buffer in an accelerator's memory.
	ErrUnregistered = errors.New("the buffer cannot be registered")
)

// Conn is the client's end of a path. A slot goes through Buffer, Send, Receive and Discard, and only one goroutine may
// use it at a time. Different slots may be used concurrently. [Caller] assigns the slots to goroutines.
type Conn interface {
	// Slots returns the number of slots.
	Slots() int
	// FrameSize returns the size limit of a frame, in both directions.
	FrameSize() int
	// Buffer returns an empty slice, to which the caller appends the slot's request, up to FrameSize.
	Buffer(slot int) []byte
	// Send sends that request. It does not wait for the node. After an error the node has seen none of it.
	Send(slot int, frame []byte) error
	// Receive waits for the slot's reply, which stays valid until Discard. If ctx ends first, the slot is still in flight,
	// and Receive may be called again.
	Receive(ctx context.Context, slot int) ([]byte, error)
	// Discard ends the use of a slot that is not in flight, or whose path has failed.
	Discard(slot int)
	// Memory returns one-sided access to the node's memory, or nil if the path is two-sided.
	Memory() Memory
	// ShutDown makes pending and future calls fail. It may be called more than once, and from any goroutine.
	ShutDown()
	// Close frees the path's resources. Call it after ShutDown, once nothing uses the path or its memory.
	Close()
}

// Piece pairs a local buffer with len(Buf) bytes of the node's memory. Addr is an offset from the start of that memory.
type Piece struct {
	Addr uint64
	Buf  []byte
	// Handle names the pin or the reservation that those bytes belong to. It is 0 for a read that its caller validates.
	Handle uint64
}

// Memory is one-sided access to a node's memory. It is safe for concurrent use. Once a call returns, with any result,
// nothing writes to its buffers, and nothing that is read from them is stored.
type Memory interface {
	// Read fills the pieces' buffers. The bytes of one call may be read in any order, but all are read after the bytes
	// of any Read that has already returned. Readers rely on that when they validate a value by a second read. It does not
	// involve the node's CPU. It fails if the node may have freed the memory of a piece that has a Handle.
	Read(ctx context.Context, pieces []Piece) error
	// Write returns once the pieces are in the node's memory. Each must have the Handle of a reservation.
	Write(ctx context.Context, pieces []Piece) error
}

// Mapped is a [Memory] that is mapped into this process, so that values can be used in place.
type Mapped interface {
	Memory
	// Slice returns a range of the node's memory without copying it. The slice is valid until [Conn.Close].
	Slice(addr, length uint64, writable bool) ([]byte, error)
	// ReleaseHandles tells the node that the client no longer touches the memory behind these handles. It is for a session
	// that has ended but cannot be closed yet, because other slices are still in use. It is best effort, since
	// [Conn.Close] releases every handle.
	ReleaseHandles(handles []uint64)
}

// DeviceMemory is implemented by a [Memory] whose NIC may be able to reach an accelerator's memory directly.
type DeviceMemory interface {
	// MoveDevice is like Read or Write, for buffers that lie on the device d. After [ErrUnregistered] some of the
	// pieces may have been transferred. The path still works then, so the caller can retry through host memory.
	MoveDevice(ctx context.Context, d *device.Device, pieces []Piece, write bool) error
	// Registered reports whether b lies in a buffer that the user has registered with the NIC.
	Registered(b []byte) bool
}

// Handler handles a session's request frames at the node.
type Handler interface {
	// Handle handles one frame. It appends the answer to reply, within that slice's capacity, and returns the result. If
	// answering would block, it returns a [DeferredReply] instead, so that the link can go on to the next frame. The link
	// reuses request and reply, so the handler must not keep them. An error ends the session.
	//
	// bulk is nil unless the frame is that of a bulk call. Bulk calls are handled concurrently with all other frames, and
	// an error that comes from bulk ends only the call.
	Handle(request, reply []byte, bulk BulkTransfer) ([]byte, DeferredReply, error)
	// Flush starts the work that deferred replies have left queued, in case more frames would join it. The link calls it
	// before it waits for the client or stops, and at least once for as many frames as it has slots. It does not block.
	Flush()
}

// Filler is implemented by a [Handler] that lets its link fill reservations. It is for a path on which the node carries out
// the client's [Memory.Write], by reading the client's memory.
type Filler interface {
	// BeginFill returns length bytes of a reservation, from the offset addr in the node's memory. They are not freed, moved or
	// committed until end is called, which the link must do before Serve returns. filled says whether all of them have been
	// written. An error ends the session.
	BeginFill(handle, addr, length uint64) (part []byte, end func(filled bool), err error)
}

// Link is the node's end of a path. The node calls Serve at most once, and then Fence.
type Link interface {
	// Serve passes each frame to the handler and sends its reply, until ctx ends or something fails.
	Serve(ctx context.Context, handler Handler) error
	// Fence frees the link, whether or not Serve was called. It returns once the node may reuse the session's
	// memory, or when ctx ends. While it waits, it calls release for each handle that the
	// client passes to [Mapped.ReleaseHandles].
	Fence(ctx context.Context, release func(handle uint64))
}
