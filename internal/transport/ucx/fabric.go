//go:build ucx

package ucx

import (
	"errors"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/remotedram/remotedram/proto"
)

// Fabric is a client's UCX state, which all its sessions share: the NICs, each opened when it is first needed, and
// the memory that the user has registered. It is safe for concurrent use.
type Fabric struct {
	ports      []string
	preference Preference
	twoSided   interfaces
	turns      turns
	counts     struct{ reads, writes, batches, copiedBytes atomic.Uint64 }

	// mu guards the fields below, and the registrations of each buffer. Every buffer is registered with every one-sided
	// NIC that accepts it.
	mu       sync.RWMutex
	oneSided map[Choice][]*nic
	// buffers is sorted by start address. The buffers may overlap.
	buffers []*userBuffer
}

// NewFabric returns a fabric on these RDMA ports, of which there may be none. It does not start UCX yet.
func NewFabric(ports []string, preference Preference) *Fabric {
	return &Fabric{
		ports: ports, preference: preference, twoSided: interfaces{role: clientRole(preference.Workers)}, oneSided: map[Choice][]*nic{},
	}
}

// nicsFor returns the NICs for a choice. If it has to open one-sided ones, it also registers the user's buffers with them.
func (f *Fabric) nicsFor(choice Choice, local netip.Addr) ([]*nic, error) {
	if choice.Mode == proto.UCXMode_UCX_MODE_TCP {
		return f.twoSided.forAddress(local)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.oneSided[choice] == nil {
		nics, err := f.open(choice, local)
		if err != nil {
			return nil, err
		}
		f.oneSided[choice] = nics
		for _, b := range f.buffers {
			_ = b.registerWith(nics) // A buffer that fails to register still works, through a copy.
		}
	}
	return f.oneSided[choice], nil
}

// open opens the NICs of a one-sided choice. It does without a port that fails, unless the user has named the ports.
func (f *Fabric) open(choice Choice, local netip.Addr) ([]*nic, error) {
	r := clientRole(f.preference.Workers)
	if choice.Mode == proto.UCXMode_UCX_MODE_EMULATED {
		return openEmulated(local, f.acceleratorTransports(choice), r)
	} else if len(f.ports) == 0 {
		return nil, errors.New("this client has no RDMA device in use")
	}
	nics, err := openRDMA(f.ports, choice.Transports, f.acceleratorTransports(choice), r)
	if err != nil && (len(nics) == 0 || NamesDevices(f.preference.Devices)) {
		closeAll(nics)
		return nil, err
	}
	return nics, nil
}

// acceleratorTransports returns the transports to add to a context so that it can use accelerators' memory.
func (f *Fabric) acceleratorTransports(choice Choice) []string {
	// A list that starts with "^" names exclusions, so it allows the accelerators' transports already.
	if f.preference.HostMemory || strings.HasPrefix(choice.Transports, "^") {
		return nil
	}
	return driverTransports()
}

// Counts returns the totals over all sessions so far.
func (f *Fabric) Counts() Counts {
	c := &f.counts
	return Counts{c.reads.Load(), c.writes.Load(), c.batches.Load(), c.copiedBytes.Load()}
}

// NICs describes the RDMA ports that sessions have opened, in order.
func (f *Fabric) NICs() (all []*proto.NICStatus) {
	f.mu.RLock()
	defer f.mu.RUnlock()
	for choice, nics := range f.oneSided {
		if choice.Mode == proto.UCXMode_UCX_MODE_RDMA {
			all = MergeNICs(all, statusOf(nics))
		}
	}
	return all
}

// Close ends all registrations and contexts. Every connection must have been closed first.
func (f *Fabric) Close() {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, b := range f.buffers {
		b.unregister()
	}
	for _, nics := range f.oneSided {
		closeAll(nics)
	}
	clear(f.oneSided)
	f.twoSided.close()
}
