// Package ucx is the path over UCX: one-sided on RDMA devices, two-sided over TCP.
//
// The two use separate UCX contexts, because over TCP UCX emulates RMA with no
// check of rkey or bounds. Each session has a worker of its own at the node, so
// ending it fences exactly that client, and needs no help from it.
package ucx

import (
	"context"
	"errors"
	"net/netip"

	"github.com/remotedram/remotedram/proto"
)

// ErrNotBuilt is the answer of a program that was built without UCX.
var ErrNotBuilt = errors.New("this program was built without UCX; build it with `make build`, or install UCX and use `go build -tags ucx`")

// HostConfig sets up a node's end.
type HostConfig struct {
	Space []byte
	// MaxRegion is the most memory to register at once.
	MaxRegion uint64
	Preference
	// EmulateOn, if valid, offers one-sided access over TCP on its interface.
	// Any client can then crash the node, so this is for tests.
	EmulateOn netip.Addr
}

// Counts is what a client has done one-sided.
type Counts struct {
	// A round is reads or writes that are under way together.
	Reads, Writes, Rounds uint64
	// CopiedBytes went through a bounce buffer.
	CopiedBytes uint64
}

// Attach carries a client's request to the node's [Host.Accept], and the answer back.
type Attach func(context.Context, *proto.AttachUCX) (*proto.AttachedUCX, error)
