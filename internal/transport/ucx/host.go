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

// Host is a node's end of the path: its contexts and its registered memory.
type Host struct {
	modes   []proto.UCXMode
	devices []string
	tcp     tcpContexts

	oneSided      *binding.Context
	registrations []*binding.Registration
	regions       []*proto.Region
}

// NewHost registers the node's memory with its RDMA devices, if it has any.
func NewHost(config HostConfig, log *slog.Logger) (*Host, error) {
	h, choice := &Host{modes: []proto.UCXMode{proto.UCXMode_UCX_MODE_TCP}}, Emulated
	var devices []string
	var err error
	if !config.EmulateOn.IsValid() {
		if devices, err = SelectDevices(config.Devices); err != nil {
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
	if h.oneSided, err = newOneSidedContext(choice, nil, devices, config.EmulateOn); err != nil {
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

// Modes returns what the node offers, best first.
func (h *Host) Modes() []proto.UCXMode { return h.modes }

// Devices returns the RDMA ports in use.
func (h *Host) Devices() []string { return h.devices }

// Regions returns how many pieces of memory are registered.
func (h *Host) Regions() int { return len(h.regions) }

// Digest changes whenever the regions or their rkeys do.
func (h *Host) Digest() uint64 {
	digest := fnv.New64a()
	for _, region := range h.regions {
		_, _ = fmt.Fprintf(digest, "%x %x %x,", region.GetAddress(), region.GetLength(), region.GetRkey())
	}
	return digest.Sum64()
}

// Accept creates a session's worker. local is the address that its client reached.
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
		if context, err = h.tcp.on(local); err != nil {
			return nil, nil, err
		}
	}
	link, err := context.NewLink(secret, frameSize(mode), &transport.NodeSpinner)
	if err != nil {
		return nil, nil, err
	}
	if err = link.Connect(request.GetWorkerAddress()); err == nil {
		response.WorkerAddress, err = link.Address()
	}
	if err != nil {
		link.Close()
		return nil, nil, err
	}
	return nodeLink{link, mode == proto.UCXMode_UCX_MODE_TCP}, response, nil
}

// Close ends UCX, after every link has been fenced.
func (h *Host) Close() {
	for _, registration := range h.registrations {
		registration.Close()
	}
	if h.oneSided != nil {
		h.oneSided.Close()
	}
	h.tcp.close()
}

type nodeLink struct {
	link       *binding.Link
	takesCargo bool
}

func (l nodeLink) Serve(ctx context.Context, handle transport.Handler) error {
	var late transport.DeferredSender
	defer late.Close()
	var docks [transport.Slots]transport.BulkTransfer
	for slot := 0; slot < len(docks) && l.takesCargo; slot++ {
		docks[slot] = &dock{ctx, l.link, slot}
	}
	for ctx.Err() == nil {
		slot, err := l.link.Next(ctx)
		if err != nil {
			return err
		}
		request, err := l.link.Receive(ctx, slot, nil)
		if err != nil {
			return err
		}
		reply, later, err := handle(request, l.link.Outbox(slot), docks[slot])
		if l.link.Discard(slot); later != nil {
			// If that send fails, so does this loop's next call.
			err = late.Go(later, func(answer []byte) { _ = l.link.Send(slot, len(append(l.link.Outbox(slot), answer...))) })
		} else if err == nil {
			err = l.link.Send(slot, len(reply))
		}
		if err != nil {
			return err
		}
	}
	return ctx.Err()
}

func (l nodeLink) Fence(context.Context, func(uint64)) { l.link.Close() }
