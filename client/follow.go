package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/remotedram/remotedram/internal/base/clock"
	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto"
)

const (
	// nextSeedAfter is how long a silent seed has before the next is tried beside it.
	nextSeedAfter = 250 * time.Millisecond
	// betterSeedTime is how long other seeds have, once one without a lease has answered.
	betterSeedTime = time.Second
	// idleRefresh keeps a client with no session from losing track of a cluster whose nodes are replaced.
	idleRefresh = 30 * time.Second
	// A refresh asks so many of the nodes that it has just asked, of the members and of the seeds, for at most so long, and then rests.
	refreshWidth = 3
	refreshTime  = time.Second
	refreshRest  = 10 * time.Millisecond
	// refreshStagger spares the other nodes if the first answers at once.
	refreshStagger = 20 * time.Millisecond
	// askingTime is how long the connections of a refresh are kept for the next.
	askingTime = 2 * time.Second
)

// answer is one node's word on the map.
type answer struct {
	address string
	*proto.MapResponse
	err error
}

// askAll yields nodes' answers as they come. With a stagger, it asks each only once the one before is slow or has failed.
func (c *Client) askAll(ctx context.Context, addresses []string, known *clustermap.Map, stagger time.Duration, take func(answer) (enough bool)) {
	ctx, cancel := context.WithCancel(ctx)
	var asking sync.WaitGroup
	defer asking.Wait()
	defer cancel()
	req := new(proto.MapRequest)
	if known != nil {
		req.Cluster, req.Version = known.Cluster, known.Version
	}
	answers := make(chan answer, len(addresses))
	for asked, answered := 0, 0; answered < len(addresses); {
		var next <-chan time.Time
		if asked < len(addresses) {
			address := addresses[asked]
			asking.Go(func() {
				response, err := control.CallOver(ctx, &c.asking, address, proto.NodeClient.Map, req)
				answers <- answer{address, response, err}
			})
			asked, next = asked+1, time.After(stagger)
		}
		select {
		case a := <-answers:
			if answered++; take(a) {
				return
			}
		case <-next:
		}
	}
}

