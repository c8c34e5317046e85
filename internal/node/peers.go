package node

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/base/clock"
	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/membership"
	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/replication"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/proto/peer"
)

// peers is the real [replication.Env]: the clocks, and the way to the other nodes. Mutations travel as a client's
// writes do, on the same paths. It also runs the replicator's background tasks.
type peers struct {
	// alive ends when the node begins to close.
	alive  context.Context
	config *Config
	store  *store.Store
	// These two are set while the node opens, since each needs the peers first.
	member     *membership.Member
	replicator *replication.Replicator

	dialer *nodeconn.Dialer
	// register lets RDMA send values from the node's own memory. It waits for a first peer, since it pins that memory a second time.
	register func()
	// keyLost wakes the task that recovers lost keys.
	keyLost chan struct{}
	// blocksEvicted wakes the tasks that announce and follow evictions of blocks.
	blocksEvicted parallel.Broadcast
	// wake ends the sleeps of all tasks and rounds when there is a new map, or the node has taken partitions over.
	wake parallel.Broadcast
	// copied counts the bytes that have been sent to learners and successors. copyLimit waits until those fit the copy rate.
	copied    atomic.Uint64
	copyLimit func(bytes int64)

	pipelines pipelines
	// tasks has the goroutines of the streams and the relays.
	tasks sync.WaitGroup

	// mu guards streams, which has one for each node that is up and has lately been sent a batch, and each stream's used.
	mu      sync.Mutex
	streams map[clustermap.NodeID]*stream
}

// IdleTimeout returns how long a node keeps a session with another node that it does not use.
func IdleTimeout(sessionTimeout time.Duration) time.Duration { return 3 * sessionTimeout }

func newPeers(alive context.Context, config *Config, space []byte, keys *store.Store) (*peers, error) {
	dialer, err := nodeconn.NewDialer(config.Keyring.Identity(), config.Transport, config.UCX, nodeconn.Hooks{})
	if err != nil {
		return nil, err
	}
	dialer.CloseIdleSessions(IdleTimeout(config.SessionTimeout))
	p := &peers{alive: alive, config: config, store: keys, dialer: dialer, keyLost: make(chan struct{}, 1), streams: map[clustermap.NodeID]*stream{}}
	// No round of a closing node waits for a follower.
	context.AfterFunc(alive, func() { p.disconnect(func(clustermap.NodeID) bool { return true }) })
	// If that fails, values go through a bounce buffer. The registration ends with the dialer.
	p.register = sync.OnceFunc(func() { _, _ = dialer.Register(space, true) })
	return p, nil
}

// close needs alive to have ended.
func (p *peers) close() {
	p.dialer.Close()
	p.tasks.Wait()
}

func (p *peers) Now() time.Duration        { return clock.Now() }
func (p *peers) Clock() time.Time          { return time.Now() }
func (p *peers) NewLock() replication.Lock { return new(sync.Mutex) }

func (p *peers) RenewLeaseSoon()  { p.member.RenewLeaseSoon() }
func (p *peers) RecoverKeysSoon() { parallel.Wake(p.keyLost) }
func (p *peers) EvictBlocksSoon() { p.blocksEvicted.Notify() }

func (p *peers) NewBackoff(first, limit time.Duration) retry.Backoff {
	return retry.NewBackoff(first, limit)
}

func (p *peers) Sleep(ctx context.Context, d time.Duration) { retry.SleepUnless(ctx, d, p.wake.Next()) }

// mapChanged ends the waits for nodes that a new map has no use for, and wakes all sleepers.
func (p *peers) mapChanged(m *clustermap.Map) {
	p.disconnect(func(id clustermap.NodeID) bool { return !m.Up(id) })
	p.pipelines.bySet.Clear()
	p.wake.Notify()
}

// forget drops a node's session, with its rkeys.
func (p *peers) forget(node *peer.Identity) {
	p.disconnect(func(id clustermap.NodeID) bool { return uint64(id) == node.GetIncarnation() })
}

// disconnect closes the connections to the chosen nodes. The next batch for one that is up connects afresh. It calls
// chosen with mu held.
func (p *peers) disconnect(chosen func(clustermap.NodeID) bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for id, s := range p.streams {
		if chosen(id) {
			s.close()
			delete(p.streams, id)
		}
	}
}

