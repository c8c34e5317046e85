package cluster

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/clock"
	"github.com/remotedram/remotedram/internal/cluster/replica"
	"github.com/remotedram/remotedram/internal/parallel"
	"github.com/remotedram/remotedram/internal/partition"
	"github.com/remotedram/remotedram/internal/session"
	"github.com/remotedram/remotedram/internal/wire"
	"github.com/remotedram/remotedram/proto/peer"
)

// world is the real [replica.World]. Updates travel as a client's writes do, on the same paths.
type world struct {
	member *Member
	dialer *session.Dialer
	// register lets RDMA send values from the node's own memory. It waits for a first peer, since it pins that memory a second time.
	register func()
	// renewal asks for a report.
	renewal chan struct{}
	// losses wakes the healer.
	losses chan struct{}
	// news is closed when there is a new map, or the node has taken partitions over.
	news atomic.Pointer[chan struct{}]

	mu      sync.Mutex
	keepers map[partition.NodeID]*session.Keeper
}

func newWorld(m *Member) (*world, error) {
	dialer, err := session.NewDialer(m.config.Keyring.Identity(), m.config.Transport, m.config.UCX, session.Hooks{})
	if err != nil {
		return nil, err
	}
	w := &world{member: m, dialer: dialer, renewal: make(chan struct{}, 1), losses: make(chan struct{}, 1), keepers: map[partition.NodeID]*session.Keeper{}}
	// If that fails, values go through a bounce buffer. The registration ends with the dialer.
	w.register = sync.OnceFunc(func() { _, _ = dialer.Register(m.config.Space, true) })
	w.news.Store(new(make(chan struct{})))
	return w, nil
}

func (w *world) close() { w.dialer.Close() }

func (w *world) Now() time.Duration    { return clock.Now() }
func (w *world) Clock() time.Time      { return time.Now() }
func (w *world) NewLock() replica.Lock { return new(sync.Mutex) }

func (w *world) Renew() {
	parallel.Wake(w.renewal)
}

func (w *world) WakeHealer() {
	parallel.Wake(w.losses)
}

func (w *world) Sleep(ctx context.Context, d time.Duration) { w.sleepUnless(ctx, *w.news.Load(), d) }

func (w *world) sleepUnless(ctx context.Context, news <-chan struct{}, d time.Duration) {
	select {
	case <-time.After(d):
	case <-news:
	case <-ctx.Done():
	}
}

// announce ends the waits for nodes that a new map has no use for, and wakes all sleepers.
func (w *world) announce(m *partition.Map) {
	w.mu.Lock()
	for id, keeper := range w.keepers {
		if !m.Up(id) {
			keeper.Retire()
			delete(w.keepers, id)
		}
	}
	w.mu.Unlock()
	w.wakeSleepers()
}

func (w *world) wakeSleepers() { close(*w.news.Swap(new(make(chan struct{})))) }

// forget drops a node's session, with its rkeys.
func (w *world) forget(node *peer.Identity) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if keeper := w.keepers[partition.NodeID(node.GetIncarnation())]; keeper != nil {
		keeper.Retire()
		delete(w.keepers, partition.NodeID(node.GetIncarnation()))
	}
}

func (w *world) keeper(id partition.NodeID) *session.Keeper {
	w.register()
	w.mu.Lock()
	defer w.mu.Unlock()
	if m := w.member.Map(); w.keepers[id] == nil && m.Up(id) {
		w.keepers[id] = w.dialer.Keeper(id, m.Member(id).Address, "")
	}
	return w.keepers[id]
}

func (w *world) paths() (names []string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, keeper := range w.keepers {
		if path, live := keeper.Path(); live {
			names = append(names, path.Name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func (w *world) Deliver(ctx context.Context, parcels []*replica.Parcel, patience time.Duration) {
	parallel.Each(len(parcels), func(i int) { w.deliver(ctx, parcels[i], patience) })
}

// slowestByte is the most that one more byte may take: 10 MB/s.
const slowestByte = 100 * time.Nanosecond

func (w *world) deliver(ctx context.Context, parcel *replica.Parcel, patience time.Duration) {
	keeper := w.keeper(parcel.To)
	if keeper == nil {
		return
	}
	for i := range parcel.Updates {
		patience += time.Duration(len(parcel.Updates[i].Data)) * slowestByte
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	s, err := keeper.Session(ctx)
	if err != nil {
		return
	}
	defer s.Release()
	if err := send(ctx, s, parcel); err != nil {
		// That frees what the node had reserved, and has the next try connect afresh.
		s.Control.End(err)
	}
}

// send sets the results of the updates that the node answers.
func send(ctx context.Context, s *session.Session, parcel *replica.Parcel) error {
	var reserves, follows []wire.Request
	var large, sent []int
	for i, u := range parcel.Updates {
		if len(u.Data) <= s.Inline {
			follows, sent = append(follows, u), append(sent, i)
			continue
		}
		reserve := wire.Request{Op: wire.OpReserve, Key: u.Key, Handle: s.NewHandle(), Size: uint64(len(u.Data)), Anyway: true}
		reserve.Write.Meta = u.Write.Meta
		reserves, large = append(reserves, reserve), append(large, i)
	}
	var extents []session.Extent
	_, _, err := s.Call(ctx, reserves, func(n int, reply wire.Reply) error {
		if reply.Err != nil {
			parcel.Results[large[n]] = reply.Err
			return nil
		}
		u := parcel.Updates[large[n]]
		extents = append(extents, session.Extent{Held: session.Held{Handle: reserves[n].Handle, Addr: reply.Addr}, Buf: u.Data})
		u.Handle, u.Size, u.Data = reserves[n].Handle, reserves[n].Size, nil
		follows, sent = append(follows, u), append(sent, large[n])
		return nil
	})
	if err == nil {
		err = s.Transfer(ctx, wire.OpWrite, extents)
	}
	if err == nil {
		_, _, err = s.Call(ctx, follows, func(n int, reply wire.Reply) error {
			parcel.Results[sent[n]] = reply.Err
			return nil
		})
	}
	return err
}
