package node

import (
	"context"
	"slices"
	"sync"

	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/internal/transport"
)

// relay uploads a large value to its key's backups while the value is still arriving at the primary. When the write's round
// begins, each backup has the value in a reservation already, and the round only names its handle.
//
// A relay is a shortcut that decides nothing. Backups store only what a round tells them to. If a relay fails for any reason,
// or the backups change, the round uploads the value itself.
//
// The value is cut into blocks. A block is sent once one write has filled all of it, and the other blocks are sent when the
// round asks for the handle. A write to a block that may have been sent stops the relay, so the backups never get other bytes
// than the primary stores. A relay that has been stopped may still read its value's memory for a moment after that is freed.
// Those bytes go only to a reservation that is then released.
//
// All methods do nothing on a nil relay.
type relay struct {
	value []byte
	legs  []*relayLeg
	// alive ends when the relay is stopped.
	alive  context.Context
	cancel context.CancelFunc

	// mu guards the fields below, and those of the legs that say so.
	mu sync.Mutex
	// ready says which blocks will not change any more, and order has their numbers in the order in which they became so.
	ready []bool
	order []int
}

// relayLeg is the upload to one backup. It has a goroutine of its own.
type relayLeg struct {
	session *nodeconn.Session
	// wake says that more blocks are ready. done is closed when the upload has ended, well or not.
	wake, done chan struct{}
	// refusal is set before that, if the backup has had no memory for the value.
	refusal error
	// relay.mu guards handle. It names the backup's reservation from when that is complete until it is taken or released.
	handle uint64
}

const (
	relayBlock = request.RelayBlock
	// minRelayed is the shortest value that gains more from the overlap than the further messages cost.
	minRelayed = 4 * relayBlock
)

// startRelay returns the relay for a new reservation, or nil if none is of use. It waits for nothing. The caller must stop it.
// inBatch says that the client has made other reservations before this one, which it commits together.
func (p *peers) startRelay(key string, write *request.WriteOptions, reservation *store.Reservation, inBatch bool) *relay {
	m, size := p.replicator.Map(), len(reservation.Value)
	if size < minRelayed || !p.replicator.Primary.Replicates(key, write) {
		return nil
	}
	// The partition may have moved, or lost all its replicas, while the reservation waited for memory.
	partition := &m.Partitions[m.PartitionOf(key)]
	if uint64(partition.Primary()) != p.store.Geometry().Incarnation {
		return nil
	}
	r := &relay{value: reservation.Value, ready: make([]bool, (size+relayBlock-1)/relayBlock)}
	for _, id := range partition.Replicas[1:] {
		if s := p.soleSession(id); s != nil {
			r.legs = append(r.legs, &relayLeg{session: s, wake: make(chan struct{}, 1), done: make(chan struct{})})
		}
	}
	if len(r.legs) == 0 {
		return nil
	}
	r.alive, r.cancel = context.WithCancel(p.alive)
	options := request.WriteOptions{Meta: slices.Clone(reservation.Meta)}
	for _, leg := range r.legs {
		reserve := &request.Reserve{
			Key: key, Options: options, Handle: leg.session.NewHandle(), Size: uint64(size), AllowNonPrimary: true, HasMemory: inBatch,
		}
		p.tasks.Go(func() { r.run(p.alive, leg, reserve) })
	}
	return r
}

// run uploads the value to one backup. Once the relay is stopped, it releases the reservation unless a round has taken it.
func (r *relay) run(ctx context.Context, leg *relayLeg, reserve *request.Reserve) {
	defer leg.session.Release()
	reply, err := leg.session.Do(r.alive, reserve, reserve.Handle)
	if err != nil {
		leg.refusal = reply.Err
		close(leg.done)
		return
	}
	complete := r.upload(leg, nodeconn.RemoteBuffer{Handle: reserve.Handle, Addr: reply.Addr})
	if complete {
		r.swapHandle(leg, reserve.Handle)
	}
	close(leg.done)
	if complete {
		<-r.alive.Done()
	}
	if taken := complete && r.swapHandle(leg, 0) == 0; !taken {
		leg.session.ReleaseHandles(ctx, reserve.Handle)
	}
}

