//go:build ucx

package ucx

import (
	"errors"
	"sync/atomic"

	protobuf "google.golang.org/protobuf/proto"

	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/ucx/binding"
	"github.com/remotedram/remotedram/proto"
)

// inPlaceFrom is the length below which a copy costs less than looking up the buffer's registration.
const inPlaceFrom = 1 << 10

// batch is the part of a transfer that is started together on one rail, and awaited together.
type batch struct {
	transfer *transfer
	rail     int
	// pieces is what the batch moves, and bytes its length.
	pieces []transport.Piece
	bytes  int
	// bounce is taken when a piece needs it. bounced lists the caller's buffers that pass through it, in the order in which
	// they lie there, and bounceUsed is their length.
	bounce     *binding.Buffer
	bounced    [][]byte
	bounceUsed int
	// temporary has the registrations of device memory that the user has not registered. They end with the batch. A cached one
	// could outlive its buffer, and the NIC would then use pages that belong to something else.
	temporary []*binding.Registration

	// These are for a read. readErr is set before readsOver. onReadsEnded is readsEnded, bound once.
	ops          []binding.Op
	onReadsEnded func(error)
	readErr      error
	readsOver    atomic.Bool

	// These are for a write. lastKey is the registration of the pull's latest piece.
	pull     []*proto.PullPiece
	lastKey  *binding.Registration
	pullSlot int
}

func (b *batch) link() *link { return b.transfer.memory.link }
func (b *batch) nic() *nic   { return b.link().rails[b.rail].nic }

// linkSlot returns the slot in which a write's pull travels.
func (b *batch) linkSlot() int { return transport.Slots + b.pullSlot }

// worker returns the worker on which the batch will end.
func (b *batch) worker() *binding.Worker {
	if b.transfer.write {
		return b.link().homeWorker()
	}
	return b.link().rails[b.rail].worker
}

// start takes the transfer's next pieces, and starts moving them. After an error nothing is under way.
func (b *batch) start() error {
	t := b.transfer
	for t.next < len(t.rest) && b.bytes < t.batchBytes && len(b.pieces) < t.batchOps && b.bounceUsed < bounceBytes {
		piece := &t.rest[t.next]
		n, err := b.add(piece.Handle, piece.Addr, piece.Buf[:min(len(piece.Buf), t.batchBytes-b.bytes)])
		if err != nil {
			return err
		}
		b.pieces = append(b.pieces, transport.Piece{Handle: piece.Handle, Addr: piece.Addr, Buf: piece.Buf[:n]})
		b.bytes += n
		piece.Addr, piece.Buf = piece.Addr+uint64(n), piece.Buf[n:]
		if len(piece.Buf) == 0 {
			t.next++
		}
	}
	counts := &t.memory.fabric.counts
	counts.batches.Add(1)
	counts.copiedBytes.Add(uint64(b.bounceUsed))
	if !t.write {
		counts.reads.Add(uint64(len(b.ops)))
		b.link().rails[b.rail].endpoint.Read(b.ops, b.onReadsEnded)
		return nil
	}
	counts.writes.Add(uint64(len(b.pull)))
	body, err := protobuf.Marshal(&proto.Pull{Rail: uint32(b.rail), Pieces: b.pull})
	if err != nil {
		return err
	}
	return b.link().sendRequest(b.linkSlot(), body, t.signal)
}

// add adds one operation for the first n bytes of buf, which belong at addr in the node's memory. n is at least 1. It is less
// than all at the border of a region, since each has its own rkey, and at the end of the bounce buffer.
func (b *batch) add(handle, addr uint64, buf []byte) (n int, _ error) {
	region, err := b.transfer.memory.regionOf(b.rail, addr)
	if err != nil {
		return 0, err
	}
	local, registration, err := b.registered(buf[:min(uint64(len(buf)), region.end-addr)])
	if err != nil {
		return 0, err
	}
	if !b.transfer.write {
		b.ops = append(b.ops, binding.NewOp(local, registration, region.remote+addr-region.start, region.key))
		return len(local), nil
	}
	source, err := describe(local, registration)
	if registration == b.lastKey {
		source.Rkey = nil
	}
	b.pull, b.lastKey = append(b.pull, &proto.PullPiece{Handle: handle, Destination: addr, Source: source}), registration
	return len(local), err
}

// registered returns registered memory that stands for the start of buf: buf itself, or a part of the bounce buffer.
func (b *batch) registered(buf []byte) (local []byte, _ *binding.Registration, err error) {
	t := b.transfer
	if t.device != nil || len(buf) >= inPlaceFrom {
		if registration := t.memory.fabric.registrationOf(b.nic(), buf); registration != nil {
			return buf, registration, nil
		}
	}
	if t.device != nil {
		registration, err := b.nic().context.RegisterAs(buf, t.device.Type)
		if err != nil {
			return nil, nil, errors.Join(transport.ErrUnregistered, err)
		}
		b.temporary = append(b.temporary, registration)
		return buf, registration, nil
	}
	if b.bounce == nil {
		b.bounce, err = b.nic().takeBounce()
		if err != nil {
			return nil, nil, err
		}
	}
	buf = buf[:min(len(buf), bounceBytes-b.bounceUsed)]
	local = b.bounce.Bytes[b.bounceUsed:][:len(buf)]
	b.bounceUsed += len(buf)
	if t.write {
		copy(local, buf)
	} else {
		b.bounced = append(b.bounced, buf)
	}
	return local, b.bounce.Registration, nil
}

// readsEnded runs under a worker's lock.
func (b *batch) readsEnded(err error) {
	signal := b.transfer.signal
	b.readErr = err
	b.readsOver.Store(true)
	parallel.Wake(signal)
}

func (b *batch) hasEnded() bool {
	if !b.transfer.write {
		return b.readsOver.Load()
	}
	_, done, _ := b.link().reply(b.linkSlot())
	return done
}

// finish returns the result of a batch that has ended. It copies a read's bytes out of the bounce buffer.
func (b *batch) finish() error {
	err := b.readErr
	if b.transfer.write {
		var answer []byte
		answer, _, err = b.link().reply(b.linkSlot())
		if err == nil && (len(answer) != 1 || answer[0] != pulled) {
			err = errFailedAway
		}
	}
	if err != nil {
		return err
	}
	var offset int
	for _, buf := range b.bounced {
		offset += copy(buf, b.bounce.Bytes[offset:])
	}
	b.nic().moved.Add(uint64(b.bytes))
	return nil
}

// release gives back what a batch holds, and drops its references to the caller's buffers. It must not be under way.
func (b *batch) release() {
	if b.transfer.write {
		b.link().discard(b.linkSlot())
		b.transfer.memory.pullSlots.Release(b.pullSlot)
	}
	if b.bounce != nil {
		b.nic().putBounce(b.bounce)
	}
	for _, registration := range b.temporary {
		registration.Close()
	}
	clear(b.pieces)
	clear(b.bounced)
	b.pieces, b.bounced, b.ops = b.pieces[:0], b.bounced[:0], b.ops[:0]
	b.bytes, b.bounceUsed = 0, 0
	b.bounce, b.temporary, b.pull, b.lastKey, b.readErr = nil, nil, nil, nil, nil
	b.readsOver.Store(false)
}
