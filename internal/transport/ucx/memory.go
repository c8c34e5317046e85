//go:build ucx

package ucx

import (
	"context"
	"errors"
	"sort"
	"time"

	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/ucx/binding"
	"github.com/remotedram/remotedram/proto"
)

// One-sided transfers. A Read or Write is cut into batches of RMA operations, and runs on a pipeline that keeps two
// batches in flight:
//
//  1. fill takes the next bytes from the caller's pieces. It splits them at the borders of the node's regions, since
//     each region has its own rkey. A registered buffer is used in place, and any other goes through the batch's
//     bounce buffer.
//  2. The batch is posted, with one call into C.
//  3. finish waits for the previous batch and, for a read, copies its bytes out of the bounce buffer. So the copy of
//     one batch overlaps the transfer of the next.
//
// The last batch of a write also flushes the endpoint, because a completed put means only that its source may be
// reused. UCX cannot cancel RMA, so after an error or a cancellation the transfer drains what it has posted before it
// returns. Batches are bounded to keep that wait short.

const (
	// These limit a batch: its operations, its bytes, and its bytes that go through the bounce buffer.
	batchOps    = 1024
	batchBytes  = 4 << 20
	bounceBytes = 256 << 10
	// Below inPlaceFrom bytes, a copy costs less than looking up the buffer's registration.
	inPlaceFrom  = 1 << 10
	maxPipelines = binding.Batches / 2
)

// remoteMemory is a session's RMA access to a node's memory. It implements [transport.Memory] and
// [transport.DeviceMemory].
type remoteMemory struct {
	fabric  *Fabric
	context *binding.Context
	link    *binding.Link
	regions []region

	// Each transfer under way has a slot, and owns the pipeline of that index.
	slots     transport.SlotPool
	pipelines []pipeline
}

// region is one registered range of the node's memory.
type region struct {
	// start and end are offsets in the node's memory. remote is the virtual address of start in the node's process.
	start, end, remote uint64
	key                binding.RemoteKey
}

// pipeline is the state of one transfer: two batches, each with its own half of a bounce buffer.
type pipeline struct {
	// bounce is allocated at the pipeline's first use, since most sessions use few pipelines.
	bounce  *binding.Buffer
	batches [2]batch
}

// batch is a group of RMA operations that are posted together and awaited together.
type batch struct {
	// index identifies the batch to the link.
	index  int
	bounce []byte
	ops    []binding.Op
	// bounced lists the caller's buffers that a read must fill from bounce, in the order in which they lie there.
	bounced [][]byte
}

// newRemoteMemory unpacks the node's rkeys, which the link owns. The regions cover the node's memory in order.
func newRemoteMemory(f *Fabric, context *binding.Context, link *binding.Link, regions []*proto.Region) (*remoteMemory, error) {
	m := &remoteMemory{fabric: f, context: context, link: link, pipelines: make([]pipeline, maxPipelines)}
	m.slots.Init(maxPipelines)
	var start uint64
	for _, r := range regions {
		key, err := link.Unpack(r.GetRkey())
		if err != nil {
			return nil, err
		}
		m.regions = append(m.regions, region{start, start + r.GetLength(), r.GetAddress(), key})
		start += r.GetLength()
	}
	return m, nil
}

// close frees the bounce buffers. The link must have been shut down, and no transfer may be under way.
func (m *remoteMemory) close() {
	for _, p := range m.pipelines {
		if p.bounce != nil {
			p.bounce.Close()
		}
	}
}

// reset empties the batch, and drops its references to the caller's buffers.
func (b *batch) reset() {
	clear(b.bounced)
	b.ops, b.bounced = b.ops[:0], b.bounced[:0]
}

func (m *remoteMemory) Read(ctx context.Context, pieces []transport.Piece) error {
	return m.transfer(ctx, &cursor{pieces: pieces}, binding.Get)
}

func (m *remoteMemory) Write(ctx context.Context, pieces []transport.Piece) error {
	return m.transfer(ctx, &cursor{pieces: pieces}, binding.Put)
}

// transfer moves the rest of the cursor's pieces. Once it returns, with any result, nothing touches their buffers.
func (m *remoteMemory) transfer(ctx context.Context, rest *cursor, direction binding.Direction) error {
	slot, err := m.slots.Acquire(ctx)
	if err != nil {
		return err
	}
	defer m.slots.Release(slot)
	p := &m.pipelines[slot]
	if p.bounce == nil {
		p.bounce, err = m.context.Alloc(2 * bounceBytes)
		if err != nil {
			return err
		}
		for i := range p.batches {
			p.batches[i] = batch{index: 2*slot + i, bounce: p.bounce.Bytes[i*bounceBytes:][:bounceBytes]}
		}
	}
	defer p.batches[0].reset()
	defer p.batches[1].reset()
	err = m.run(ctx, p, rest, direction)
	if err != nil {
		m.drain(ctx, p)
	}
	return err
}

