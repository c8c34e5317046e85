//go:build ucx

package ucx

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/device"
	"github.com/remotedram/remotedram/internal/transport/ucx/binding"
)

// One-sided transfers. A transfer is cut into batches, each of which travels on one rail. For a read, the client's NIC reads a
// batch's pieces. For a write, the batch is a pull: see pull.go.
//
// Each new batch goes to the rail with the fewest batches under way, and among those to the one nearest the buffer. So a small
// transfer takes the nearest NIC, a large one takes all, and a slow rail gets less. A rail has several batches under way, so that
// the copy or the round trip of one overlaps the transfer of another. If a rail fails, its batches' pieces go to the others.
//
// Reads cannot be cancelled one by one, so after an error or a cancellation the transfer waits for the batches that it has
// started. Batches are bounded to keep that wait short.

const (
	// A rail has so many batches under way. Its share of a write is cut into that many too, so that the node can relay the
	// first bytes while it reads the others.
	readsPerRail, pullsPerRail = 2, 4
	// These limit a batch. Its bytes are a multiple of the least, which is also a block of the node's relay.
	minBatchBytes, maxBatchBytes = 256 << 10, 4 << 20
	minBatchOps, maxBatchOps     = 64, 1024
)

// transfer is the state of one read or write. It is reused, so that a small read allocates nothing.
type transfer struct {
	// turn decides among rails that are equally good. Concurrent transfers have different ones.
	turn int
	// signal is woken when a batch ends.
	signal chan struct{}

	memory *remoteMemory
	device *device.Device
	write  bool
	// rest[next:] is still to be started.
	rest []transport.Piece
	next int
	// These are the limits for this transfer.
	batchBytes, batchOps, batchesPerRail int
	// These have an element for each rail. loads counts its batches under way.
	loads, distances []int
	// active has the batches under way, and spare those that can be reused.
	active, spare []*batch
	workers       []*binding.Worker
}

// move runs the transfer. Once it returns, with any result, nothing at this end touches the pieces' buffers.
func (t *transfer) move(ctx context.Context, m *remoteMemory, d *device.Device, pieces []transport.Piece, write bool) error {
	t.begin(m, d, pieces, write)
	err := t.run(ctx)
	if err != nil {
		t.drain(ctx)
	}
	if err != nil && m.link.failure() != nil {
		err = errors.Join(err, transport.ErrShutDown)
	}
	clear(t.rest)
	return err
}

func (t *transfer) begin(m *remoteMemory, d *device.Device, pieces []transport.Piece, write bool) {
	rails := m.link.rails
	if t.signal == nil {
		t.signal, t.loads, t.distances = make(chan struct{}, 1), make([]int, len(rails)), make([]int, len(rails))
	}
	t.memory, t.device, t.write, t.rest, t.next = m, d, write, t.rest[:0], 0
	var total int
	var largest []byte
	for _, piece := range pieces {
		if len(piece.Buf) > 0 {
			t.rest, total = append(t.rest, piece), total+len(piece.Buf)
		}
		if len(piece.Buf) > len(largest) {
			largest = piece.Buf
		}
	}
	shares, mostOps := max(m.link.usableRails().count(), 1), maxBatchOps
	t.batchesPerRail = readsPerRail
	if write {
		shares, mostOps, t.batchesPerRail = shares*pullsPerRail, maxPullPieces, pullsPerRail
	}
	t.batchBytes = min(((total-1)/shares/minBatchBytes+1)*minBatchBytes, maxBatchBytes)
	t.batchOps = min(max(len(t.rest)/shares+1, minBatchOps), mostOps)
	if len(rails) > 1 {
		at := m.placeOf(largest, d)
		for i, r := range rails {
			t.distances[i] = distance(at, r.nic.place)
		}
	}
}

// run returns once all pieces have been moved. After an error, batches may still be under way.
func (t *transfer) run(ctx context.Context) error {
	for {
		if err := t.startBatches(ctx); err != nil || len(t.active) == 0 {
			return err
		} else if err := t.awaitBatch(ctx); err != nil {
			return err
		}
	}
}

