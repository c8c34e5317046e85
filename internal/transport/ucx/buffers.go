//go:build ucx

package ucx

import (
	"cmp"
	"slices"
	"sync"

	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/transport/device"
	"github.com/remotedram/remotedram/internal/transport/ucx/binding"
	"github.com/remotedram/remotedram/kvstore"
)

// userBuffer is memory that the user has registered with a [Fabric]. The user keeps it mapped until it is unregistered,
// so its device and its registrations can be cached safely.
type userBuffer struct {
	bytes []byte
	// device returns nil for host memory. It is computed on first use, since asking starts the accelerators' drivers.
	device func() *device.Device
	// registrations has an entry for each NIC that has registered the buffer. Fabric.mu guards it.
	registrations map[*nic]*binding.Registration
}

// compare orders buffers by their start, for binary search.
func (b *userBuffer) compare(address uintptr) int {
	return cmp.Compare(memory.Address(b.bytes), address)
}

// registerWith registers the buffer with each NIC. If one refuses it, the error says so, and others may have it all the same.
// The caller holds Fabric.mu.
func (b *userBuffer) registerWith(nics []*nic) error {
	if d := b.device(); d != nil {
		for _, n := range nics {
			// It is no error if the NIC refuses a device's memory, because transfers can still stage it through the host.
			if registration, err := n.context.RegisterAs(b.bytes, d.Type); err == nil {
				b.registrations[n] = registration
			}
		}
		return nil
	}
	// The NICs work side by side, since the buffer may be all of a node's memory.
	registrations, errs := make([]*binding.Registration, len(nics)), make([]error, len(nics))
	parallel.Each(len(nics), func(i int) { registrations[i], errs[i] = nics[i].context.Register(b.bytes) })
	for i, n := range nics {
		if errs[i] == nil {
			b.registrations[n] = registrations[i]
		}
	}
	if err := cmp.Or(errs...); err != nil {
		// Each NIC's registration counts against the limit.
		return memory.ExplainPin(uint64(len(b.bytes)*len(nics)), err)
	}
	return nil
}

// unregister ends all of the buffer's registrations. The caller holds Fabric.mu.
func (b *userBuffer) unregister() {
	for _, registration := range b.registrations {
		registration.Close()
	}
	clear(b.registrations)
}

// Register lets one-sided transfers use b, or any part of it, without a copy. It also covers NICs that are opened later.
// The caller must keep b mapped until it calls unregister, and must not call that during a transfer of b. If onHost is
// set, b is known to be host memory. Otherwise it may lie on a device.
func (f *Fabric) Register(b []byte, onHost bool) (unregister func(), err error) {
	buffer := &userBuffer{bytes: b, registrations: map[*nic]*binding.Registration{}}
	buffer.device = sync.OnceValue(func() (d *device.Device) {
		if !onHost && !f.preference.HostMemory {
			d, _ = Locator().Locate(b, kvstore.MemoryAuto) // only a stated type can fail
		}
		return d
	})
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, nics := range f.oneSided {
		if err := buffer.registerWith(nics); err != nil {
			buffer.unregister()
			return nil, err
		}
	}
	i, _ := slices.BinarySearchFunc(f.buffers, memory.Address(b), (*userBuffer).compare)
	f.buffers = slices.Insert(f.buffers, i, buffer)
	return func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.buffers = slices.DeleteFunc(f.buffers, func(other *userBuffer) bool { return other == buffer })
		buffer.unregister()
	}, nil
}

// findBufferLocked returns the registered buffer that contains b, or nil. It checks only the last buffer that starts at
// or before b, so it may miss a match where buffers overlap. That only costs a copy.
func (f *Fabric) findBufferLocked(b []byte) *userBuffer {
	start := memory.Address(b)
	i, _ := slices.BinarySearchFunc(f.buffers, start+1, (*userBuffer).compare)
	if i == 0 || start+uintptr(len(b)) > memory.Address(f.buffers[i-1].bytes)+uintptr(len(f.buffers[i-1].bytes)) {
		return nil
	}
	return f.buffers[i-1]
}

// registrationOf returns the user's registration that covers b on this NIC, or nil.
func (f *Fabric) registrationOf(n *nic, b []byte) *binding.Registration {
	f.mu.RLock()
	defer f.mu.RUnlock()
	if buffer := f.findBufferLocked(b); buffer != nil {
		return buffer.registrations[n]
	}
	return nil
}

// FindRegistered reports whether b lies in a registered buffer, and if so returns its device, which is nil for the host.
func (f *Fabric) FindRegistered(b []byte) (_ *device.Device, registered bool) {
	f.mu.RLock()
	buffer := f.findBufferLocked(b)
	f.mu.RUnlock()
	if buffer == nil {
		return nil, false
	}
	return buffer.device(), true
}
