package client

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/base/host"
	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// Nodes is what a KV cache and a node's gateway need of a client beside [Client.Stored]. It is for this module's own packages, and may change in any
// release.
type Nodes struct {
	router *router
	dialer *nodeconn.Dialer
}

// Nodes returns the client's [Nodes].
func (c *Client) Nodes() Nodes { return Nodes{&c.router, c.dialer} }

// Map returns the client's cluster map. It fails at once if the cluster has not formed, or the client is out of range.
func (n Nodes) Map() (*clustermap.Map, error) {
	m, err := n.router.current.Load().clusterMap()
	if errors.Is(err, errForming) {
		n.router.refresh()
	}
	return m, err
}

// Flush is [Client.FlushPrefix] of several prefixes, for the writes of others. It leaves it to them to find out whether a crash
// has lost those, and returns the version of the map at which a crash last lost any.
func (n Nodes) Flush(ctx context.Context, prefixes ...string) (lastLoss uint64, _ error) {
	for _, prefix := range prefixes {
		if err := request.CheckRead(prefix, new(request.ReadOptions)); err != nil {
			return 0, err
		}
	}
	return flushCluster(ctx, n.router, prefixes...)
}

// Presence is what [Nodes.Find] has found of one key.
type Presence struct {
	Size       int64
	Generation kvstore.Generation
	// Err is nil if the key has a value.
	Err error
}

// errNotAsked is the result of the keys that come long after one whose node has failed. It says nothing of their own nodes.
var errNotAsked = errors.New("the key was left out, since the node of an earlier one has failed")

// Find is [Client.StatBatch] of keys as they are stored, with less to copy for each. found must be as long as keys.
func (n Nodes) Find(ctx context.Context, keys []string, found []Presence) {
	var failure error
	for some := range slices.Chunk(keys, groupSize) {
		g := newReadGroup(len(some))
		for i, key := range some {
			r := &g.reads[i]
			r.key, r.asStored, r.skipsMeta = key, true, true
			r.start(n.dialer)
		}
		if failure == nil {
			failure = endsBatch(g.run(ctx, n.router))
		} else {
			g.fail(errNotAsked)
		}
		for i := range some {
			r := &g.reads[i]
			found[i] = Presence{r.info.Size, r.info.Generation, r.err}
		}
		found = found[len(some):]
		g.recycle()
	}
}

const errNodeDown = request.RetryError("the node is down")

// Call sends one node some requests, and returns the first error. It makes one try, and asks for a new map if that fails.
func (n Nodes) Call(ctx context.Context, id clustermap.NodeID, requests []request.Request) (failure error) {
	defer func() {
		if failure != nil {
			n.router.refresh()
		}
	}()
	conn := n.router.current.Load().nodes[id]
	if conn == nil {
		return errNodeDown
	}
	return onNode(ctx, conn, func(s *nodeconn.Session) error {
		var refusal error
		_, _, err := s.Call(ctx, requests, func(_ int, reply request.Reply) error {
			refusal = cmp.Or(refusal, reply.Err)
			return nil
		})
		return cmp.Or(err, refusal)
	})
}

// SharesMemory reports whether the client reaches a node through shared memory. It connects to the node if that is on this host.
func (n Nodes) SharesMemory(ctx context.Context, id clustermap.NodeID) (shares bool, _ error) {
	r := n.router.current.Load()
	conn := r.nodes[id]
	if conn == nil || r.m.Member(id).Host != host.ID() {
		return false, nil
	}
	err := onNode(ctx, conn, func(s *nodeconn.Session) error {
		shares = s.Mapped() != nil
		return nil
	})
	return shares, err
}

// maxClockError is by how much this host's clock may differ from a node's before [Nodes.Clock] follows the node's. That is known
// only roughly, so following it always would make the time jump back and forth.
const maxClockError = time.Second

// Clock returns the cluster's time of day. So clients agree on the order of their calls even if their own clocks are wrong.
func (n Nodes) Clock() time.Time {
	now, r := time.Now(), n.router.current.Load()
	if r.m == nil {
		return now
	}
	for i := range r.m.Members {
		conn := r.nodes[r.m.Members[i].ID]
		if conn == nil {
			continue
		}
		if s := conn.LiveSession(); s != nil {
			theirs := s.Control.NodeClock()
			s.Release()
			if theirs.Sub(now).Abs() > maxClockError {
				return theirs
			}
			break
		}
	}
	return now
}

type withoutFailoverKey struct{}

// WithoutFailover returns a context whose calls fail as soon as their node is found to be out of reach, instead of waiting until
// another has taken its place.
func (Nodes) WithoutFailover(ctx context.Context) context.Context {
	return context.WithValue(ctx, withoutFailoverKey{}, true)
}

// refusesFailover reports whether a call should end with err, because only a failover could help and it must not wait for one.
func refusesFailover(ctx context.Context, err error) bool {
	return ctx.Value(withoutFailoverKey{}) != nil && !errors.Is(err, request.ErrRetry)
}
