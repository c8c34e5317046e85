package nodeconn

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"

	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/device"
	"github.com/remotedram/remotedram/internal/transport/ucx"
	"github.com/remotedram/remotedram/kvstore"
)

// Locate returns the device that b is on, or nil for the host. stated is the type of memory that the user has given, if
// any. Locate refuses memory that is on no known device and that the host cannot read.
func (d *Dialer) Locate(b []byte, stated kvstore.MemoryType) (found *device.Device, err error) {
	switch {
	case len(b) == 0 || stated == kvstore.MemoryHost:
		return nil, nil
	case stated == kvstore.MemoryGaudi:
		ucx.FindGaudi()
		return ucx.Locator().Locate(b, stated)
	case stated != kvstore.MemoryAuto:
		return ucx.Locator().Locate(b, stated)
	case d.ucx.HostMemory || len(ucx.Locator().Drivers) == 0:
		return nil, device.CheckHost(b)
	}
	// The device of a registered buffer is already known, which spares a call to the drivers.
	found, registered := d.fabric.FindRegistered(b)
	if !registered {
		found, err = ucx.Locator().Locate(b, stated)
	}
	if found == nil && err == nil {
		return nil, device.CheckHost(b)
	}
	return found, err
}

// Devices has the device of each of several buffers, with nil for one on the host. The slice itself is nil if all are
// on the host, so that the common case allocates nothing.
type Devices []*device.Device

// LocateAll is [Dialer.Locate] for count buffers.
func (d *Dialer) LocateAll(stated kvstore.MemoryType, count int, buffer func(int) []byte) (all Devices, _ error) {
	for i := range count {
		found, err := d.Locate(buffer(i), stated)
		if err != nil {
			return nil, err
		} else if found == nil {
			continue
		} else if all == nil {
			all = make(Devices, count)
		}
		all[i] = found
	}
	return all, nil
}

// Of returns the device of one buffer, or nil for the host.
func (all Devices) Of(buffer int) *device.Device {
	if all == nil {
		return nil
	}
	return all[buffer]
}

// CanCopy reports whether bytes that have come to the host can be copied on to all the buffers.
func (all Devices) CanCopy() bool {
	return !slices.ContainsFunc(all, func(d *device.Device) bool { return d != nil && !d.Driver.CanCopy() })
}

// Route is how a device's bytes reach a node.
type Route string

// Direct bytes move between the device and the node's memory in one step. Staged bytes pass through a buffer on the host.
const (
	Direct  Route = "direct"
	Staged  Route = "staged"
	NoRoute Route = "none"
)

// RouteOf returns the best route on a path, and why it is that one.
func RouteOf(path Path, d *device.Device) (Route, string) {
	direct, reason := false, "the "+path.Name+" path is two-sided, and carries only the host's memory"
	overRDMA := path.OneSided || path.Emulated
	switch {
	case path.Name == pathShm && d.Driver.KeepsPins():
		reason = "UCX would keep the node's memory pinned for the device"
	case path.Name == pathShm:
		direct, reason = d.Driver.CanCopy(), "the node's memory is mapped on this host"
	case overRDMA && d.Stated:
		reason = "UCX does not know the buffer"
	case overRDMA && strings.HasSuffix(d.Type, "-managed"):
		reason = "managed memory may move"
	case overRDMA:
		direct, reason = ucx.Reaches(path.UCXTransports, d)
	}
	if direct {
		return Direct, reason
	} else if d.Driver.CanCopy() {
		return Staged, reason
	}
	return NoRoute, fmt.Sprintf("%s, and UCX cannot copy %s memory; it needs the ucx transport on an RDMA device", reason, d.Type)
}

// minRegisterSize is the size from which registering a buffer for one call costs less than staging it.
const minRegisterSize = 1 << 20

// routeOf is [RouteOf] for one buffer, which may be better staged although its device has a direct route.
func (s *Session) routeOf(e Extent) (Route, string) {
	route, reason := RouteOf(s.Path, e.Device)
	nic, overRDMA := s.Memory.(transport.DeviceMemory)
	switch {
	case route != Direct || !overRDMA:
	case s.dialer.ucx.HostMemory:
		return Staged, "the client was set up for the host's memory"
	case len(e.Buf) < minRegisterSize && e.Device.Driver.CanCopy() && !nic.Registered(e.Buf):
		return Staged, "the buffer is small and not registered"
	}
	return route, reason
}

