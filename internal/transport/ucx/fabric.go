//go:build ucx

package ucx

import (
	"errors"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/remotedram/remotedram/internal/transport/ucx/binding"
	"github.com/remotedram/remotedram/proto"
)

// Fabric is a client's UCX state, which all its sessions share: the contexts, each started when it is first needed, and
// the memory that the user has registered. It is safe for concurrent use.
type Fabric struct {
	devices    []string
	hostMemory bool
	tcp        tcpContexts
	counts     struct{ reads, writes, batches, copiedBytes atomic.Uint64 }

	// mu guards the fields below, and the registrations of each buffer. Every buffer is registered with every one-sided
	// context that accepts it.
	mu       sync.RWMutex
	oneSided map[Choice]*binding.Context
	// buffers is sorted by start address. The buffers may overlap.
	buffers []*userBuffer
}

// NewFabric returns a fabric on these RDMA ports, of which there may be none. It does not start UCX yet. hostMemory is
// [Preference.HostMemory].
func NewFabric(devices []string, hostMemory bool) *Fabric {
	return &Fabric{devices: devices, hostMemory: hostMemory, oneSided: map[Choice]*binding.Context{}}
}

// context returns the context for a choice. If it has to start a one-sided context, it also registers the user's
// buffers with it.
func (f *Fabric) context(choice Choice, local netip.Addr) (*binding.Context, error) {
	if choice.Mode == proto.UCXMode_UCX_MODE_TCP {
		return f.tcp.forAddress(local)
	}
	if choice.Mode == proto.UCXMode_UCX_MODE_RDMA && len(f.devices) == 0 {
		return nil, errors.New("this client has no RDMA device in use")
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.oneSided[choice] == nil {
		context, err := newOneSidedContext(choice, f.extraTransports(choice), f.devices, local)
		if err != nil {
			return nil, err
		}
		f.oneSided[choice] = context
		for _, b := range f.buffers {
			_ = b.registerIn(context) // A buffer that fails to register still works, through a copy.
		}
	}
	return f.oneSided[choice], nil
}

// extraTransports returns the transports to add to a context so that it can use accelerators' memory.
func (f *Fabric) extraTransports(choice Choice) (names []string) {
	// A list that starts with "^" names exclusions, so it allows the accelerators' transports already.
	if f.hostMemory || strings.HasPrefix(choice.Transports, "^") {
		return nil
	}
	for _, driver := range Locator().Drivers {
		names = append(names, driver.Transport())
	}
	return names
}

// count adds a batch to the totals of [Fabric.Counts].
func (f *Fabric) count(b *batch, direction binding.Direction) {
	f.counts.batches.Add(1)
	if direction == binding.Get {
		f.counts.reads.Add(uint64(len(b.ops)))
	} else {
		f.counts.writes.Add(uint64(len(b.ops)))
	}
}

// Counts returns the totals over all sessions so far.
func (f *Fabric) Counts() Counts {
	c := &f.counts
	return Counts{c.reads.Load(), c.writes.Load(), c.batches.Load(), c.copiedBytes.Load()}
}

// Close ends all registrations and contexts. Every connection must have been closed first.
func (f *Fabric) Close() {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, b := range f.buffers {
		b.unregister()
	}
	for _, context := range f.oneSided {
		context.Close()
	}
	clear(f.oneSided)
	f.tcp.close()
}
