//go:build ucx

package ucx

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/ucx/binding"
	"github.com/remotedram/remotedram/proto"
)

// Dial connects a session in the way that choice says. It also returns the transports that UCX picked, each as
// "transport/device".
//
// An RDMA session is one-sided only if a NIC itself does the reads, and then it uses only such NICs. Otherwise it carries only
// frames.
func (f *Fabric) Dial(ctx context.Context, choice Choice, to Target) (_ transport.Conn, transports []string, err error) {
	nics, err := f.nicsFor(choice, to.Local)
	if err != nil {
		return nil, nil, err
	}
	l, node, err := f.attach(ctx, choice.Mode, nics, to)
	if err != nil {
		return nil, nil, err
	}
	c := &conn{link: l}
	err = l.greet(ctx)
	if err == nil {
		var native railSet
		transports, native = l.keepNativeRails()
		if choice.Mode == proto.UCXMode_UCX_MODE_EMULATED || choice.Mode == proto.UCXMode_UCX_MODE_RDMA && native != 0 {
			c.memory, err = newRemoteMemory(f, l, node)
		}
	}
	if err != nil {
		c.Close()
		return nil, nil, err
	}
	return c, transports, nil
}

// attach exchanges worker addresses with the node, and makes the rails.
//
// UCX pairs the endpoints of two workers by the order in which each has made them. So the sessions with one node take turns
// here. And if it is not known that both ends have made the same endpoints, the client's workers take no further session.
func (f *Fabric) attach(ctx context.Context, mode proto.UCXMode, nics []*nic, to Target) (*link, *proto.AttachedUCX, error) {
	endTurn, err := f.turns.take(ctx, to.Incarnation)
	if err != nil {
		return nil, nil, err
	}
	defer endTurn()
	l, err := newLink(nics, to.Secret, false)
	if err != nil {
		return nil, nil, err
	}
	node, err := to.Attach(ctx, &proto.AttachUCX{Mode: mode, Workers: l.describeWorkers()})
	if err == nil {
		var peers []*proto.UCXWorker
		for _, n := range node.GetNics() {
			peers = append(peers, n.GetWorker())
		}
		err = l.connect(peers)
	}
	if err != nil {
		l.retireWorkers()
		l.close()
		return nil, nil, err
	}
	return l, node, nil
}

// turns lets one goroutine at a time attach to each node. The zero value is ready to use.
type turns struct {
	// taken has, by a node's incarnation, a channel that is closed when the turn ends.
	taken sync.Map
}

func (t *turns) take(ctx context.Context, node uint64) (end func(), err error) {
	mine := make(chan struct{})
	for {
		other, isTaken := t.taken.LoadOrStore(node, mine)
		if !isTaken {
			return func() {
				t.taken.Delete(node)
				close(mine)
			}, nil
		}
		select {
		case <-other.(chan struct{}):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// minGrace is the least time for which a new session waits for its other rails, once one has answered.
const minGrace = time.Second

var errSilentRail = errors.New("a rail has not answered")

// greet exchanges hellos on all rails, and gives up those that stay silent. That also has UCX finish connecting them, which
// needs the node's CPU, so later reads work even if the node is stopped.
func (l *link) greet(ctx context.Context) error {
	var workers []*binding.Worker
	for i, r := range l.rails {
		l.sendHello(i)
		if r.worker != nil {
			workers = append(workers, r.worker)
		}
	}
	start := time.Now()
	anyAnswered := func() bool { return l.usableRails() != 0 || l.failure() != nil }
	if err := binding.Await(ctx, &transport.ClientSpinner, workers, l.arrived, anyAnswered); err != nil {
		return err
	}
	grace, cancel := context.WithTimeout(ctx, max(minGrace, 2*time.Since(start)))
	defer cancel()
	_ = binding.Await(grace, &transport.ClientSpinner, workers, l.arrived, func() bool { return l.silentRails() == 0 })
	l.failRails(l.silentRails(), errSilentRail)

	l.mu.Lock()
	defer l.mu.Unlock()
	if l.err == nil {
		l.home = l.usableRails().inTurn(rand.IntN(1 << 16))
	}
	return l.err
}

// silentRails returns those that have neither been heard on nor failed.
func (l *link) silentRails() railSet {
	l.mu.Lock()
	defer l.mu.Unlock()
	return firstRails(len(l.rails)) &^ (l.heard | l.failed)
}

var errEmulatedRail = errors.New("UCX would emulate a rail's reads")

// keepNativeRails returns the rails whose NICs read by themselves, and gives up the others if there is any such. It also
// returns the transports of the rails that are left.
func (l *link) keepNativeRails() (transports []string, native railSet) {
	lanes, usable := make([][]string, len(l.rails)), l.usableRails()
	for i, r := range l.rails {
		if !usable.has(i) {
			continue
		}
		var nativeReads bool
		lanes[i], nativeReads = r.endpoint.Lanes()
		if nativeReads {
			native |= only(i)
		}
	}
	if native != 0 {
		l.failRails(usable&^native, errEmulatedRail)
	}
	for i, names := range lanes {
		for _, name := range names {
			if (native == 0 || native.has(i)) && !slices.Contains(transports, name) {
				transports = append(transports, name)
			}
		}
	}
	return transports, native
}