// logRoute logs the route of a device, once for each reason in a session.
func (s *Session) logRoute(ctx context.Context, e Extent, route Route, reason string) {
	if !slog.Default().Enabled(ctx, slog.LevelDebug) {
		return
	}
	// The extent's device came from a cache, and may be that of an earlier allocation at the same address.
	d := e.Device
	if now, ok := d.Driver.Identify(e.Buf); ok {
		d = now.Device
	}
	if _, logged := s.routesLogged.LoadOrStore([...]string{d.Type, d.Name, reason}, true); !logged {
		slog.DebugContext(ctx, "device memory", "type", d.Type, "device", d.Name,
			"node", s.Path.Address, "route", string(route), "reason", reason)
	}
}

// transferMixed is Transfer for extents of which some are on devices.
func (s *Session) transferMixed(ctx context.Context, dir Direction, extents []Extent) error {
	// The direct transfers go first, because those that the NIC refuses join the staged ones.
	var host, staged []Extent
	direct := map[*device.Device][]Extent{}
	for _, e := range extents {
		if e.Device == nil {
			host = append(host, e)
			continue
		}
		route, reason := s.routeOf(e)
		s.logRoute(ctx, e, route, reason)
		switch route {
		case Direct:
			direct[e.Device] = append(direct[e.Device], e)
		case Staged:
			staged = append(staged, e)
		default:
			return fmt.Errorf("%w: %s", device.ErrUnusable, reason)
		}
	}
	for d, group := range direct {
		err := s.transferDirectly(ctx, dir, d, group)
		if errors.Is(err, transport.ErrUnregistered) {
			s.logRoute(ctx, group[0], Staged, "the NIC has refused the buffer")
			staged = append(staged, group...)
		} else if err != nil {
			return err
		}
	}
	if err := s.transferStaged(ctx, dir, staged); err != nil {
		return err
	}
	return s.Transfer(ctx, dir, host)
}

// transferDirectly moves extents that are all on the device d, by RDMA or by a copy to or from the node's mapped memory.
// After [transport.ErrUnregistered] the session still works, and the caller can stage them.
func (s *Session) transferDirectly(ctx context.Context, dir Direction, d *device.Device, extents []Extent) error {
	if nic, ok := s.Memory.(transport.DeviceMemory); ok {
		err := nic.MoveDevice(ctx, d, piecesOf(extents), dir == ToNode)
		if err != nil && !errors.Is(err, transport.ErrUnregistered) {
			return s.Fail(ctx, err)
		}
		return err
	}
	return s.transferMapped(ctx, dir, d, extents)
}

// transferStaged moves extents that are on devices through buffers on the host, a part at a time.
func (s *Session) transferStaged(ctx context.Context, dir Direction, extents []Extent) error {
	if len(extents) == 0 {
		return nil
	}
	staging, err := device.SharedStaging()
	if err != nil {
		return err
	}
	select {
	case s.staging <- struct{}{}:
		defer func() { <-s.staging }()
	case <-ctx.Done():
		return ctx.Err()
	}
	// If registering fails, RDMA makes one more copy. The registration ends with the fabric.
	s.dialer.stagingOnce.Do(func() { _, _ = s.dialer.fabric.Register(staging.Bytes, true) })
	buffers := make([]device.Buffer, len(extents))
	for i, e := range extents {
		buffers[i] = device.Buffer{Bytes: e.Buf, Device: e.Device}
	}
	return staging.Move(ctx, buffers, dir == FromNode, func(segments []device.Segment) error {
		round := make([]Extent, len(segments))
		for i, segment := range segments {
			e := extents[segment.Index]
			round[i] = Extent{RemoteBuffer: e.RemoteBuffer, Offset: e.Offset + uint64(segment.Offset), Buf: segment.Host}
		}
		return s.Transfer(ctx, dir, round)
	})
}
