// Package device tells an accelerator's memory from the host's, and stages it through host buffers.
//
// The host must never touch a device's bytes, so whatever holds such a slice also holds its
// [Device]. A nil *Device is the host.
package device

import (
	"context"
	"errors"
	"fmt"
)

// ErrUnusable marks a failure of the caller's device memory, as opposed to one of a path.
var ErrUnusable = errors.New("cannot use device memory")

// Driver is one vendor's accelerators. It is safe for concurrent use.
type Driver interface {
	// Family is "cuda", "rocm", "gaudi" or "ze".
	Family() string
	// Transport is UCX's name for it.
	Transport() string
	// Identify reports false for memory that is not this driver's.
	Identify(b []byte) (Allocation, bool)
	// CanCopy is false for a driver whose memory only a NIC can reach.
	CanCopy() bool
	// KeepsPins is true for one that pins whatever host memory it copies, for good. It is given only the [Staging].
	KeepsPins() bool
	// Copy moves len(host) bytes, and returns once they have arrived.
	Copy(onDevice, host []byte, toDevice bool) error
	// Pin tries to make copies faster for memory that is never unmapped. It may work only on some threads, and may be repeated.
	Pin(host []byte)
}

// Allocation is a range of addresses on one device.
type Allocation struct {
	Start, End uintptr
	Device     *Device
}

// Device is one type of memory on one accelerator.
type Device struct {
	Driver Driver
	// Type and Name are UCX's, such as "cuda-managed" and "GPU1". Name may be empty.
	Type, Name string
	// Exports is whether the driver can lend the memory to a NIC as a dma-buf.
	Exports bool
	// Stated is set if only the caller says that the memory is of this type.
	Stated bool
}

// Buffer is memory with its place.
type Buffer struct {
	Bytes  []byte
	Device *Device
}

// Fill copies from the host to dst, which is on d and no longer than src.
func (d *Device) Fill(dst, src []byte) error {
	if d == nil {
		copy(dst, src)
		return nil
	}
	return d.Copy(dst, src[:len(dst)], true)
}

// Copy is that of the driver, for any memory of the host's.
func (d *Device) Copy(onDevice, host []byte, toDevice bool) error {
	if !d.Driver.KeepsPins() {
		return d.copy(onDevice, host, toDevice)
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

func (d *Device) copy(onDevice, host []byte, toDevice bool) error {
	if !d.Driver.CanCopy() {
		return fmt.Errorf("%w: UCX cannot copy %s memory; only RDMA reaches it", ErrUnusable, d.Type)
	} else if err := d.Driver.Copy(onDevice, host, toDevice); err != nil {
		return fmt.Errorf("%w: %s %s: %w", ErrUnusable, d.Type, d.Name, err)
	}
	return nil
}
