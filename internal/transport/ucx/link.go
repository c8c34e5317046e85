//go:build ucx

package ucx

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/ucx/binding"
	"github.com/remotedram/remotedram/proto"
)

// link is one end of a session's rails. It carries requests and their replies, each exactly once, for as long as any rail
// works. This file has the rails' life, and messages.go has the protocol. A link is safe for concurrent use.
type link struct {
	secret transport.Secret
	atNode bool
	nics   []*nic
	// workers has the session's worker on each NIC, or nil where it has none.
	workers       []*sharedWorker
	stopListening []func()
	rails         []rail
	// usable is the set of rails that the peer has been heard on, and that have not failed. It changes only under mu.
	usable atomic.Uint32
	// arrived is woken when a rail becomes usable or fails, when the link ends, and at a node when a request arrives.
	arrived chan struct{}

	// mu guards the fields below, and the rails' endpoints until the link is connected. It is taken under a worker's lock, so
	// no worker or endpoint may be called with it held.
	mu sync.Mutex
	// err is set when the link ends.
	err error
	// counted has those of the failed rails that their NICs have been charged with.
	heard, failed, counted railSet
	// cause is why the first rail failed.
	cause error
	// home is the rail for messages, while it is usable. It always has a worker.
	home  int
	slots [slotCount]slot
	// last is the number of the latest request that a client has sent, or that a node has taken.
	last uint64
	// watching is whether a client's timer runs that looks for unanswered requests.
	watching bool
	// waiting has a node's requests that have arrived and are not taken, by their numbers modulo slotCount.
	waiting [slotCount]*slot
}

// rail connects one NIC of the client with one of the node.
type rail struct {
	nic *nic
	// nicIndex is the index of nic and its worker at this end, and peerIndex that of the NIC at the other.
	nicIndex, peerIndex int
	worker              *binding.Worker
	// endpoint is nil if the rail could not be made.
	endpoint *binding.Endpoint
}

// newLink acquires a worker on each NIC that can give one. The link must be closed, and connected before any other use.
func newLink(nics []*nic, secret transport.Secret, atNode bool) (*link, error) {
	l := &link{secret: secret, atNode: atNode, nics: nics, arrived: make(chan struct{}, 1), workers: make([]*sharedWorker, len(nics))}
	errs := make([]error, len(nics))
	parallel.Each(len(nics), func(i int) { l.workers[i], errs[i] = nics[i].workers.acquire() })
	if !slices.Contains(errs, nil) {
		return nil, errs[0]
	}
	return l, nil
}

// describeWorkers returns what the peer's [link.connect] needs.
func (l *link) describeWorkers() (all []*proto.UCXWorker) {
	for i, w := range l.workers {
		described := &proto.UCXWorker{Nic: l.nics[i].name}
		if w != nil {
			described.Address = w.Address()
		}
		all = append(all, described)
	}
	return all
}

func namesOf(workers []*proto.UCXWorker) (names []string) {
	for _, w := range workers {
		names = append(names, w.GetNic())
	}
	return names
}

var (
	errNoWorker  = errors.New("a NIC has no UCX worker for the session")
	errAddresses = fmt.Errorf("%w, or there are none or more than %d", binding.ErrDamagedAddress, maxRails)
)

// connect makes the rails to the peer's workers. A rail that cannot be made counts as failed. Both ends try the same rails,
// which [binding.Worker.Connect] demands, unless there is an error.
func (l *link) connect(peers []*proto.UCXWorker) error {
	if len(peers) == 0 || len(peers) > maxRails {
		return errAddresses
	}
	client, node := namesOf(l.describeWorkers()), namesOf(peers)
	if l.atNode {
		client, node = node, client
	}
	for _, p := range pairNICs(client, node) {
		own, other := p.client, p.node
		if l.atNode {
			own, other = other, own
		}
		r := rail{nic: l.nics[own], nicIndex: own, peerIndex: other}
		if l.workers[own] != nil {
			r.worker = l.workers[own].Worker
		}
		l.rails = append(l.rails, r)
	}
	for i := range l.rails {
		if err := l.connectRail(i, peers[l.rails[i].peerIndex].GetAddress()); errors.Is(err, binding.ErrDamagedAddress) {
			return err
		} else if err != nil {
			l.failRails(only(i), err)
		}
	}
	l.mu.Lock()
	l.home = slices.IndexFunc(l.rails, func(r rail) bool { return r.worker != nil })
	l.mu.Unlock()
	for _, w := range l.workers {
		if w != nil {
			l.stopListening = append(l.stopListening, w.Listen(l.secret, l.receive))
		}
	}
	return nil
}

