//go:build ucx

package ucx

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/device"
	"github.com/remotedram/remotedram/internal/transport/ucx/binding"
)

var (
	usual = sync.OnceValue(func() *device.Locator {
		return &device.Locator{Drivers: binding.OpenAccelerators("cuda", "rocm", "ze")}
	})
	// withGaudi takes its place once there is such a driver. findingGaudi is held to set it.
	withGaudi    atomic.Pointer[device.Locator]
	findingGaudi sync.Mutex
)

// Locator returns that of this process. Its first call starts the accelerators' drivers.
func Locator() *device.Locator {
	if l := withGaudi.Load(); l != nil {
		return l
	}
	return usual()
}

// FindGaudi adds Gaudi's driver, once this process has a card. Before that, UCX would take one from whoever needs it.
func FindGaudi() {
	findingGaudi.Lock()
	defer findingGaudi.Unlock()
	if withGaudi.Load() != nil || !HasGaudi() || !holdsCard() {
		return
	} else if found := binding.OpenAccelerators("gaudi"); len(found) > 0 {
		withGaudi.Store(&device.Locator{Drivers: append(found, usual().Drivers...)})
	}
}

func holdsCard() bool {
	descriptors, _ := filepath.Glob("/proc/self/fd/*") // the pattern is valid
	return slices.ContainsFunc(descriptors, func(descriptor string) bool {
		file, _ := os.Readlink(descriptor)
		return strings.HasPrefix(file, "/dev/accel/accel") && !strings.Contains(file, "control")
	})
}

func nicOf(port string) (binding.NIC, string) {
	name, _, _ := strings.Cut(port, ":")
	return binding.NICs()[name], name
}

func transportsOn(ports []string) (names []string) {
	for _, port := range ports {
		nic, _ := nicOf(port)
		names = append(names, nic.Transports...)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// Reaches reports whether a one-sided session's transports, each "transport/device", can use a device's memory in place.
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
		switch nic, name = nicOf(port); {
		case slices.Contains(nic.Registers, d.Type):
			return true, fmt.Sprintf("%s registers %s memory", name, d.Type)
		case nic.TakesDMABuf && d.Exports:
			return true, fmt.Sprintf("%s registers %s memory that its driver exports as a dma-buf", name, d.Type)
		}
	}
	return false, fmt.Sprintf("%s cannot register %s memory", name, d.Type)
}

// A NIC can map only so much of a device at once.
const (
	windowBytes  = 128 << 20
	windowPieces = 256
)

// MoveDevice implements [transport.DeviceMemory].
func (m *remoteMemory) MoveDevice(ctx context.Context, d *device.Device, pieces []transport.Piece, write bool) error {
	direction := binding.Get
	if write {
		direction = binding.Put
	}
	for rest := (cursor{pieces: pieces}); !rest.done(); {
		if err := m.moveWindow(ctx, d, &rest, direction); err != nil {
			return err
		}
	}
	return nil
}

// moveWindow registers for the call what the user has not. A registration that was kept could outlive
// its memory, and the NIC would then use pages that are no longer the buffer's.
func (m *remoteMemory) moveWindow(ctx context.Context, d *device.Device, rest *cursor, direction binding.Direction) (err error) {
	var window cursor
	var own []*binding.Registration
	defer func() {
		for _, r := range own {
			r.Close()
		}
	}()
	for budget := windowBytes; budget > 0 && len(own) < windowPieces && !rest.done(); {
		addr, buf := rest.peek()
		registration := m.fabric.registrationOf(m.context, buf)
		if registration == nil {
			buf = buf[:min(len(buf), budget)]
			if registration, err = m.context.RegisterAs(buf, d.Type); err != nil {
				return errors.Join(transport.ErrUnregistered, err)
			}
			own, budget = append(own, registration), budget-len(buf)
		}
		window.pieces, window.onDevice = append(window.pieces, transport.Piece{Addr: addr, Buf: buf}), append(window.onDevice, registration)
		rest.skip(len(buf))
	}
	return m.transfer(ctx, &window, direction)
}

// Registered implements [transport.DeviceMemory].
func (m *remoteMemory) Registered(b []byte) bool { return m.fabric.registrationOf(m.context, b) != nil }
