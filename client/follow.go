package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/remotedram/remotedram/internal/base/clock"
	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

const (
	// seedStagger is how long Dial waits for a silent seed before it tries the next one too.
	seedStagger = 250 * time.Millisecond
	// betterSeedTimeout is how long Dial waits for a seed that has a lease, once one without has answered.
	betterSeedTimeout = time.Second
	// idleRefresh keeps a client with no session from losing track of a cluster whose nodes are replaced one by one.
	idleRefresh = 30 * time.Second
	// refreshWidth is how many nodes a refresh picks from each of three sets: the nodes that it is still connected to,
	// the members and the seeds.
	refreshWidth = 3
	// refreshTimeout bounds one refresh, and refreshGap is the least time between two.
	refreshTimeout, refreshGap = time.Second, 10 * time.Millisecond
	// refreshStagger spares the other nodes if the first answers at once.
	refreshStagger = 20 * time.Millisecond
	// keepChannelsFor is how long the connections of a refresh are kept for the next.
	keepChannelsFor = 2 * time.Second
)

var errNewCluster = fmt.Errorf("%w: every node has been restarted, as a new and empty cluster; connect again to use it", kvstore.ErrDataLost)

// mapFollower keeps a router's routes up to date, and opens and closes their connections as nodes come and go. It
// fetches the cluster map from any node, never from the Raft leader as such, so the number of clients does not load the
// leader. Dial calls bootstrap, and from then on only the goroutine of run changes the follower, so it has no lock. The
// exception is homePath.
type mapFollower struct {
	router   *router
	dialer   *nodeconn.Dialer
	fallback *fallback
	// seeds are the addresses that were given to Dial.
	seeds []string
	// aliases has the addresses at which seeds were reached. Behind a tunnel or a load balancer, those differ from the
	// addresses that the nodes advertise.
	aliases map[clustermap.NodeID]string
	// advertised has the address that the node at each seed advertises. It stands in for aliases while the client is out of range.
	advertised map[string]string
	// home is the node that answered at Dial. It is set before the first session, and never changes.
	home clustermap.NodeID
	// homePath is the path of the latest session with home, or with a restarted node at the same address.
	homePath atomic.Pointer[nodeconn.Path]
	// channels has the connections over which the map has lately been fetched. In an outage that happens all the time,
	// and a handshake for each fetch would keep the nodes from recovering.
	channels control.Channels
}

// onConnect is called for each new session, on the goroutine that made it.
func (f *mapFollower) onConnect(id clustermap.NodeID, path nodeconn.Path) {
	if last := f.homePath.Load(); id == f.home || last != nil && last.Address == path.Address {
		f.homePath.Store(&path)
	}
}

// mapAnswer is one node's response to a request for the map, or the failure to get one.
type mapAnswer struct {
	address string
	*proto.MapResponse
	err error
}

// rank is higher for a node whose map is more likely to be current. It accepts a nil answer.
func (a *mapAnswer) rank() int {
	switch {
	case a == nil || a.err != nil:
		return 0
	case a.GetLeased():
		return 3
	case a.GetCluster() != 0:
		return 2
	default:
		return 1
	}
}

// askAll asks nodes for what has changed since the known map, which may be nil. It does so as askInTurn does.
func (f *mapFollower) askAll(ctx context.Context, addresses []string, known *clustermap.Map, stagger time.Duration,
	take func(mapAnswer) (enough bool),
) {
	req := control.NewMapRequest(0, 0)
	if known != nil {
		req.Cluster, req.Version = known.Cluster, known.Version
	}
	ask := func(ctx context.Context, address string) mapAnswer {
		response, err := control.CallOver(ctx, &f.channels, address, proto.NodeClient.Map, req)
		return mapAnswer{address, response, err}
	}
	askInTurn(ctx, addresses, stagger, ask, take)
}

// askInTurn asks nodes a question. It passes the answers to take as they come, on the caller's goroutine, until take has enough.
// It asks the next node once the one before has answered, or has been silent for stagger.
func askInTurn[Answer any](ctx context.Context, addresses []string, stagger time.Duration,
	ask func(ctx context.Context, address string) Answer, take func(Answer) (enough bool),
) {
	ctx, cancel := context.WithCancel(ctx)
	var asking sync.WaitGroup
	defer asking.Wait()
	defer cancel()
	answers := make(chan Answer, len(addresses))
	for asked, answered := 0, 0; answered < len(addresses); {
		var next <-chan time.Time
		if asked < len(addresses) {
			address := addresses[asked]
			asking.Go(func() { answers <- ask(ctx, address) })
			asked, next = asked+1, time.After(stagger)
		}
		select {
		case a := <-answers:
			answered++
			if enough := take(a); enough {
				return
			}
		case <-next:
		}
	}
}