// streamTo returns the stream to a node. It returns nil if the map does not have that node as up, or this one is closing.
func (p *peers) streamTo(id clustermap.NodeID) *stream {
	p.mu.Lock()
	defer p.mu.Unlock()
	if m := p.replicator.Map(); p.streams[id] == nil && m.Up(id) && p.alive.Err() == nil {
		p.streams[id] = newStream(p.alive, p.dialer.NewConn(id, m.Member(id).Address, ""), &p.tasks)
	}
	s := p.streams[id]
	if s != nil {
		s.used = true
	}
	return s
}

// closeStreams closes the streams whose sessions have ended and that have not been used since the last call. It also closes those
// whose sessions have another version of the protocol than the active one, so that the next batch opens a session that has it.
func (p *peers) closeStreams() {
	m := p.replicator.Map()
	p.disconnect(func(id clustermap.NodeID) bool {
		s := p.streams[id]
		protocol, used := s.conn.Protocol(), s.used
		s.used = false
		if protocol == 0 {
			return !used
		}
		return protocol != m.Protocol
	})
}

// soleSession returns the session that all rounds for a node take, which the caller must release, or nil if there is no such one.
func (p *peers) soleSession(id clustermap.NodeID) *nodeconn.Session {
	if s := p.streamTo(id); s != nil {
		return s.conn.SoleSession()
	}
	return nil
}

// paths returns the names of the paths that sessions with other nodes use, each once.
func (p *peers) paths() (names []string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, s := range p.streams {
		if path, live := s.conn.Path(); live {
			names = append(names, path.Name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func (p *peers) Send(ctx context.Context, batches []*replication.Batch, timeout time.Duration) {
	parallel.Each(len(batches), func(i int) { p.sendBatch(ctx, batches[i], timeout) })
}

// slowestByte is the most that one more byte may take: 10 MB/s.
const slowestByte = 100 * time.Nanosecond

// sendBatch leaves the result of a request as [replication.ErrNoAnswer] unless the node answers it.
func (p *peers) sendBatch(ctx context.Context, batch *replication.Batch, timeout time.Duration) {
	p.register()
	to := p.streamTo(batch.To)
	if to == nil {
		return
	}
	for _, r := range batch.Requests {
		timeout += time.Duration(len(valueOf(r))) * slowestByte
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	s, err := to.conn.Session(ctx)
	if err != nil {
		return
	}
	defer s.Release()
	if err := send(ctx, s, batch); err != nil {
		// That frees what the node had reserved, and has the next try connect afresh.
		s.Control.End(err)
	}
}

// send runs a batch on a session, and sets the results of the requests that the node answers. A large value is
// uploaded first, unless a relay has done that, and its request then names the handle in its place.
func send(ctx context.Context, s *nodeconn.Session, batch *replication.Batch) error {
	var requests []request.Request
	var uploads []nodeconn.Upload
	// These have the index in the batch of each request, and of each upload.
	var sent, large []int
	var anyRelayed bool
	addUploaded := func(i int, handle uint64) {
		m := *batch.Requests[i].(*request.Replicate)
		m.Handle, m.Value = handle, nil
		requests, sent = append(requests, &m), append(sent, i)
	}
	for i, r := range batch.Requests {
		value := valueOf(r)
		if len(value) <= s.Inline {
			requests, sent = append(requests, r), append(sent, i)
			continue
		}
		relayed, _ := batch.UploadOf(i).(*relay)
		switch handle, refusal := relayed.take(ctx, s); {
		case handle != 0:
			anyRelayed = true
			addUploaded(i, handle)
		case refusal != nil:
			batch.Results[i] = refusal
		default:
			m := r.(*request.Replicate)
			reserve := request.Reserve{Key: m.Key, Options: request.WriteOptions{Meta: m.Info.Meta}, Size: uint64(len(value)), AllowNonPrimary: true}
			uploads, large = append(uploads, nodeconn.Upload{Reserve: reserve, Parts: [][]byte{value}}), append(large, i)
		}
	}
	for n := range uploads {
		uploads[n].HasMemory = anyRelayed
	}
	err := s.Upload(ctx, uploads, func(n int, refusal error) (stop bool) {
		batch.Results[large[n]] = refusal
		return false
	})
	if err != nil {
		return err
	}
	for n, i := range large {
		// An upload that the node has refused has no buffer, and has its result already.
		if handle := uploads[n].Buffer.Handle; handle != 0 {
			addUploaded(i, handle)
		}
	}
	_, _, err = s.Call(ctx, requests, func(n int, reply request.Reply) error {
		batch.Results[sent[n]] = reply.Err
		return nil
	})
	return err
}

// valueOf returns the value that a request of a batch carries, if any.
func valueOf(r request.Request) []byte {
	if m, ok := r.(*request.Replicate); ok {
		return m.Value
	}
	return nil
}
