package membership

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/base/clock"
	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/wire"
	"github.com/remotedram/remotedram/internal/replication"
	"github.com/remotedram/remotedram/proto/peer"
)

// world is the real [replication.Env]. Updates travel as a client's writes do, on the same paths.
type world struct {
	member *Member
	dialer *nodeconn.Dialer
	// register lets RDMA send values from the node's own memory. It waits for a first peer, since it pins that memory a second time.
	register func()
	// renewal asks for a report.
	renewal chan struct{}
	// losses wakes the healer.
	losses chan struct{}
	// news is closed when there is a new map, or the node has taken partitions over.
	news atomic.Pointer[chan struct{}]

	mu      sync.Mutex
	keepers map[clustermap.NodeID]*nodeconn.Conn
}

func newWorld(m *Member) (*world, error) {
	dialer, err := nodeconn.NewDialer(m.config.Keyring.Identity(), m.config.Transport, m.config.UCX, nodeconn.Hooks{})
	if err != nil {
		return nil, err
	}
	w := &world{member: m, dialer: dialer, renewal: make(chan struct{}, 1), losses: make(chan struct{}, 1), keepers: map[clustermap.NodeID]*nodeconn.Conn{}}
	// If that fails, values go through a bounce buffer. The registration ends with the dialer.
	w.register = sync.OnceFunc(func() { _, _ = dialer.Register(m.config.Space, true) })
	w.news.Store(new(make(chan struct{})))
	return w, nil
}

func (w *world) close() { w.dialer.Close() }

func (w *world) Now() time.Duration        { return clock.Now() }
func (w *world) Clock() time.Time          { return time.Now() }
func (w *world) NewLock() replication.Lock { return new(sync.Mutex) }

func (w *world) RenewLeaseSoon() {
	parallel.Wake(w.renewal)
}

func (w *world) RecoverKeysSoon() {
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
func (w *world) announce(m *clustermap.Map) {
	w.mu.Lock()
	for id, keeper := range w.keepers {
		if !m.Up(id) {
			keeper.Close()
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
	if keeper := w.keepers[clustermap.NodeID(node.GetIncarnation())]; keeper != nil {
		keeper.Close()
		delete(w.keepers, clustermap.NodeID(node.GetIncarnation()))
	}
}

func (w *world) keeper(id clustermap.NodeID) *nodeconn.Conn {
	w.register()
	w.mu.Lock()
	defer w.mu.Unlock()
	if m := w.member.Map(); w.keepers[id] == nil && m.Up(id) {
		w.keepers[id] = w.dialer.NewConn(id, m.Member(id).Address, "")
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

func (w *world) Send(ctx context.Context, parcels []*replication.Batch, patience time.Duration) {
	parallel.Each(len(parcels), func(i int) { w.deliver(ctx, parcels[i], patience) })
}

// slowestByte is the most that one more byte may take: 10 MB/s.
const slowestByte = 100 * time.Nanosecond

func (w *world) deliver(ctx context.Context, parcel *replication.Batch, patience time.Duration) {
	keeper := w.keeper(parcel.To)
	if keeper == nil {
		return
	}
	for i := range parcel.Requests {
		patience += time.Duration(len(parcel.Requests[i].Data)) * slowestByte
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
func send(ctx context.Context, s *nodeconn.Session, parcel *replication.Batch) error {
	var reserves, follows []wire.Request
	var large, sent []int
	for i, u := range parcel.Requests {
		if len(u.Data) <= s.Inline {
			follows, sent = append(follows, u), append(sent, i)
			continue
		}
		reserve := wire.Request{Op: wire.OpReserve, Key: u.Key, Handle: s.NewHandle(), Size: uint64(len(u.Data)), AllowNonPrimary: true}
		reserve.Write.Meta = u.Write.Meta
		reserves, large = append(reserves, reserve), append(large, i)
	}
	var extents []nodeconn.Extent
	_, _, err := s.Call(ctx, reserves, func(n int, reply wire.Reply) error {
		if reply.Err != nil {
			parcel.Results[large[n]] = reply.Err
			return nil
		}
		u := parcel.Requests[large[n]]
		extents = append(extents, nodeconn.Extent{RemoteBuffer: nodeconn.RemoteBuffer{Handle: reserves[n].Handle, Addr: reply.Addr}, Buf: u.Data})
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
