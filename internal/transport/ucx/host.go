//go:build ucx

package ucx

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"log/slog"
	"net/netip"
	"slices"

	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/proto"
)

// Host is a node's UCX state, which all its sessions share: the NICs, and the registrations of the node's memory.
// It is safe for concurrent use, since only twoSided and words change after [NewHost].
type Host struct {
	modes    []proto.UCXMode
	twoSided interfaces

	// oneSided is empty if the node offers no one-sided mode. spaces has the node's memory as each of those NICs has it.
	oneSided []*nic
	spaces   []registeredSpace
	words    wordTable
}

// NewHost decides which modes the node offers, and registers the node's memory with its RDMA devices, if it has any. Unless
// the user has demanded them, the node serves without the devices that cannot be opened. It gives up if ctx ends.
func NewHost(ctx context.Context, config HostConfig, log *slog.Logger) (*Host, error) {
	h := &Host{modes: []proto.UCXMode{proto.UCXMode_UCX_MODE_TCP}, twoSided: interfaces{role: nodeRole()}}
	nics, mode, err := h.open(config, log)
	if err != nil {
		return nil, err
	} else if len(nics) == 0 {
		return h, nil
	}
	// Each registration counts against the limit on locked memory, so that may suffice for only the first NICs. They
	// take turns, so that they do not each get a part of it and all fail.
	var refusals []error
	for _, n := range nics {
		if err := h.add(ctx, n, config); err != nil {
			refusals = append(refusals, fmt.Errorf("%s: %w", n.name, memory.ExplainPin(uint64(len(config.Space.Bytes)), err)))
		}
	}
	if err := ctx.Err(); err != nil {
		h.Close()
		return nil, err
	}
	if len(h.oneSided) == 0 || len(refusals) > 0 && NamesDevices(config.Devices) {
		h.Close()
		return nil, fmt.Errorf("RDMA needs pinned memory, counted once for each NIC (`--devices none` does without): %w", refusals[0])
	} else if len(refusals) > 0 {
		log.Warn("serving without some RDMA devices, since each counts the memory as locked once more", "reason", errors.Join(refusals...))
	}
	h.modes, h.words.nics = slices.Insert(h.modes, 0, mode), h.oneSided
	return h, nil
}

// open opens the NICs for the node's one-sided mode, of which there may be none. It also withdraws the two-sided mode if the
// user's transports exclude it.
func (h *Host) open(config HostConfig, log *slog.Logger) ([]*nic, proto.UCXMode, error) {
	if config.EmulateOn.IsValid() {
		// Unlike a NIC, UCX's emulation reads a client's device memory only if this end has a driver for it too.
		nics, err := openEmulated(config.EmulateOn, driverTransports(), nodeRole())
		return nics, Emulated.Mode, err
	}
	ports, err := SelectDevices(config.Devices)
	if err != nil {
		return nil, 0, err
	}
	rdma, takesTCP, err := config.offer(ports)
	if !takesTCP {
		h.modes = nil
	}
	if err != nil || len(ports) == 0 || len(rdma) == 0 {
		return nil, 0, err
	}
	nics, err := openRDMA(ports, rdma[0].Transports, nil, nodeRole())
	switch {
	case err == nil:
	case NamesDevices(config.Devices) || len(nics) == 0 && config.DemandsRDMA():
		closeAll(nics)
		return nil, 0, err
	case len(nics) == 0:
		// A container often sees its host's devices without being able to open them.
		log.Warn("serving without RDMA", "reason", err)
	default:
		log.Warn("serving without some RDMA devices", "reason", err)
	}
	return nics, rdma[0].Mode, nil
}

// add registers the node's memory with a NIC, and takes the NIC into use. After an error it has closed the NIC.
func (h *Host) add(ctx context.Context, n *nic, config HostConfig) error {
	// A worker needs locked memory too, so the first is made while some is left.
	w, err := n.workers.acquire()
	var space registeredSpace
	if err == nil {
		w.release()
		space, err = registerSpace(ctx, n, config.Space, config.MaxRegion)
	}
	if err != nil {
		n.close()
		return err
	}
	h.oneSided, h.spaces = append(h.oneSided, n), append(h.spaces, space)
	return nil
}

// Modes returns the modes that the node offers, best first. The caller must not change the slice.
func (h *Host) Modes() []proto.UCXMode { return h.modes }

// NICs describes the RDMA ports in use, in order.
func (h *Host) NICs() []*proto.NICStatus {
	if !slices.Contains(h.modes, proto.UCXMode_UCX_MODE_RDMA) {
		return nil
	}
	return statusOf(h.oneSided)
}

// Regions returns the number of registrations that cover the node's memory on one NIC.
func (h *Host) Regions() int {
	if len(h.spaces) == 0 {
		return 0
	}
	return len(h.spaces[0].regions)
}

// Digest returns a hash of the regions and their rkeys. Gossip carries it, so that other nodes notice stale rkeys.
func (h *Host) Digest() uint64 {
	digest := fnv.New64a()
	for _, space := range h.spaces {
		for _, region := range space.regions {
			_, _ = fmt.Fprintf(digest, "%x %x %x,", region.GetAddress(), region.GetLength(), region.GetRkey())
		}
	}
	return digest.Sum64()
}

// Accept connects a session's rails. local is the address at which the client reached the node. The caller sends the response
// to the client, and must eventually fence the link.
//
// Every mode gives the client a way into all of the node's memory, so the caller must check first that the session may have it.
func (h *Host) Accept(request *proto.AttachUCX, local netip.Addr, secret transport.Secret) (transport.Link, *proto.AttachedUCX, error) {
	mode := request.GetMode()
	if !slices.Contains(h.modes, mode) {
		return nil, nil, fmt.Errorf("the node does not offer %v", mode)
	}
	served := &nodeLink{spaces: h.spaces}
	nics := h.oneSided
	var err error
	if mode == proto.UCXMode_UCX_MODE_TCP {
		served.spaces = nil
		nics, err = h.twoSided.forAddress(local)
	}
	if err == nil {
		served.link, err = newLink(nics, secret, true)
	}
	if err != nil {
		return nil, nil, err
	}
	err = served.link.connect(request.GetWorkers())
	if err == nil && served.spaces != nil {
		served.word, err = h.words.take()
	}
	if err != nil {
		served.link.close()
		return nil, nil, err
	}
	return served, served.response(), nil
}

// Close ends all registrations and contexts. Every link must have been fenced first.
func (h *Host) Close() {
	h.words.close()
	for _, space := range h.spaces {
		space.close()
	}
	closeAll(h.oneSided)
	h.twoSided.close()
}