// rank is higher for a node that knows more.
func (a *answer) rank() int {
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

// enter gets the map from a seed, and a session with it.
func (c *Client) enter(ctx context.Context) error {
	var best *answer
	var failures []error
	asking, enough := context.WithCancel(ctx)
	defer enough()
	defer c.asking.DropAll()
	c.askAll(asking, c.seeds, nil, nextSeedAfter, func(a answer) bool {
		if failures = append(failures, a.err); a.rank() > best.rank() {
			if best == nil {
				time.AfterFunc(betterSeedTime, enough)
			}
			best = &a
		}
		return a.GetLeased()
	})
	if best == nil {
		return errors.Join(failures...)
	}
	c.home = clustermap.NodeID(best.GetIncarnation())
	c.aliases[c.home] = best.address
	if best.GetCluster() != 0 {
		if err := c.adopt(nil, best.GetMap()); err != nil {
			return err
		}
	}
	r := c.routes.Load()
	if r.nodes[c.home] == nil {
		r.nodes[c.home] = c.dialer.NewConn(c.home, best.address, "")
	}
	s, err := r.nodes[c.home].Session(ctx)
	if err != nil {
		if ctx.Err() != nil {
			return fmt.Errorf("connect to %s: %w", best.address, ctx.Err())
		}
		return nodeconn.Cause(err)
	}
	s.Release()
	return nil
}

// heard is told of every lease. A newer map, or a node that is silent or has lost its own lease, is reason to look.
func (c *Client) heard(lease *proto.Lease) {
	r := c.routes.Load()
	// A node that has just left the cluster still renews its leases.
	if r.witness != nil && r.witness.folder == lease.GetFolder() {
		r.witness.saw(lease.GetSavedChanges())
	}
	if lease.GetNanos() == 0 || r.m == nil || lease.GetMapVersion() > r.m.Version {
		c.refresh()
	}
}

// refresh has the map fetched, and returns a channel that is closed after that.
func (c *Client) refresh() <-chan struct{} {
	done := *c.refreshed.Load()
	parallel.Wake(c.wake)
	return done
}

// follow alone changes the routes and the aliases, once Dial has returned.
func (c *Client) follow() {
	var unused <-chan time.Time
	for {
		select {
		case <-c.wake:
		case <-unused:
			c.asking.DropAll()
			continue
		case <-time.After(idleRefresh):
		case <-c.alive.Done():
			return
		}
		done := c.refreshed.Swap(new(make(chan struct{})))
		c.fetchMap()
		close(*done)
		unused = time.After(askingTime)
		select {
		case <-time.After(refreshRest):
		case <-c.alive.Done():
		}
	}
}

func (c *Client) fetchMap() {
	ctx, cancel := context.WithTimeout(c.alive, refreshTime)
	defer cancel()
	known := c.routes.Load().m
	// A folder that was rolled back goes on to count changes, so it would soon pass for the right one.
	if errors.Is(c.routes.Load().gone, errRolledBack) {
		return
	}
	var members []string
	if known != nil {
		for _, member := range known.Members {
			if !member.Down {
				members = append(members, c.addressOf(member))
			}
		}
	}
	var addresses []string
	connected := slices.DeleteFunc(slices.Concat(members, c.seeds), func(address string) bool { return !c.asking.Has(address) })
	for _, address := range slices.Concat(someOf(connected), someOf(members), someOf(c.seeds)) {
		if !slices.Contains(addresses, address) {
			addresses = append(addresses, address)
		}
	}

	var answered bool
	var stranger *answer
	c.askAll(ctx, addresses, known, refreshStagger, func(a answer) bool {
		isSeed := slices.Contains(c.seeds, a.address)
		if a.err == nil && isSeed {
			c.aliases[clustermap.NodeID(a.GetIncarnation())] = a.address
		}
		switch {
		case a.GetCluster() == 0:
		case c.routes.Load().rolledBack(a):
			c.giveUp(errRolledBack)
			answered = true
			return true
		case known != nil && a.GetCluster() == known.Cluster:
			// A map that does not decode leaves the old one, whose nodes refuse what they no longer serve.
			answered = len(a.GetMap()) == 0 || c.adopt(c.routes.Load().m, a.GetMap()) == nil || answered
			if a.GetLeased() {
				c.leasedAt.Store(int64(clock.Now()))
			}
			return answered && a.GetLeased()
		case isSeed && a.GetLeased():
			stranger = &a
			return known == nil
		}
		return false
	})
	switch {
	case stranger == nil || answered:
	case known == nil || len(known.Members) == 1 && !known.Members[0].Durable:
		// A single node that restarts without a data folder is expected to be empty.
		_ = c.adopt(nil, stranger.GetMap())
	case c.routes.Load().gone == nil && c.allGone(known):
		// To follow would turn every lost key into one that is not found.
		c.giveUp(errGone)
	}
}

// giveUp fails all calls with an error, until the store that the client knew answers again.
func (c *Client) giveUp(gone error) {
	old := c.routes.Load()
	c.routes.Store(&routes{m: old.m, gone: gone, witness: old.witness, replaced: make(chan struct{})})
	close(old.replaced)
	for _, keeper := range old.nodes {
		keeper.Close()
	}
}

// allGone reports whether every member has provably ended: its address refuses, or has another node.
func (c *Client) allGone(m *clustermap.Map) bool {
	ctx, cancel := context.WithTimeout(c.alive, refreshTime)
	defer cancel()
	var addresses []string
	for _, member := range m.Members {
		addresses = append(addresses, member.Address)
	}
	gone := true
	c.askAll(ctx, addresses, m, 0, func(a answer) bool {
		gone = errors.Is(a.err, syscall.ECONNREFUSED) || a.err == nil && a.GetCluster() != m.Cluster
		return !gone
	})
	return gone
}

func someOf(addresses []string) []string {
	addresses = slices.Clone(addresses)
	rand.Shuffle(len(addresses), func(i, j int) { addresses[i], addresses[j] = addresses[j], addresses[i] })
	return addresses[:min(len(addresses), refreshWidth)]
}

func (c *Client) addressOf(member clustermap.Member) string {
	return cmp.Or(c.aliases[member.ID], member.Address)
}

// adopt routes by what encoded makes of base, and ends the sessions with nodes that are out.
func (c *Client) adopt(base *clustermap.Map, encoded []byte) error {
	m, err := base.Update(encoded)
	if err != nil || m == base {
		return err
	}
	old := c.routes.Load()
	next := &routes{m: m, nodes: map[clustermap.NodeID]*nodeconn.Conn{}, primaries: make([]*nodeconn.Conn, len(m.Partitions)), replaced: make(chan struct{})}
	for _, member := range m.Members {
		if member.Down {
			continue
		}
		if next.nodes[member.ID] = old.nodes[member.ID]; next.nodes[member.ID] == nil {
			next.nodes[member.ID] = c.dialer.NewConn(member.ID, member.Address, c.aliases[member.ID])
		}
	}
	for number := range m.Partitions {
		next.primaries[number] = next.nodes[m.Partitions[number].Primary()]
	}
	next.onOneNode = !slices.ContainsFunc(next.primaries, func(k *nodeconn.Conn) bool { return k == nil || k != next.primaries[0] })
	next.witness = witnessFor(m, old.witness)
	c.routes.Store(next)
	close(old.replaced)
	for id, keeper := range old.nodes {
		if m.Member(id) == nil {
			// A node that has left in good order still answers for a moment, so no write need be in doubt.
			time.AfterFunc(m.Lease/4, keeper.Close)
			delete(c.aliases, id)
		} else if !m.Up(id) {
			keeper.Close()
		}
	}
	return nil
}
