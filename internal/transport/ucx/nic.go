//go:build ucx

package ucx

import (
	"errors"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/remotedram/remotedram/internal/base/host"
	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/transport/ucx/binding"
	"github.com/remotedram/remotedram/proto"
)

// nic is UCX on one RDMA port, or on one network interface. Each has a context of its own, because within a context UCX would
// use at most two ports, whatever a buffer's place, and would fail an endpoint as a whole when one of them fails.
type nic struct {
	name    string
	place   place
	context *binding.Context
	workers workerPool
	// moved counts the bytes of the transfers that this end has started, and failures the rails that have failed.
	moved, failures atomic.Uint64

	bounceMu sync.Mutex // guards idleBounces
	// idleBounces has the bounce buffers that no batch is using.
	idleBounces []*binding.Buffer
}

// openRDMA opens RDMA ports. It returns those that work, in order, and the errors of the others. transports is a list as in
// UCX_TLS, and accelerators names further transports, which let a context use device memory.
func openRDMA(ports []string, transports string, accelerators []string, r role) ([]*nic, error) {
	ports = ports[:min(len(ports), maxRails)]
	nics, errs := make([]*nic, len(ports)), make([]error, len(ports))
	parallel.Each(len(ports), func(i int) {
		context, err := newRDMAContext(ports[i], transports, accelerators, r)
		if err != nil {
			errs[i] = err
			return
		}
		nics[i] = &nic{
			name: ports[i], place: realSysfs.placeOfPort(ports[i]), context: context,
			workers: workerPool{context: context, limit: r.workers, quirks: quirksOf(context), keepsIdle: true},
		}
	})
	return slices.DeleteFunc(nics, func(n *nic) bool { return n == nil }), errors.Join(errs...)
}

// quirksOf returns EFA's quirks for a context on EFA. A provider that raises no events gets them too, to be safe.
func quirksOf(context *binding.Context) binding.Quirks {
	likeEFA := slices.ContainsFunc(context.Transports(), func(name string) bool {
		transport, _, _ := strings.Cut(name, "/")
		return transport == efaTransport || slices.Contains(providers, transport) && !binding.RaisesEvents(transport)
	})
	return binding.Quirks{Polled: likeEFA, ReadsOutliveErrors: likeEFA}
}

// openInterface opens UCX's transport over TCP on a network interface.
func openInterface(name string, accelerators []string, emulateRMA bool, r role) (*nic, error) {
	context, err := newTCPContext(name, accelerators, emulateRMA)
	if err != nil {
		return nil, err
	}
	return &nic{name: name, place: place{numa: -1}, context: context, workers: workerPool{context: context, limit: r.workers}}, nil
}

// openEmulated opens emulated RMA on the network interface that has the address ip.
func openEmulated(ip netip.Addr, accelerators []string, r role) ([]*nic, error) {
	name, err := host.InterfaceOf(ip)
	if err != nil {
		return nil, err
	}
	n, err := openInterface(name, accelerators, true, r)
	if err != nil {
		return nil, err
	}
	return []*nic{n}, nil
}

// bounceBytes is the size of a bounce buffer, through which a batch copies memory that is not registered.
const bounceBytes = 256 << 10

// takeBounce returns a bounce buffer for the caller to pass to putBounce. The limits on transfers bound their number.
func (n *nic) takeBounce() (*binding.Buffer, error) {
	n.bounceMu.Lock()
	defer n.bounceMu.Unlock()
	last := len(n.idleBounces) - 1
	if last < 0 {
		return n.context.Alloc(bounceBytes)
	}
	b := n.idleBounces[last]
	n.idleBounces = n.idleBounces[:last]
	return b, nil
}

func (n *nic) putBounce(b *binding.Buffer) {
	n.bounceMu.Lock()
	defer n.bounceMu.Unlock()
	n.idleBounces = append(n.idleBounces, b)
}

func (n *nic) status() *proto.NICStatus {
	return &proto.NICStatus{
		Name: n.name, NumaNode: int32(n.place.numa), BitsPerSecond: realSysfs.rateOf(n.name), Polled: n.workers.quirks.Polled,
		LockedBytes: n.context.LockedBytes(), Sessions: uint32(n.workers.sessionCount()),
		MovedBytes: n.moved.Load(), Failures: n.failures.Load(),
	}
}

func statusOf(nics []*nic) (all []*proto.NICStatus) {
	for _, n := range nics {
		all = append(all, n.status())
	}
	return all
}

// close ends the context. Its sessions and its other registrations must have ended.
func (n *nic) close() {
	n.workers.close()
	for _, b := range n.idleBounces {
		b.Close()
	}
	n.context.Close()
}

func closeAll(nics []*nic) {
	for _, n := range nics {
		n.close()
	}
}

// interfaces has the two-sided mode's nic for each network interface that a session has used. Each listens only on its own
// interface.
type interfaces struct {
	role role

	mu     sync.Mutex // guards byName
	byName map[string]*nic
}

// forAddress returns the nic for the interface that has this local address, and opens it if necessary.
func (t *interfaces) forAddress(ip netip.Addr) ([]*nic, error) {
	name, err := host.InterfaceOf(ip)
	if err != nil {
		return nil, err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.byName[name] == nil {
		n, err := openInterface(name, nil, false, t.role)
		if err != nil {
			return nil, err
		}
		if t.byName == nil {
			t.byName = map[string]*nic{}
		}
		t.byName[name] = n
	}
	return []*nic{t.byName[name]}, nil
}

// close takes no lock, because nothing may use the interfaces any more.
func (t *interfaces) close() {
	for _, n := range t.byName {
		n.close()
	}
}

// Transports returns the transports that UCX has on these RDMA ports, each as "transport/device". With no ports, it
// returns the transports for TCP on loopback. It opens the ports just to ask.
func Transports(ports []string) (names []string, err error) {
	var nics []*nic
	if len(ports) == 0 {
		nics, err = openEmulated(netip.AddrFrom4([4]byte{127, 0, 0, 1}), nil, clientRole(0))
	} else {
		nics, err = openRDMA(ports, anyRDMA().Transports, nil, clientRole(0))
	}
	defer closeAll(nics)
	for _, n := range nics {
		names = append(names, n.context.Transports()...)
	}
	return names, err
}
