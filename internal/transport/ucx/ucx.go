// Package ucx is the path over the UCX library. It is one-sided on RDMA devices. It also works over TCP, two-sided,
// for a caller that names it; package tcp is faster there. Frames are UCX active messages in both modes.
//
// Package binding makes the calls into UCX, and this package holds the policy: which devices and transports to use, how
// to configure UCX, and how to split a transfer. Without the build tag "ucx", the stubs in absent.go offer no path.
//
// [Fabric] is the client's side and [Host] is the node's. Each has a UCX context for each NIC, and on it a few workers that
// all sessions share. A session has one or more rails, each a pair of endpoints between a NIC of the client and one of the
// node. To make them, the two exchange their workers' addresses over the session's gRPC stream. In a one-sided mode the node
// also sends an rkey for each region of its memory.
//
//	devices.go, preference.go, contexts.go   which NICs and transports to use, and UCX's settings
//	nic.go, workers.go, topology.go          a NIC, its workers, and its distance to a buffer
//	link.go, rails.go                        a session's rails, at either end
//	messages.go, resend.go                   its requests and replies
//	fabric.go, dial.go, conn.go, buffers.go  the client
//	memory.go, transfer.go, batch.go         the client's one-sided reads and writes
//	host.go, node_link.go, pull.go, words.go the node
//	regions.go, registered_space.go          the registrations of the node's memory
//
// The package keeps these invariants:
//
//   - Nobody writes another process's memory. For a write, the node reads the client's. So the node knows when the bytes have
//     landed, and a session that has ended can change nothing.
//   - A read of pinned memory counts only if the session's word shows afterwards that the session has lasted.
//   - A session goes on while it has a rail. No request is lost, repeated or reordered when one fails.
//   - RDMA and TCP use separate UCX contexts. The TCP context has no RMA feature and its sessions get no rkeys, because
//     over TCP UCX emulates RMA without checking rkeys or bounds. Only --emulate-rdma uses that emulation.
//   - RMA uses only registered memory. Other buffers are copied through registered bounce buffers.
//
// workerPool.mu comes before the lock of a binding.Worker, and that before link.mu. Fabric.mu is held while buffers are located
// and registered, so it comes before the locks of the device locator and the accelerators' drivers, and before workerPool.mu.
// interfaces.mu, nic.bounceMu, wordTable.mu and gaudiMu are not held together with any of those.
package ucx

import (
	"context"
	"errors"
	"net/netip"
	"slices"

	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/proto"
)

// ErrNotBuilt is returned for anything that needs UCX, in a program that was built without it.
var ErrNotBuilt = errors.New("this program was built without UCX; build it with `make build`, or install UCX and use `go build -tags ucx`")

// HostConfig configures the node's side of the path.
type HostConfig struct {
	// Space is the node's memory, which one-sided clients read.
	Space *memory.Space
	// MaxRegion is the size limit of one registration. A larger space is registered as several regions.
	MaxRegion uint64
	Preference
	// EmulateOn, if valid, makes the node offer emulated one-sided access over TCP, on the interface that has this
	// address. Any client can then crash the node, so this is only for development and tests.
	EmulateOn netip.Addr
}

// CheckNames returns the error that [NewHost] would return for a device or a transport that this host lacks. It needs no Space.
func (c HostConfig) CheckNames() error {
	if !Built && c.DemandsRDMA() {
		return ErrNotBuilt
	}
	if !Built || c.EmulateOn.IsValid() {
		return nil
	}
	ports, err := SelectDevices(c.Devices)
	if err != nil {
		return err
	}
	_, err = c.Choices(ports)
	return err
}

// Counts describes a client's one-sided operations.
type Counts struct {
	// Reads counts RMA reads, and Writes the pieces that nodes were asked to pull. Batches counts the batches of both.
	Reads, Writes, Batches uint64
	// CopiedBytes counts the bytes that went through a bounce buffer.
	CopiedBytes uint64
}

// Target is the session for which [Fabric.Dial] makes a path.
type Target struct {
	// Incarnation identifies the node.
	Incarnation uint64
	// Local is this end's address on the session's gRPC connection. It selects the interface for TCP.
	Local  netip.Addr
	Secret transport.Secret
	// Attach carries the client's request to the node's [Host.Accept], and returns the node's answer.
	Attach func(context.Context, *proto.AttachUCX) (*proto.AttachedUCX, error)
}

// MergeNICs adds the counts of more to those of all, by the NICs' names, and returns the result. It may change both.
func MergeNICs(all, more []*proto.NICStatus) []*proto.NICStatus {
	for _, n := range more {
		i := slices.IndexFunc(all, func(other *proto.NICStatus) bool { return other.GetName() == n.GetName() })
		if i < 0 {
			all = append(all, n)
			continue
		}
		all[i].LockedBytes += n.GetLockedBytes()
		all[i].Sessions += n.GetSessions()
		all[i].MovedBytes += n.GetMovedBytes()
		all[i].Failures += n.GetFailures()
	}
	return all
}
