package nodeconn

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"

	"github.com/remotedram/remotedram/internal/protocol/layout"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/device"
	"github.com/remotedram/remotedram/internal/transport/ucx"
	"github.com/remotedram/remotedram/kvstore"
)

// Locate returns the device that b is on, or nil for the host. It refuses memory that is neither.
func (d *Dialer) Locate(b []byte, stated kvstore.MemoryType) (*device.Device, error) {
	switch {
	case len(b) == 0 || stated == kvstore.MemoryHost:
		return nil, nil
	case stated == kvstore.MemoryGaudi:
		ucx.FindGaudi()
		return ucx.Locator().Locate(b, stated)
	case stated != kvstore.MemoryAuto:
		return ucx.Locator().Locate(b, stated)
	case d.ucx.HostMemory:
		return nil, device.CheckHost(b)
	}
	found, err := d.detect(b)
	if found == nil && err == nil {
		return nil, device.CheckHost(b)
	}
	return found, err
}

// detect returns nil for memory that no driver knows.
func (d *Dialer) detect(b []byte) (*device.Device, error) {
	if len(ucx.Locator().Drivers) == 0 {
		return nil, nil
	} else if found, registered := d.fabric.FindRegistered(b); registered {
		return found, nil
	}
	return ucx.Locator().Locate(b, kvstore.MemoryAuto)
}

// Route is how a device's bytes reach a node.
type Route string

// The routes.
const (
	Direct  Route = "direct"
	Staged  Route = "staged"
	NoRoute Route = "none"
)

// RouteOf returns the best route on a path, and why it is that one.
func RouteOf(path Path, d *device.Device) (Route, string) {
	direct, reason := false, "the "+path.Name+" path is two-sided, and carries only the host's memory"
	switch {
	case path.Name == pathShm && d.Driver.KeepsPins():
		reason = "UCX would keep the node's memory pinned for the device"
	case path.Name == pathShm:
		direct, reason = d.Driver.CanCopy(), "the node's memory is mapped on this host"
	case path.OneSided && d.Stated:
		reason = "UCX does not know the buffer"
	case path.OneSided && strings.HasSuffix(d.Type, "-managed"):
		reason = "managed memory may move"
	case path.OneSided:
		direct, reason = ucx.Reaches(path.UCXTransports, d)
	}
	if direct {
		return Direct, reason
	} else if d.Driver.CanCopy() {
		return Staged, reason
	}
	return NoRoute, fmt.Sprintf("%s, and UCX cannot copy %s memory; it needs the ucx transport on an RDMA device", reason, d.Type)
}

// registerFrom is about where registering a buffer for one call comes to cost less than staging it.
const registerFrom = 1 << 20

// routeOf is RouteOf for one buffer.
func (s *Session) routeOf(e Extent) (Route, string) {
	route, reason := RouteOf(s.Path, e.Device)
	nic, overRDMA := s.Memory.(transport.DeviceMemory)
	switch {
	case route != Direct || !overRDMA:
	case s.dialer.ucx.HostMemory:
		return Staged, "the client was set up for the host's memory"
	case len(e.Buf) < registerFrom && e.Device.Driver.CanCopy() && !nic.Registered(e.Buf):
		return Staged, "the buffer is small and not registered"
	}
	return route, reason
}

func (s *Session) logRoute(ctx context.Context, e Extent, route Route, reason string) {
	if !slog.Default().Enabled(ctx, slog.LevelDebug) {
		return
	}
	// What was remembered may be of an earlier allocation at that address, on another device.
	d := e.Device
	if now, ok := d.Driver.Identify(e.Buf); ok {
		d = now.Device
	}
	if _, logged := s.routesLogged.LoadOrStore([...]string{d.Type, d.Name, reason}, true); !logged {
		slog.DebugContext(ctx, "device memory", "type", d.Type, "device", d.Name, "node", s.Path.Address, "route", string(route), "reason", reason)
	}
}

func onDevice(e Extent) bool { return e.Device != nil }

// transferMixed is Transfer for extents of which some are on devices.
func (s *Session) transferMixed(ctx context.Context, dir Direction, extents []Extent) error {
	var host, staged []Extent
	direct := map[*device.Device][]Extent{}
	for _, e := range extents {
		if e.Device == nil {
			host = append(host, e)
			continue
		}
		route, reason := s.routeOf(e)
		switch s.logRoute(ctx, e, route, reason); route {
		case Direct:
			direct[e.Device] = append(direct[e.Device], e)
		case Staged:
			staged = append(staged, e)
		default:
			return fmt.Errorf("%w: %s", device.ErrUnusable, reason)
		}
	}
	for d, some := range direct {
		err := s.transferDirectly(ctx, dir, d, some)
		if errors.Is(err, transport.ErrUnregistered) {
			s.logRoute(ctx, some[0], Staged, "the NIC has refused the buffer")
			staged = append(staged, some...)
		} else if err != nil {
			return err
		}
	}
	if err := s.transferStaged(ctx, dir, staged); err != nil {
		return err
	}
	return s.Transfer(ctx, dir, host)
}

// copyBytes is how much a device copies between looks at the context.
const copyBytes = 64 << 20

func (s *Session) transferDirectly(ctx context.Context, dir Direction, d *device.Device, extents []Extent) error {
	if nic, ok := s.Memory.(transport.DeviceMemory); ok {
		err := nic.MoveDevice(ctx, d, piecesOf(extents), dir == ToNode)
		if err != nil && !errors.Is(err, transport.ErrUnregistered) {
			return s.Fail(ctx, err)
		}
		return err
	}
	defer layout.Fence()
	for _, e := range extents {
		mapped, err := s.Mapped().Slice(e.Addr+e.Offset, uint64(len(e.Buf)), dir == ToNode)
		if err != nil {
			return s.Fail(ctx, err)
		}
		for part := range slices.Chunk(e.Buf, copyBytes) {
			if err := ctx.Err(); err != nil {
				return err
			} else if err := d.Copy(part, mapped[:len(part)], dir == FromNode); err != nil {
				return err
			}
			mapped = mapped[len(part):]
		}
	}
	return nil
}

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
	// If that fails, RDMA copies once more. The fabric ends the registration.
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