// upload sends the blocks as they become ready, and reports whether it has sent all.
func (r *relay) upload(leg *relayLeg, to nodeconn.RemoteBuffer) (complete bool) {
	for sent := 0; sent < len(r.ready); {
		select {
		case <-leg.wake:
		case <-r.alive.Done():
			return false
		}
		r.mu.Lock()
		blocks := r.order[sent:]
		r.mu.Unlock()
		transport.BeginCopy()
		err := leg.session.Transfer(r.alive, nodeconn.ToNode, r.extentsOf(blocks, to))
		transport.EndCopy()
		if err != nil {
			return false
		}
		sent += len(blocks)
	}
	return true
}

// extentsOf returns the bytes of blocks, with neighbours joined.
func (r *relay) extentsOf(blocks []int, to nodeconn.RemoteBuffer) (extents []nodeconn.Extent) {
	for _, block := range slices.Sorted(slices.Values(blocks)) {
		start, end := block*relayBlock, min((block+1)*relayBlock, len(r.value))
		if last := len(extents) - 1; last >= 0 && int(extents[last].Offset)+len(extents[last].Buf) == start {
			start, extents = int(extents[last].Offset), extents[:last]
		}
		extents = append(extents, nodeconn.Extent{RemoteBuffer: to, Offset: uint64(start), Buf: r.value[start:end]})
	}
	return extents
}

func (r *relay) swapHandle(leg *relayLeg, handle uint64) (old uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	old, leg.handle = leg.handle, handle
	return old
}

// arrived must be told of each write to the value, once it has ended. The range must lie within the value.
func (r *relay) arrived(offset, length uint64) {
	if r == nil || length == 0 {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	from, to := int(offset), int(offset+length)
	for block := from / relayBlock; block*relayBlock < to; block++ {
		if r.ready[block] {
			r.stop()
			return
		}
		if from <= block*relayBlock && to >= min((block+1)*relayBlock, len(r.value)) {
			r.markReady(block)
		}
	}
}

// willChange must be told of a write that may fail halfway, before it begins. It stops the relay if that could change a block
// that may have been sent.
func (r *relay) willChange(offset, length uint64) {
	if r == nil || length == 0 {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if slices.Contains(r.ready[offset/relayBlock:(offset+length-1)/relayBlock+1], true) {
		r.stop()
	}
}

// markReady needs mu.
func (r *relay) markReady(block int) {
	r.ready[block], r.order = true, append(r.order, block)
	for _, leg := range r.legs {
		parallel.Wake(leg.wake)
	}
}

// take is for the round of the value's write, by when the value is complete. It waits until the backup at the other end of a
// session has all of it, and returns the handle of that reservation, which is then the caller's. If the backup refuses the
// value meanwhile, take returns that refusal, since asking again would only take as long again. Otherwise it returns neither.
func (r *relay) take(ctx context.Context, s *nodeconn.Session) (handle uint64, refusal error) {
	if r == nil {
		return 0, nil
	}
	i := slices.IndexFunc(r.legs, func(leg *relayLeg) bool { return leg.session == s })
	if i < 0 || r.alive.Err() != nil {
		return 0, nil
	}
	leg := r.legs[i]
	select {
	case <-leg.done:
		return r.swapHandle(leg, 0), nil
	default:
	}
	r.mu.Lock()
	for block, ready := range r.ready {
		if !ready {
			r.markReady(block)
		}
	}
	r.mu.Unlock()
	select {
	case <-leg.done:
		return r.swapHandle(leg, 0), leg.refusal
	case <-ctx.Done():
		return 0, nil
	}
}

// stop ends the relay, and has it release the backups' memory. It waits for nothing, and may be repeated.
func (r *relay) stop() {
	if r != nil {
		r.cancel()
	}
}