// run alternates between the pipeline's two batches. After an error, operations may still be in flight.
func (m *remoteMemory) run(ctx context.Context, p *pipeline, rest *cursor, direction binding.Direction) error {
	current, previous := &p.batches[0], &p.batches[1]
	for ; !rest.done(); current, previous = previous, current {
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := m.fill(p, current, rest, direction); err != nil {
			return err
		}
		if direction == binding.Put && rest.done() {
			direction = binding.PutAndFlush
		}
		m.fabric.count(current, direction)
		if err := m.link.Post(current.index, current.ops, direction); err != nil {
			return err
		}
		if err := m.finish(ctx, previous); err != nil {
			return err
		}
	}
	return m.finish(ctx, previous)
}

// fill builds one batch's operations from the cursor. For a write, it also copies into the bounce buffer.
func (m *remoteMemory) fill(p *pipeline, b *batch, rest *cursor, direction binding.Direction) error {
	bounce := b.bounce
	for budget := batchBytes; budget > 0 && len(b.ops) < batchOps && len(bounce) > 0 && !rest.done(); {
		addr, buf := rest.peek()
		i := sort.Search(len(m.regions), func(i int) bool { return m.regions[i].end > addr })
		if i == len(m.regions) {
			return transport.ErrOutside
		}
		region := &m.regions[i]
		buf = buf[:min(uint64(min(len(buf), budget)), region.end-addr)]
		var registration *binding.Registration
		if rest.registrations != nil {
			registration = rest.registrations[len(rest.registrations)-len(rest.pieces)]
		} else if len(buf) >= inPlaceFrom {
			registration = m.fabric.registrationOf(m.context, buf)
		}
		local := buf
		if registration == nil {
			buf = buf[:min(len(buf), len(bounce))]
			local, registration = bounce[:len(buf)], p.bounce.Registration
			bounce = bounce[len(buf):]
			m.fabric.counts.copiedBytes.Add(uint64(len(buf)))
			if direction == binding.Get {
				b.bounced = append(b.bounced, buf)
			} else {
				copy(local, buf)
			}
		}
		b.ops = append(b.ops, binding.NewOp(local, registration, region.remote+addr-region.start, region.key))
		rest.skip(len(buf))
		budget -= len(buf)
	}
	return nil
}

// finish waits for a posted batch, copies a read's bytes out of the bounce buffer, and empties the batch.
func (m *remoteMemory) finish(ctx context.Context, b *batch) error {
	if len(b.ops) == 0 {
		return nil
	}
	if err := m.link.Wait(ctx, b.index); err != nil {
		return err
	}
	bounce := b.bounce
	for _, buf := range b.bounced {
		bounce = bounce[copy(buf, bounce):]
	}
	b.reset()
	return nil
}

// drainTime is how long a cancelled transfer may take before the link is shut down to stop it.
const drainTime = 500 * time.Millisecond

// drain returns once nothing that the pipeline has posted can still run. If that takes longer than drainTime,
// it shuts the link down, which ends the session.
func (m *remoteMemory) drain(ctx context.Context, p *pipeline) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), drainTime)
	defer cancel()
	err := errors.Join(m.link.Wait(ctx, p.batches[0].index), m.link.Wait(ctx, p.batches[1].index))
	if err == nil {
		// A completed put may still be on its way to a reservation that the caller is about to release, so flush.
		err = errors.Join(m.link.Post(p.batches[0].index, nil, binding.PutAndFlush), m.link.Wait(ctx, p.batches[0].index))
	}
	if err != nil {
		m.link.ShutDown()
	}
}

// cursor is the part of a list of pieces that is still to be transferred. offset is a position in pieces[0].
type cursor struct {
	pieces []transport.Piece
	offset int
	// registrations is set only for device memory. It has an entry for each piece of the original list, and does not
	// shrink as pieces does.
	registrations []*binding.Registration
}

// done drops the finished pieces, and reports whether none is left. It must be called before each peek.
func (c *cursor) done() bool {
	for len(c.pieces) > 0 && c.offset == len(c.pieces[0].Buf) {
		c.pieces, c.offset = c.pieces[1:], 0
	}
	return len(c.pieces) == 0
}

// peek returns what remains of the current piece.
func (c *cursor) peek() (addr uint64, buf []byte) {
	return c.pieces[0].Addr + uint64(c.offset), c.pieces[0].Buf[c.offset:]
}

func (c *cursor) skip(n int) { c.offset += n }
