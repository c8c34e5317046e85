//go:build ucx

package ucx

import (
	"cmp"
	"slices"
	"sync"

	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/transport/device"
	"github.com/remotedram/remotedram/internal/transport/ucx/binding"
	"github.com/remotedram/remotedram/kvstore"
)

// userBuffer is memory that the caller keeps mapped, so what is known of it stays true.
type userBuffer struct {
	bytes         []byte
	device        func() *device.Device
	registrations map[*binding.Context]*binding.Registration
}

func (b *userBuffer) compare(address uintptr) int {
	return cmp.Compare(memory.Address(b.bytes), address)
}

func (b *userBuffer) registerIn(context *binding.Context) (err error) {
	var registration *binding.Registration
	if d := b.device(); d != nil {
		// Where a NIC refuses a device's memory, staging takes over.
		registration, _ = context.RegisterAs(b.bytes, d.Type)
	} else if registration, err = context.Register(b.bytes); err != nil {
		return memory.ExplainPin(uint64(len(b.bytes)), err)
	}
	if registration != nil {
		b.registrations[context] = registration
	}
	return nil
}

func (b *userBuffer) unregister() {
	for _, registration := range b.registrations {
		registration.Close()
	}
	clear(b.registrations)
}

// Register lets transfers use b, or any part of it, in place, until unregister. Unless onHost is set, it may be a device's.
func (f *Fabric) Register(b []byte, onHost bool) (unregister func(), err error) {
	buffer := &userBuffer{bytes: b, registrations: map[*binding.Context]*binding.Registration{}}
	buffer.device = sync.OnceValue(func() (d *device.Device) {
		if !onHost && !f.hostMemory {
			d, _ = Locator().Locate(b, kvstore.MemoryAuto) // only a stated type can fail
		}
		return d
	})
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, context := range f.oneSided {
		if err := buffer.registerIn(context); err != nil {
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

// holder returns the buffer that holds b, or nil. Where buffers overlap it may miss one, which costs a copy.
func (f *Fabric) holder(b []byte) *userBuffer {
	start := memory.Address(b)
	i, _ := slices.BinarySearchFunc(f.buffers, start+1, (*userBuffer).compare)
	if i == 0 || start+uintptr(len(b)) > memory.Address(f.buffers[i-1].bytes)+uintptr(len(f.buffers[i-1].bytes)) {
		return nil
	}
	return f.buffers[i-1]
}

func (f *Fabric) registrationOf(context *binding.Context, b []byte) *binding.Registration {
	f.mu.RLock()
	defer f.mu.RUnlock()
	if buffer := f.holder(b); buffer != nil {
		return buffer.registrations[context]
	}
	return nil
}

// Recall returns the device of registered memory.
func (f *Fabric) Recall(b []byte) (_ *device.Device, registered bool) {
	f.mu.RLock()
	buffer := f.holder(b)
	f.mu.RUnlock()
	if buffer == nil {
		return nil, false
	}
	return buffer.device(), true
}
