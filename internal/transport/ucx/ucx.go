// Package ucx is the path over the UCX library. It is one-sided on RDMA devices. It also works over TCP, two-sided,
// for a caller that names it; package tcp is faster there. Frames are UCX active messages in both modes.
//
// Package binding makes the calls into UCX, and this package holds the policy: which devices and transports to use, how
// to configure UCX, and how to split a transfer. Without the build tag "ucx", the stubs in absent.go offer no path.
//
// [Fabric] is the client's side and [Host] is the node's. To connect, each side creates a UCX worker for the session,
// and the two exchange their workers' addresses over the session's gRPC stream. In a one-sided mode the node also sends
// an rkey for each region of its memory.
//
// The package keeps these invariants:
//
//   - RDMA and TCP use separate UCX contexts. The TCP context has no RMA feature and its sessions get no rkeys, because
//     over TCP UCX emulates RMA without checking rkeys or bounds. Only --emulate-rdma uses that emulation.
//   - Each session has its own worker at the node. Destroying the worker fences that one client, without its help.
//     Closing the endpoint would not be enough, since the client could connect a new one.
//   - RMA uses only registered memory. Other buffers are copied through registered bounce buffers.
//
// The locks are Fabric.mu, tcpContexts.mu and gaudiMu. None is taken while another is held, or
// together with the lock of a binding.Link. Fabric.mu is held while buffers are located and registered, so it comes
// before the locks of the device locator and the accelerators' drivers.
package ucx

import (
	"context"
	"errors"
	"net/netip"

	"github.com/remotedram/remotedram/proto"
)

// ErrNotBuilt is returned for anything that needs UCX, in a program that was built without it.
var ErrNotBuilt = errors.New("this program was built without UCX; build it with `make build`, or install UCX and use `go build -tags ucx`")

// HostConfig configures the node's side of the path.
type HostConfig struct {
	// Space is the node's memory, which one-sided clients read and write.
	Space []byte
	// MaxRegion is the size limit of one registration. A larger space is registered as several regions.
	MaxRegion uint64
	Preference
	// EmulateOn, if valid, makes the node offer emulated one-sided access over TCP, on the interface that has this
	// address. Any client can then crash the node, so this is only for development and tests.
	EmulateOn netip.Addr
}

// Counts describes a client's one-sided operations.
type Counts struct {
	// Reads and Writes count RMA operations. Batches counts the batches in which they were posted.
	Reads, Writes, Batches uint64
	// CopiedBytes counts the bytes that went through a bounce buffer.
	CopiedBytes uint64
}

// Attach carries a client's request to the node's [Host.Accept], and returns the node's answer.
type Attach func(context.Context, *proto.AttachUCX) (*proto.AttachedUCX, error)