func (l *link) connectRail(i int, address []byte) error {
	r := &l.rails[i]
	if r.worker == nil || len(address) == 0 {
		return errNoWorker
	}
	endpoint, err := r.worker.Connect(address, func(cause error) { l.failRails(only(i), cause) })
	l.mu.Lock()
	defer l.mu.Unlock()
	r.endpoint = endpoint
	return err
}

func (l *link) usableRails() railSet { return railSet(l.usable.Load()) }

// failure returns why the link has ended, or nil.
func (l *link) failure() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.err
}

// failRails takes rails out of use for good. The link ends with its last rail.
func (l *link) failRails(rails railSet, cause error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.failRailsLocked(rails, cause)
}

func (l *link) failRailsLocked(rails railSet, cause error) {
	all := firstRails(len(l.rails))
	rails &= all &^ l.failed
	if rails == 0 || l.err != nil {
		return
	}
	l.cause = cmp.Or(l.cause, cause)
	l.failed |= rails
	l.usable.Store(uint32(l.heard &^ l.failed))
	parallel.Wake(l.arrived)
	if l.failed == all {
		l.endLocked(l.cause)
		return
	}
	// These rails may have lost a receipt, and the timer sends another.
	if !l.atNode && !l.watching {
		l.watchLocked()
	}
	// A worker's lock may be held here.
	go func() {
		l.closeEndpoints(rails)
		l.announceFailures()
		l.sendAgain()
	}()
}

// countFailuresLocked charges the failed rails to their NICs, each once. It is called when the peer is heard from, because a
// peer that has gone fails all its rails, and that is no fault of a NIC.
func (l *link) countFailuresLocked() {
	for i := range l.rails {
		if (l.failed &^ l.counted).has(i) {
			l.rails[i].nic.failures.Add(1)
		}
	}
	l.counted = l.failed
}

// endLocked makes pending and future calls fail. The first cause is kept.
func (l *link) endLocked(cause error) {
	if l.err != nil {
		return
	}
	l.err = cause
	l.usable.Store(0)
	parallel.Wake(l.arrived)
	for i := range l.slots {
		parallel.Wake(l.slots[i].replied)
	}
}

func (l *link) closeEndpoints(rails railSet) {
	for i := range l.rails {
		l.mu.Lock()
		endpoint := l.rails[i].endpoint
		l.mu.Unlock()
		if rails.has(i) && endpoint != nil {
			endpoint.Close()
		}
	}
}

// shutDown ends the link and closes its endpoints, without waiting for their reads to end. It may be repeated.
func (l *link) shutDown() {
	l.mu.Lock()
	l.endLocked(transport.ErrShutDown)
	l.mu.Unlock()
	l.closeEndpoints(firstRails(len(l.rails)))
}

// retireWorkers keeps new sessions off the link's workers.
func (l *link) retireWorkers() {
	for _, w := range l.workers {
		if w != nil {
			w.retire()
		}
	}
}

// close shuts the link down and frees it. Its reads must have ended, and nothing may still use a message that it has returned.
func (l *link) close() {
	l.shutDown()
	for _, stop := range l.stopListening {
		stop()
	}
	for i := range l.slots {
		l.discard(i)
	}
	for _, w := range l.workers {
		if w != nil {
			w.release()
		}
	}
}