// startBatches starts as many batches as the rails take now. That is at least one, unless one is under way or none is needed.
func (t *transfer) startBatches(ctx context.Context) error {
	l := t.memory.link
	for t.next < len(t.rest) {
		usable := l.usableRails()
		if err := ctx.Err(); err != nil {
			return err
		} else if usable == 0 {
			return l.failure()
		}
		rail := usable.least(t.loads).least(t.distances).inTurn(t.turn)
		if t.loads[rail] == t.batchesPerRail {
			return nil
		}
		if started, err := t.startBatch(ctx, rail); !started {
			return err
		}
	}
	return nil
}

// startBatch reports false, and no error, if the session's slots for pulls are all in use.
func (t *transfer) startBatch(ctx context.Context, rail int) (started bool, err error) {
	var pullSlot int
	if t.write && len(t.active) == 0 {
		pullSlot, err = t.memory.pullSlots.Acquire(ctx)
		if err != nil {
			return false, err
		}
	} else if t.write {
		// To wait while holding slots could deadlock with other transfers.
		var free bool
		pullSlot, free = t.memory.pullSlots.TryAcquire()
		if !free {
			return false, nil
		}
	}
	b := t.newBatch(rail, pullSlot)
	if err := b.start(); err != nil {
		t.recycle(b)
		return false, err
	}
	t.active = append(t.active, b)
	t.loads[rail]++
	return true, nil
}

func (t *transfer) newBatch(rail, pullSlot int) (b *batch) {
	if last := len(t.spare) - 1; last >= 0 {
		b, t.spare = t.spare[last], t.spare[:last]
	} else {
		b = &batch{transfer: t}
		b.onReadsEnded = b.readsEnded
	}
	b.rail, b.pullSlot = rail, pullSlot
	return b
}

func (t *transfer) recycle(b *batch) {
	b.release()
	t.spare = append(t.spare, b)
}

// awaitBatch waits until a batch has ended, and finishes all that have. The pieces of one that has failed are started again.
func (t *transfer) awaitBatch(ctx context.Context) error {
	t.workers = t.workers[:0]
	for _, b := range t.active {
		if w := b.worker(); !slices.Contains(t.workers, w) {
			t.workers = append(t.workers, w)
		}
	}
	anyEnded := func() bool { return slices.ContainsFunc(t.active, (*batch).hasEnded) }
	if err := binding.Await(ctx, &transport.ClientSpinner, t.workers, t.signal, anyEnded); err != nil {
		return err
	}
	t.active = slices.DeleteFunc(t.active, func(b *batch) bool {
		if !b.hasEnded() {
			return false
		}
		if err := b.finish(); err != nil {
			t.memory.link.failRails(only(b.rail), err)
			t.rest = append(t.rest, b.pieces...)
		}
		t.loads[b.rail]--
		t.recycle(b)
		return true
	})
	return nil
}

// drainTime is how long a cancelled transfer may take before its rails are closed to stop it.
const drainTime = 500 * time.Millisecond

// drain returns once no batch is under way. If that takes longer than drainTime, a read gives up the rails that it still
// waits for. A write shuts the link down, and so ends the session, because it cannot stop the node's reads.
func (t *transfer) drain(ctx context.Context) {
	endless := context.WithoutCancel(ctx)
	limited, cancel := context.WithTimeout(endless, drainTime)
	defer cancel()
	for len(t.active) > 0 && limited.Err() == nil {
		_ = t.awaitBatch(limited)
	}
	l := t.memory.link
	if !t.write {
		for _, b := range t.active {
			l.failRails(only(b.rail), errSilentRail)
		}
	}
	// A link that has ended by itself may still have endpoints, on which reads go on.
	if t.write && len(t.active) > 0 || l.failure() != nil {
		l.shutDown()
	}
	for len(t.active) > 0 {
		_ = t.awaitBatch(endless)
	}
}
