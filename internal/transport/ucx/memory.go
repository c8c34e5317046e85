//go:build ucx

package ucx

import (
	"context"
	"errors"
	"sort"
	"sync"

	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/ucx/binding"
	"github.com/remotedram/remotedram/proto"
)

// A transfer goes in bounded rounds, two at a time, so that copying one overlaps
// moving the next and a cancelled transfer has little to drain.
const (
	roundOps    = 1024
	roundBytes  = 4 << 20
	bounceBytes = 256 << 10
	// Below inPlaceFrom, a copy costs less than finding the registration.
	inPlaceFrom = 1 << 10
	maxLanes    = binding.Batches / 2
)

// remoteMemory is a node's memory over RMA.
type remoteMemory struct {
	fabric  *Fabric
	context *binding.Context
	link    *binding.Link
	regions []region

	// tokens counts the transfers under way. Lanes are made as they are needed.
	tokens    chan struct{}
	mu        sync.Mutex
	all, idle []*lane
}

type region struct {
	// start and end are addresses in the node's space, and remote is start in its process.
	start, end, remote uint64
	key                binding.RemoteKey
}

// lane is what one transfer needs.
type lane struct {
	bounce *binding.Buffer
	rounds [2]round
}

type round struct {
	batch  int
	bounce []byte
	ops    []binding.Op
	// bounced is the caller's buffers that have a place in bounce, in order.
	bounced [][]byte
}

func newRemoteMemory(f *Fabric, context *binding.Context, link *binding.Link, regions []*proto.Region) (*remoteMemory, error) {
	m := &remoteMemory{fabric: f, context: context, link: link, tokens: make(chan struct{}, maxLanes)}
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

func (m *remoteMemory) close() {
	for _, l := range m.all {
		l.bounce.Close()
	}
}

func (m *remoteMemory) takeLane() (*lane, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if n := len(m.idle); n > 0 {
		l := m.idle[n-1]
		m.idle = m.idle[:n-1]
		return l, nil
	}
	bounce, err := m.context.Alloc(2 * bounceBytes)
	if err != nil {
		return nil, err
	}
	l := &lane{bounce: bounce}
	for i := range l.rounds {
		l.rounds[i] = round{batch: 2*len(m.all) + i, bounce: bounce.Bytes[i*bounceBytes:][:bounceBytes]}
	}
	m.all = append(m.all, l)
	return l, nil
}

func (m *remoteMemory) giveLane(l *lane) {
	l.rounds[0].reset()
	l.rounds[1].reset()
	m.mu.Lock()
	defer m.mu.Unlock()
	m.idle = append(m.idle, l)
}

func (r *round) reset() {
	clear(r.bounced)
	r.ops, r.bounced = r.ops[:0], r.bounced[:0]
}

func (m *remoteMemory) Read(ctx context.Context, pieces []transport.Piece) error {
	return m.transfer(ctx, &cursor{pieces: pieces}, binding.Get)
}

func (m *remoteMemory) Write(ctx context.Context, pieces []transport.Piece) error {
	return m.transfer(ctx, &cursor{pieces: pieces}, binding.Put)
}

func (m *remoteMemory) transfer(ctx context.Context, rest *cursor, direction binding.Direction) error {
	select {
	case m.tokens <- struct{}{}:
		defer func() { <-m.tokens }()
	case <-ctx.Done():
		return ctx.Err()
	}
	l, err := m.takeLane()
	if err != nil {
		return err
	}
	defer m.giveLane(l)
	if err = m.run(ctx, l, rest, direction); err != nil {
		m.drain(ctx, l)
	}
	return err
}

func (m *remoteMemory) run(ctx context.Context, l *lane, rest *cursor, direction binding.Direction) error {
	this, previous := &l.rounds[0], &l.rounds[1]
	for ; !rest.done(); this, previous = previous, this {
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := m.fill(l, this, rest, direction); err != nil {
			return err
		}
		if direction == binding.Put && rest.done() {
			direction = binding.PutAndFlush
		}
		m.fabric.count(this, direction)
		if err := m.link.Post(this.batch, this.ops, direction); err != nil {
			return err
		}
		if err := m.finish(ctx, previous); err != nil {
			return err
		}
	}
	return m.finish(ctx, previous)
}

// fill takes one round's operations from the cursor.
func (m *remoteMemory) fill(l *lane, r *round, rest *cursor, direction binding.Direction) error {
	bounce := r.bounce
	for budget := roundBytes; budget > 0 && len(r.ops) < roundOps && len(bounce) > 0 && !rest.done(); {
		addr, buf := rest.peek()
		i := sort.Search(len(m.regions), func(i int) bool { return m.regions[i].end > addr })
		if i == len(m.regions) {
			return transport.ErrOutside
		}
		region := &m.regions[i]
		buf = buf[:min(uint64(min(len(buf), budget)), region.end-addr)]
		var registration *binding.Registration
		if rest.onDevice != nil {
			registration = rest.onDevice[len(rest.onDevice)-len(rest.pieces)]
		} else if len(buf) >= inPlaceFrom {
			registration = m.fabric.registrationOf(m.context, buf)
		}
		local := buf
		if registration == nil {
			buf = buf[:min(len(buf), len(bounce))]
			local, bounce, registration = bounce[:len(buf)], bounce[len(buf):], l.bounce.Registration
			if m.fabric.counts.copiedBytes.Add(uint64(len(buf))); direction == binding.Get {
				r.bounced = append(r.bounced, buf)
			} else {
				copy(local, buf)
			}
		}
		r.ops = append(r.ops, binding.NewOp(local, registration, region.remote+addr-region.start, region.key))
		rest.skip(len(buf))
		budget -= len(buf)
	}
	return nil
}

func (m *remoteMemory) finish(ctx context.Context, r *round) error {
	if len(r.ops) == 0 {
		return nil
	}
	if err := m.link.Wait(ctx, r.batch); err != nil {
		return err
	}
	bounce := r.bounce
	for _, buf := range r.bounced {
		bounce = bounce[copy(buf, bounce):]
	}
	r.reset()
	return nil
}

// drain returns once nothing that the lane posted can still run.
func (m *remoteMemory) drain(ctx context.Context, l *lane) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), binding.DrainTime)
	defer cancel()
	err := errors.Join(m.link.Wait(ctx, l.rounds[0].batch), m.link.Wait(ctx, l.rounds[1].batch))
	if err == nil {
		// A put that completed may still be on its way to memory that is about to be released.
		err = errors.Join(m.link.Post(l.rounds[0].batch, nil, binding.PutAndFlush), m.link.Wait(ctx, l.rounds[0].batch))
	}
	if err != nil {
		m.link.ShutDown()
	}
}

// cursor is what remains of a list of pieces.
type cursor struct {
	pieces []transport.Piece
	offset int
	// onDevice, for a device's pieces, has the registration of each that the list began with.
	onDevice []*binding.Registration
}

func (c *cursor) done() bool {
	for len(c.pieces) > 0 && c.offset == len(c.pieces[0].Buf) {
		c.pieces, c.offset = c.pieces[1:], 0
	}
	return len(c.pieces) == 0
}

func (c *cursor) peek() (addr uint64, buf []byte) {
	return c.pieces[0].Addr + uint64(c.offset), c.pieces[0].Buf[c.offset:]
}

func (c *cursor) skip(n int) { c.offset += n }
