//go:build ucx

package ucx

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/device"
	"github.com/remotedram/remotedram/internal/transport/ucx/binding"
)

var (
	// defaultLocator has every driver but Gaudi's, which must not be opened early. See [FindGaudi].
	defaultLocator = sync.OnceValue(func() *device.Locator {
		return &device.Locator{Drivers: binding.OpenAccelerators("cuda", "rocm", "ze")}
	})
	// gaudiLocator replaces defaultLocator once Gaudi's driver is open. gaudiMu is held to set it.
	gaudiLocator atomic.Pointer[device.Locator]
	gaudiMu      sync.Mutex
)

// Locator returns the process's locator. The first call starts the accelerators' drivers.
func Locator() *device.Locator {
	if l := gaudiLocator.Load(); l != nil {
		return l
	}
	return defaultLocator()
}

// FindGaudi adds Gaudi's driver to the process's locator, if the process has opened a Gaudi card. If the driver were
// opened before that, UCX would claim a card itself, and take it from the process that needs it.
func FindGaudi() {
	gaudiMu.Lock()
	defer gaudiMu.Unlock()
	if gaudiLocator.Load() != nil || !HasGaudi() || !hasOpenGaudiCard() {
		return
	} else if found := binding.OpenAccelerators("gaudi"); len(found) > 0 {
		gaudiLocator.Store(&device.Locator{Drivers: append(found, defaultLocator().Drivers...)})
	}
}

// hasOpenGaudiCard reports whether this process has a card's device file open. Control files do not count.
func hasOpenGaudiCard() bool {
	for _, path := range binding.OpenFiles("/dev/accel/accel") {
		if !strings.Contains(path, "control") {
			return true
		}
	}
	return false
}

// nicOf returns the NIC of a "device:port", and the device's name.
func nicOf(port string) (binding.NIC, string) {
	name, _, _ := strings.Cut(port, ":")
	return binding.NICs()[name], name
}

// transportsOn returns the UCX transports that any of these RDMA ports has, sorted.
func transportsOn(ports []string) (names []string) {
	for _, port := range ports {
		nic, _ := nicOf(port)
		names = append(names, nic.Transports...)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// Reaches reports whether a one-sided session can transfer to and from a device's memory directly, and gives the reason
// for logs and for `rdram doctor`. transports are the session's, each as "transport/device".
func Reaches(transports []string, d *device.Device) (_ bool, reason string) {
	var name string
	for _, t := range transports {
		kind, port, _ := strings.Cut(t, "/")
		if kind == tcp {
			return true, "UCX emulates RDMA"
		} else if !hasHardwareRMA(kind) {
			continue
		}
		var nic binding.NIC
		nic, name = nicOf(port)
		switch {
		case slices.Contains(nic.Registers, d.Type):
			return true, fmt.Sprintf("%s registers %s memory", name, d.Type)
		case nic.TakesDMABuf && d.Exports:
			return true, fmt.Sprintf("%s registers %s memory that its driver exports as a dma-buf", name, d.Type)
		}
	}
	return false, fmt.Sprintf("%s cannot register %s memory", name, d.Type)
}

// A NIC can map only a limited amount of a device's memory at once. So unregistered buffers are registered and
// transferred in groups of at most this many bytes and registrations.
const (
	groupBytes  = 128 << 20
	groupPieces = 256
)

// MoveDevice implements [transport.DeviceMemory].
func (m *remoteMemory) MoveDevice(ctx context.Context, d *device.Device, pieces []transport.Piece, write bool) error {
	direction := binding.Get
	if write {
		direction = binding.Put
	}
	for rest := (cursor{pieces: pieces}); !rest.done(); {
		if err := m.moveGroup(ctx, d, &rest, direction); err != nil {
			return err
		}
	}
	return nil
}

// moveGroup transfers the next group of pieces. It registers the buffers that the user has not, and ends those
// registrations before it returns. A cached registration could outlive its buffer, and the NIC would then use pages
// that belong to something else.
func (m *remoteMemory) moveGroup(ctx context.Context, d *device.Device, rest *cursor, direction binding.Direction) (err error) {
	var group cursor
	for budget, registered := groupBytes, 0; budget > 0 && registered < groupPieces && !rest.done(); {
		addr, buf := rest.peek()
		registration := m.fabric.registrationOf(m.context, buf)
		if registration == nil {
			buf = buf[:min(len(buf), budget)]
			registration, err = m.context.RegisterAs(buf, d.Type)
			if err != nil {
				return errors.Join(transport.ErrUnregistered, err)
			}
			defer registration.Close() // after the transfer of the whole group
			registered++
			budget -= len(buf)
		}
		group.pieces = append(group.pieces, transport.Piece{Addr: addr, Buf: buf})
		group.registrations = append(group.registrations, registration)
		rest.skip(len(buf))
	}
	return m.transfer(ctx, &group, direction)
}

// Registered implements [transport.DeviceMemory].
func (m *remoteMemory) Registered(b []byte) bool { return m.fabric.registrationOf(m.context, b) != nil }
