//go:build ucx

package ucx

import (
	"context"
	"fmt"
	"hash/fnv"
	"log/slog"
	"net/netip"
	"slices"

	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/ucx/binding"
	"github.com/remotedram/remotedram/proto"
)

// Host is a node's UCX state, which all its sessions share: the contexts, and the registrations of the node's memory.
// It is safe for concurrent use, since only tcp changes after [NewHost].
type Host struct {
	modes   []proto.UCXMode
	devices []string
	tcp     tcpContexts

	// oneSided is nil if the node offers no one-sided mode. Otherwise the regions cover the node's memory in order, and
	// each has one registration.
	oneSided      *binding.Context
	registrations []*binding.Registration
	regions       []*proto.Region
}

// NewHost decides which modes the node offers, and registers the node's memory with its RDMA devices, if it has any. If
// those devices cannot be opened and the user has not demanded RDMA, the node serves without them.
func NewHost(config HostConfig, log *slog.Logger) (*Host, error) {
	h := &Host{modes: []proto.UCXMode{proto.UCXMode_UCX_MODE_TCP}}
	choice := Emulated
	var devices []string
	var err error
	if !config.EmulateOn.IsValid() {
		devices, err = SelectDevices(config.Devices)
		if err != nil {
			return nil, err
		}
		rdma, takesTCP, err := config.offer(devices)
		if err != nil {
			return nil, err
		} else if !takesTCP {
			h.modes = nil
		}
		if len(devices) == 0 || len(rdma) == 0 {
			return h, nil
		}
		choice = rdma[0]
	}
	h.oneSided, err = newOneSidedContext(choice, nil, devices, config.EmulateOn)
	if err != nil {
		if config.DemandsRDMA() || choice == Emulated {
			return nil, err
		}
		// A container often sees its host's devices without being able to open them.
		log.Warn("serving without RDMA", "reason", err)
		return h, nil
	}
	if err := registerRegions(config.Space, config.MaxRegion, h.register); err != nil {
		h.Close()
		return nil, fmt.Errorf("RDMA needs pinned memory (`--devices none` does without): %w",
			memory.ExplainPin(uint64(len(config.Space)), err))
	}
	h.modes, h.devices = slices.Insert(h.modes, 0, choice.Mode), devices
	return h, nil
}

// register registers the next region of the node's memory, and keeps its rkey for clients.
func (h *Host) register(region []byte) error {
	registration, err := h.oneSided.Register(region)
	if err != nil {
		return err
	}
	rkey, err := registration.Pack()
	if err != nil {
		registration.Close()
		return err
	}
	h.registrations = append(h.registrations, registration)
	h.regions = append(h.regions, &proto.Region{Address: uint64(memory.Address(region)), Length: uint64(len(region)), Rkey: rkey})
	return nil
}

// Modes returns the modes that the node offers, best first. The caller must not change the slice.
func (h *Host) Modes() []proto.UCXMode { return h.modes }

// Devices returns the RDMA ports in use.
func (h *Host) Devices() []string { return h.devices }

// Regions returns the number of registrations that cover the node's memory.
func (h *Host) Regions() int { return len(h.regions) }

// Digest returns a hash of the regions and their rkeys. Gossip carries it, so that other nodes notice stale rkeys.
func (h *Host) Digest() uint64 {
	digest := fnv.New64a()
	for _, region := range h.regions {
		_, _ = fmt.Fprintf(digest, "%x %x %x,", region.GetAddress(), region.GetLength(), region.GetRkey())
	}
	return digest.Sum64()
}

// Accept creates the node's worker for a session and connects it to the client's. local is the address at which the
// client reached the node. The caller sends the response to the client, and must eventually fence the link.
//
// The response of a one-sided mode grants access to all of the node's memory, so the caller must check first that the
// session may use the mode.
func (h *Host) Accept(request *proto.AttachUCX, local netip.Addr, secret transport.Secret) (transport.Link, *proto.AttachedUCX, error) {
	mode := request.GetMode()
	if !slices.Contains(h.modes, mode) {
		return nil, nil, fmt.Errorf("the node does not offer %v", mode)
	}
	response := &proto.AttachedUCX{Regions: h.regions}
	context := h.oneSided
	var err error
	if mode == proto.UCXMode_UCX_MODE_TCP {
		response.Regions = nil
		context, err = h.tcp.forAddress(local)
		if err != nil {
			return nil, nil, err
		}
	}
	link, err := context.NewLink(secret, frameSize, &transport.NodeSpinner)
	if err != nil {
		return nil, nil, err
	}
	err = link.Connect(request.GetWorkerAddress())
	if err == nil {
		response.WorkerAddress, err = link.Address()
	}
	if err != nil {
		link.Close()
		return nil, nil, err
	}
	return nodeLink{link}, response, nil
}

// Close ends all registrations and contexts. Every link must have been fenced first.
func (h *Host) Close() {
	for _, registration := range h.registrations {
		registration.Close()
	}
	if h.oneSided != nil {
		h.oneSided.Close()
	}
	h.tcp.close()
}

// nodeLink is the node's end of the path. It implements [transport.Link].
type nodeLink struct{ link *binding.Link }

func (l nodeLink) Serve(ctx context.Context, handler transport.Handler) error {
	var deferredSender transport.DeferredSender
	// A send fails only if the link has failed, which the loop then notices too.
	send := func(slot int, answer []byte) { _ = l.link.Send(slot, len(append(l.link.Outbox(slot), answer...))) }
	deferredSender.Init(transport.Slots, send, func() {})
	defer deferredSender.Close()
	for ctx.Err() == nil {
		slot, err := l.link.Next(ctx)
		if err != nil {
			return err
		}
		request, err := l.link.Receive(ctx, slot)
		if err != nil {
			return err
		}
		reply, deferred, err := handler.Handle(request, l.link.Outbox(slot), nil)
		// Free the inbox before replying, since the client may reuse the slot as soon as it has the reply.
		l.link.Discard(slot)
		if deferred != nil {
			err = deferredSender.Start(slot, deferred)
			handler.Flush()
		} else if err == nil {
			err = l.link.Send(slot, len(reply))
		}
		if err != nil {
			return err
		}
	}
	return ctx.Err()
}

// Fence destroys the session's worker, which needs no help from the client and so does not wait for it.
func (l nodeLink) Fence(context.Context, func(uint64)) { l.link.Close() }
