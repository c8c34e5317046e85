// Package device tells an accelerator's memory, such as a GPU's, from the host's, and copies between the two. [Locator]
// finds the device that a buffer lies on. [Staging] moves a device's buffers through host memory, for paths that cannot
// reach them directly. [PinCache] copies to and from a node's mapped memory, and pins the parts that are in use. The
// drivers come from package ucx, and package nodeconn chooses the route.
//
// A device's memory is passed around as a []byte, but the CPU must never read or write its elements. So whatever keeps
// such a slice also keeps its [Device]. A nil *Device stands for the host.
//
// Locator.mu and PinCache.mu are leaves, and are not held while a driver is called. PinCache.pinMu comes before
// PinCache.mu, and is held while a driver pins or unpins.
package device

import (
	"context"
	"errors"
	"fmt"
)

// ErrUnusable marks a failure of the caller's device memory. Unlike a failure of a path, it does not end the session.
var ErrUnusable = errors.New("cannot use device memory")

// Driver gives access to one vendor's accelerators. It is safe for concurrent use.
type Driver interface {
	// Family returns "cuda", "rocm", "gaudi" or "ze".
	Family() string
	// Transport returns the name of the driver's UCX transport, such as "cuda_copy".
	Transport() string
	// Identify returns the allocation that b lies in. It reports false for memory that is not this driver's.
	Identify(b []byte) (Allocation, bool)
	// CanCopy reports whether Copy works. If it does not, only a NIC can reach the device's memory.
	CanCopy() bool
	// KeepsPins reports whether the driver page-locks any host memory that it copies, and never unlocks it. Such a
	// driver must be given only the memory of [Staging], which is never unmapped.
	KeepsPins() bool
	// NeedsCallersThread reports whether Copy may work only on the thread on which the user's program has called, because
	// only that thread has the driver's context.
	NeedsCallersThread() bool
	// Copy copies len(host) bytes in either direction, and returns once they have arrived.
	Copy(onDevice, host []byte, toDevice bool) error
	// Pin page-locks writable host memory, which makes copies faster. A copy must then lie wholly inside that memory,
	// or wholly outside it. unpin must be called before the memory is unmapped, and not during a copy. Both work on any
	// thread. If the driver refuses, or has no use for pins, Pin returns an error and Copy still works.
	Pin(host []byte) (unpin func(), err error)
}

// Allocation is the range of addresses [Start, End) on one device.
type Allocation struct {
	Start, End uintptr
	Device     *Device
}

// Device is one type of memory on one accelerator.
type Device struct {
	Driver Driver
	// Type and Name are UCX's names, such as "cuda-managed" and "GPU1". Name may be empty.
	Type, Name string
	// PCIAddress is the accelerator's address in lower case, such as "0000:3b:00.0". It is empty if it is unknown.
	PCIAddress string
	// Exports says that the driver can export the memory to a NIC as a dma-buf.
	Exports bool
	// Stated says that the caller stated the memory's type, and the driver did not recognize the address.
	Stated bool
}

// Buffer is a slice of memory together with the device that it lies on.
type Buffer struct {
	Bytes  []byte
	Device *Device
}

// Fill fills dst, which lies on d, from src in host memory. src must be at least as long as dst. d may be nil.
func (d *Device) Fill(dst, src []byte) error {
	if d == nil {
		copy(dst, src)
		return nil
	}
	return d.Copy(dst, src[:len(dst)], true)
}

// Copy copies between the device and any host memory. If the driver would keep that memory page-locked, the bytes go
// through the staging buffers instead.
func (d *Device) Copy(onDevice, host []byte, toDevice bool) error {
	if !d.Driver.KeepsPins() {
		return d.copyDirectly(onDevice, host, toDevice)
	}
	staging, err := SharedStaging()
	if err != nil {
		return err
	}
	return staging.Move(context.Background(), []Buffer{{onDevice, d}}, toDevice, func(segments []Segment) error {
		if s := segments[0]; toDevice {
			copy(s.Host, host[s.Offset:])
		} else {
			copy(host[s.Offset:], s.Host)
		}
		return nil
	})
}

// copyDirectly hands host to the driver as it is, and marks any failure as [ErrUnusable].
func (d *Device) copyDirectly(onDevice, host []byte, toDevice bool) error {
	if !d.Driver.CanCopy() {
		return fmt.Errorf("%w: UCX cannot copy %s memory; only RDMA reaches it", ErrUnusable, d.Type)
	} else if err := d.Driver.Copy(onDevice, host, toDevice); err != nil {
		return fmt.Errorf("%w: %s %s: %w", ErrUnusable, d.Type, d.Name, err)
	}
	return nil
}
