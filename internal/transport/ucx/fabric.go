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

// Fabric is a client's use of UCX: its contexts, started when first needed, and
// the caller's registered memory, which outlives sessions.
type Fabric struct {
	devices    []string
	hostMemory bool
	tcp        tcpContexts
	counts     struct{ reads, writes, rounds, copiedBytes atomic.Uint64 }

	mu       sync.RWMutex
	oneSided map[Choice]*binding.Context
	// buffers is sorted by address. They may overlap.
	buffers []*userBuffer
}

// NewFabric returns a fabric on these RDMA ports, of which there may be none. hostMemory is that of [Preference].
func NewFabric(devices []string, hostMemory bool) *Fabric {
	return &Fabric{devices: devices, hostMemory: hostMemory, oneSided: map[Choice]*binding.Context{}}
}

func (f *Fabric) context(choice Choice, local netip.Addr) (*binding.Context, error) {
	if choice.Mode == proto.UCXMode_UCX_MODE_TCP {
		return f.tcp.on(local)
	}
	if choice.Mode == proto.UCXMode_UCX_MODE_RDMA && len(f.devices) == 0 {
		return nil, errors.New("this client has no RDMA device in use")
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.oneSided[choice] == nil {
		context, err := newOneSidedContext(choice, f.accelerators(choice), f.devices, local)
		if err != nil {
			return nil, err
		}
		f.oneSided[choice] = context
		for _, b := range f.buffers {
			_ = b.registerIn(context) // one that fails still works, through a copy
		}
	}
	return f.oneSided[choice], nil
}

// accelerators returns the transports to add to a context, so that it can use devices' memory.
func (f *Fabric) accelerators(choice Choice) (names []string) {
	// A list of exclusions leaves them in.
	if f.hostMemory || strings.HasPrefix(choice.Transports, "^") {
		return nil
	}
	for _, driver := range Locator().Drivers {
		names = append(names, driver.Transport())
	}
	return names
}

func (f *Fabric) count(r *round, direction binding.Direction) {
	if f.counts.rounds.Add(1); direction == binding.Get {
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
	for _, context := range f.oneSided {
		context.Close()
	}
	clear(f.oneSided)
	f.tcp.close()
}
