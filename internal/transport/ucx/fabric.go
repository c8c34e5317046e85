//go:build ucx

package ucx

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/remotedram/remotedram/internal/memory"
	"github.com/remotedram/remotedram/internal/ucx"
	"github.com/remotedram/remotedram/proto"
)

// Fabric is a client's use of UCX: its contexts, started when first needed, and
// the caller's registered memory, which outlives sessions.
type Fabric struct {
	devices []string
	tcp     tcpContexts
	counts  struct{ reads, writes, rounds, copiedBytes atomic.Uint64 }

	mu       sync.RWMutex
	mode     proto.UCXMode
	oneSided *ucx.Context
	// buffers is sorted by address. They may overlap.
	buffers []*userBuffer
}

type userBuffer struct {
	bytes []byte
	// registration is nil while there is no one-sided context.
	registration *ucx.Registration
}

func (b *userBuffer) compare(address uintptr) int {
	return cmp.Compare(memory.Address(b.bytes), address)
}

// NewFabric returns a fabric on these RDMA ports, of which there may be none.
func NewFabric(devices []string) *Fabric { return &Fabric{devices: devices} }

func (f *Fabric) context(mode proto.UCXMode, local netip.Addr) (*ucx.Context, error) {
	if mode == proto.UCXMode_UCX_MODE_TCP {
		return f.tcp.on(local)
	}
	if mode == proto.UCXMode_UCX_MODE_RDMA && len(f.devices) == 0 {
		return nil, errors.New("this client has no RDMA device in use")
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.oneSided == nil {
		context, err := newOneSidedContext(mode, f.devices, local)
		if err != nil {
			return nil, err
		}
		f.mode, f.oneSided = mode, context
		for _, b := range f.buffers {
			// One that fails still works, through the bounce buffers.
			b.registration, _ = context.Register(b.bytes)
		}
	}
	if f.mode != mode {
		return nil, errors.New("the node changed between real and emulated RDMA")
	}
	return f.oneSided, nil
}

// Register lets transfers use b, or any part of it, in place, until unregister.
func (f *Fabric) Register(b []byte) (unregister func(), err error) {
	buffer := &userBuffer{bytes: b}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.oneSided != nil {
		if buffer.registration, err = f.oneSided.Register(b); err != nil {
			return nil, memory.ExplainPin(uint64(len(b)), err)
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

func (b *userBuffer) unregister() {
	if b.registration != nil {
		b.registration.Close()
		b.registration = nil
	}
}

// registrationOf returns the registration that holds b, or nil. Where buffers
// overlap it may miss one, which costs a copy.
func (f *Fabric) registrationOf(b []byte) *ucx.Registration {
	f.mu.RLock()
	defer f.mu.RUnlock()
	start := memory.Address(b)
	i, _ := slices.BinarySearchFunc(f.buffers, start+1, (*userBuffer).compare)
	if i == 0 {
		return nil
	}
	if buffer := f.buffers[i-1]; start+uintptr(len(b)) <= memory.Address(buffer.bytes)+uintptr(len(buffer.bytes)) {
		return buffer.registration
	}
	return nil
}

func (f *Fabric) count(r *round, direction ucx.Direction) {
	if f.counts.rounds.Add(1); direction == ucx.Get {
		f.counts.reads.Add(uint64(len(r.ops)))
	} else {
		f.counts.writes.Add(uint64(len(r.ops)))
	}
}

// Counts returns those of all sessions so far.
func (f *Fabric) Counts() Counts {
	c := &f.counts
	return Counts{c.reads.Load(), c.writes.Load(), c.rounds.Load(), c.copiedBytes.Load()}
}

// Close ends UCX, after every connection is closed.
func (f *Fabric) Close() {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, b := range f.buffers {
		b.unregister()
	}
	if f.oneSided != nil {
		f.oneSided.Close()
		f.oneSided = nil
	}
	f.tcp.close()
}