// bootstrap gets the first map from the best seed that answers. It also opens a session with that seed, so that Dial
// fails if no path to it works.
func (f *mapFollower) bootstrap(ctx context.Context) error {
	// refused is the answer of a seed that shares no version with the client. isOutOfRange is whether that seed has a lease.
	var best, refused *mapAnswer
	var isOutOfRange bool
	var failures []error
	asking, stopAsking := context.WithCancel(ctx)
	defer stopAsking()
	defer f.channels.DropAll()
	f.askAll(asking, f.seeds, nil, seedStagger, func(a mapAnswer) bool {
		if errors.Is(a.err, compat.ErrMismatch) {
			if refused == nil {
				time.AfterFunc(betterSeedTimeout, stopAsking)
			}
			refused = &a
			isOutOfRange = f.hasLease(asking, a.address)
			return isOutOfRange
		}
		failures = append(failures, a.err)
		if a.rank() > best.rank() {
			if best == nil {
				time.AfterFunc(betterSeedTimeout, stopAsking)
			}
			best = &a
		}
		return a.GetLeased()
	})
	if isOutOfRange || refused != nil && best == nil {
		return f.bootstrapOutOfRange(ctx, refused.err, refused.address)
	}
	if best == nil {
		return errors.Join(failures...)
	}
	f.home = clustermap.NodeID(best.GetIncarnation())
	f.aliases[f.home] = best.address
	if best.GetCluster() != 0 {
		if err := f.adopt(nil, best.GetMap()); err != nil {
			return err
		}
	}
	if best.GetLeased() && best.GetCluster() != 0 {
		mismatch := mismatchOf(f.router.current.Load().m)
		if mismatch != nil {
			return f.bootstrapOutOfRange(ctx, mismatch, best.address)
		}
	}
	// The seed may not be a member yet. No call can see the routes before Dial returns, so they may still change.
	conns := f.router.current.Load().nodes
	if conns[f.home] == nil {
		conns[f.home] = f.dialer.NewConn(f.home, best.address, "")
	}
	err := onNode(ctx, conns[f.home], func(*nodeconn.Session) error { return nil })
	if err != nil && ctx.Err() != nil {
		return fmt.Errorf("connect to %s: %w", best.address, ctx.Err())
	}
	return nodeconn.Cause(err)
}

// run refreshes the map whenever the router asks for that, until the client is closed.
func (f *mapFollower) run() {
	var channelsIdle <-chan time.Time
	for {
		idle := idleRefresh
		if f.router.current.Load().stable != nil {
			idle = stableRefresh
		}
		select {
		case <-f.router.wake:
		case <-channelsIdle:
			f.channels.DropAll()
			continue
		case <-time.After(idle):
		case <-f.router.alive.Done():
			return
		}
		// The swap comes first, so that a call which asks during this fetch waits for the next one.
		done := f.router.refreshed.Swap(new(make(chan struct{})))
		f.fetchMap()
		close(*done)
		channelsIdle = time.After(keepChannelsFor)
		_ = retry.Sleep(f.router.alive, refreshGap) // the select above sees a close
	}
}

// fetchMap asks a few nodes for a newer map, and stops at the first member that has a lease. If only nodes of another
// cluster answer, it decides whether to move to that cluster or to fail all calls.
func (f *mapFollower) fetchMap() {
	ctx, cancel := context.WithTimeout(f.router.alive, refreshTimeout)
	defer cancel()
	current := &f.router.current
	// A rollback is final. The folder goes on counting changes, so it would soon pass for the right one.
	if current.Load().isRolledBack() {
		return
	}
	if current.Load().stable != nil {
		_ = f.fetchView(ctx) // The calls report that no node answers.
		return
	}
	known := current.Load().m
	// answered is whether the known cluster has answered, and foreign is the answer of a seed in another cluster.
	var answered bool
	var foreign *mapAnswer
	// mismatch says why the client is out of range, if the node at mismatchAt has shown that it is.
	var mismatch error
	var mismatchAt string
	f.askAll(ctx, f.pickAddresses(known), known, refreshStagger, func(a mapAnswer) bool {
		isSeed := slices.Contains(f.seeds, a.address)
		if a.err == nil && isSeed {
			f.aliases[clustermap.NodeID(a.GetIncarnation())] = a.address
		}
		switch {
		case errors.Is(a.err, compat.ErrMismatch):
			if mismatch == nil && f.hasLease(ctx, a.address) {
				mismatch, mismatchAt = a.err, a.address
			}
		case a.GetCluster() == 0:
		case current.Load().showsRollback(a):
			f.failAllCalls(errRolledBack)
			answered = true
			return true
		case known != nil && a.GetCluster() == known.Cluster:
			// If a map does not decode, the old one stays. Its nodes refuse the keys that they no longer serve.
			var err error
			if len(a.GetMap()) > 0 {
				err = f.adopt(current.Load().m, a.GetMap())
			}
			answered = answered || err == nil
			if a.GetLeased() {
				f.router.leasedAt.Store(int64(clock.Now()))
				mismatch, mismatchAt = mismatchOf(current.Load().m), a.address
			}
			return answered && a.GetLeased()
		case isSeed && a.GetLeased():
			foreign = &a
			return known == nil
		}
		return false
	})
	switch {
	case foreign == nil || answered:
	case known == nil || len(known.Members) == 1 && !known.Members[0].Durable:
		// A single node that restarts without a data folder is expected to be empty.
		_ = f.adopt(nil, foreign.GetMap())
	case current.Load().gone == nil && f.hasEnded(current.Load().view()):
		// Moving to the new cluster would turn every lost key into one that is not found.
		f.failAllCalls(errNewCluster)
	}
	f.leaveRange(mismatch, mismatchAt)
}

// pickAddresses returns the nodes that one refresh asks, in order. Those that need no new connection come first.
func (f *mapFollower) pickAddresses(known *clustermap.Map) []string {
	var members []string
	if known != nil {
		for _, member := range known.Members {
			if !member.Down {
				members = append(members, cmp.Or(f.aliases[member.ID], member.Address))
			}
		}
	}
	return f.pickAmong(members)
}

// pickAmong is pickAddresses for the addresses of the members that are up.
func (f *mapFollower) pickAmong(members []string) (picked []string) {
	connected := slices.DeleteFunc(slices.Concat(members, f.seeds), func(address string) bool { return !f.channels.Has(address) })
	for _, set := range [][]string{connected, members, f.seeds} {
		for _, i := range rand.Perm(len(set))[:min(len(set), refreshWidth)] {
			if !slices.Contains(picked, set[i]) {
				picked = append(picked, set[i])
			}
		}
	}
	return picked
}

// hasEnded reports whether every node of a cluster has provably ended: its address refuses connections, or has a node of
// another cluster. Silence is no proof. It asks the stable service, which answers whatever release now has the address.
func (f *mapFollower) hasEnded(v *stableView) bool {
	ctx, cancel := context.WithTimeout(f.router.alive, refreshTimeout)
	defer cancel()
	var addresses []string
	for _, node := range v.nodes {
		addresses = append(addresses, node.GetAddress())
	}
	ended := true
	askInTurn(ctx, addresses, 0, f.askNodes, func(a nodesAnswer) bool {
		ended = errors.Is(a.err, syscall.ECONNREFUSED) || a.err == nil && a.GetCluster() != v.cluster
		return !ended
	})
	return ended
}

// adopt applies an encoded change to base, or decodes a whole map if base is nil, and routes by the result.
func (f *mapFollower) adopt(base *clustermap.Map, encoded []byte) error {
	m, err := base.Update(encoded)
	if err != nil || m == base {
		return err
	}
	old := f.router.current.Load()
	folder := onlyFolder(m.Members, func(member clustermap.Member) uint64 { return member.Folder })
	next := &routes{m: m, nodes: map[clustermap.NodeID]*nodeconn.Conn{}, rollback: rollbackDetectorFor(folder, old.rollback)}
	if old.stable != nil {
		next.stable, next.gone = old.stable, old.gone
	}
	for _, member := range m.Members {
		if !member.Down {
			next.nodes[member.ID] = old.nodes[member.ID]
			if next.nodes[member.ID] == nil { // a new Conn connects at its first use
				next.nodes[member.ID] = f.dialer.NewConn(member.ID, member.Address, f.aliases[member.ID])
			}
		}
	}
	next.primaries = make([]*nodeconn.Conn, len(m.Partitions))
	for i := range m.Partitions {
		next.primaries[i] = next.nodes[m.Partitions[i].Primary()]
	}
	next.onOneNode = !slices.ContainsFunc(next.primaries, func(c *nodeconn.Conn) bool { return c == nil || c != next.primaries[0] })
	f.router.publish(next)
	// Connections are closed only now, so that the calls which fail on them find the new routes.
	for id, conn := range old.nodes {
		if m.Member(id) == nil {
			// A node that has left in good order still answers for a moment. Waiting for that keeps writes out of doubt.
			time.AfterFunc(m.Lease/4, conn.Close)
		} else if !m.Up(id) {
			conn.Close()
		}
	}
	f.forgetAliases(old.m, m)
	return nil
}

// forgetAliases drops the aliases of the nodes that have left between two maps, of which old may be nil. A seed that is not a
// member yet keeps its alias.
func (f *mapFollower) forgetAliases(old, m *clustermap.Map) {
	if old == nil {
		return
	}
	for _, member := range old.Members {
		if m.Member(member.ID) == nil {
			delete(f.aliases, member.ID)
		}
	}
}

// failAllCalls closes all connections and has calls fail with an error, until a later map replaces the routes.
func (f *mapFollower) failAllCalls(gone error) {
	old := f.router.current.Load()
	f.router.publish(&routes{m: old.m, gone: gone, rollback: old.rollback})
	for _, conn := range old.nodes {
		conn.Close()
	}
}
