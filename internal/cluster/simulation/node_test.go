package simulation

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/cluster/coordinator"
	"github.com/remotedram/remotedram/internal/cluster/replica"
	"github.com/remotedram/remotedram/internal/engine"
	"github.com/remotedram/remotedram/internal/layout"
	"github.com/remotedram/remotedram/internal/partition"
	"github.com/remotedram/remotedram/internal/tier"
	"github.com/remotedram/remotedram/internal/wire"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto/peer"
)

const lease = time.Second

var ctx = context.Background()

// cluster is the nodes, and Raft's log and term.
type cluster struct {
	*scheduler
	nodes     []*node
	committed *partition.Map
	leader    *node
	term      int
	// keepers has the last replicas that each partition had.
	keepers map[int][]partition.NodeID
}

// node is a [replica.World].
type node struct {
	*host
	*replica.Node
	cluster *cluster
	id      partition.NodeID
	engine  *engine.Engine
	store   *tier.Store
	// folder is what a restart finds, beside the keys.
	folder                   tier.Past
	heir                     *node
	address                  string
	leaving, killed, durable bool
	renewal                  signal
	inbox                    []*petition
}

type petition struct {
	report *peer.Report
	result *partition.Map
	done   signal
}

// addNode starts one with the data folder of another, if that is not nil.
func (c *cluster) addNode(address string, old *node) *node {
	n := &node{host: c.newHost(), cluster: c, id: partition.NodeID(len(c.nodes) + 1), address: address, engine: engine.New(make([]byte, 8*layout.SegmentSize))}
	n.store, n.folder = tier.New(n.engine), tier.Past{Notes: map[string][]byte{}}
	if n.durable = old != nil || c.random.IntN(3) > 0; old != nil {
		n.folder = tier.Past{Runs: append(slices.Clone(old.folder.Runs), tier.Run{ID: old.id, Kept: tier.KeptAll}), Notes: maps.Clone(old.folder.Notes)}
		old.heir = n
		old.each(func(key string, pinned engine.Pinned) {
			room, _ := n.engine.Reserve(key, uint64(len(pinned.Value)), nil, true)
			copy(room.Value, pinned.Value)
			n.engine.Commit(&room, &pinned.Info, false)
		})
	}
	n.Node, c.nodes = replica.New(n.id, n.store, n.folder, n), append(c.nodes, n)
	n.start(n.renew)
	for _, chore := range []func(){
		func() { n.Tend(ctx) },
		func() { _ = n.store.Count(ctx) },
		func() { n.Sweep(ctx) },
		func() { n.Teach(ctx, func(int, int64) { n.wait(n.between(0, 30*time.Millisecond)) }) },
	} {
		n.start(func() {
			for {
				chore()
				n.wait(n.between(0, lease/5))
			}
		})
	}
	return n
}

func (n *node) identity() *peer.Identity {
	return &peer.Identity{Incarnation: uint64(n.id), Address: n.address, Capacity: uint64(1+n.id%3) << 20, Durable: n.durable}
}

func (n *node) renew() {
	for {
		report, sent, leader := &peer.Report{From: n.identity(), Leaving: n.leaving}, n.Now(), n.cluster.leader
		n.Report(report)
		// Every grant is taken, however late.
		n.send(leader.host, true, func() {
			if grant := leader.grant(report); grant != nil {
				leader.send(n.host, true, func() {
					if err := n.Accept(grant, sent); err != nil {
						panic(err)
					}
					n.dead = slices.Contains(n.Map().Removed, n.id)
				})
			}
		})
		n.wait(10 * time.Millisecond)
		n.renewal.await(n.host, lease/5)
	}
}

func (n *node) grant(report *peer.Report) *peer.Grant {
	p := &petition{report: report}
	if n.inbox = append(n.inbox, p); !p.done.await(n.host, lease) {
		return nil
	}
	return &peer.Grant{Granted: p.result.Up(partition.NodeID(report.GetFrom().GetIncarnation())), Map: p.result.Encode(report.GetVersion())}
}

// elect starts a term. The last leader goes on until a commit of its own fails.
func (c *cluster) elect(n *node) {
	c.term++
	c.leader = n
	term := c.term
	n.start(func() {
		for lead := coordinator.New(n.Now()); ; {
			n.wait(lease / 20)
			petitions, base := n.inbox, c.committed
			n.inbox = nil
			var reports []*peer.Report
			for _, p := range petitions {
				reports = append(reports, p.report)
			}
			d := base.Draft()
			lead.Step(d, n.Now(), reports)
			if n.wait(n.between(0, 5*time.Millisecond)); c.term != term {
				return
			}
			next, err := base.Update(d.Encode(base.Version))
			if err != nil {
				panic(err)
			}
			c.committed = next
			for number, p := range next.Partitions {
				if len(p.Replicas) > 0 {
					c.keepers[number] = p.Replicas
				}
			}
			n.wait(n.between(0, 5*time.Millisecond))
			for _, p := range petitions {
				p.result = next
				p.done.raise(n.host)
			}
		}
	})
}

func (n *node) Sleep(_ context.Context, d time.Duration) { n.wait(d) }
func (n *node) Clock() time.Time                         { return time.UnixMilli(1).Add(n.Now()) }
func (n *node) Note(name string, note []byte)            { n.folder.Notes[name] = note }
func (n *node) NewLock() replica.Lock                    { return &lock{host: n.host} }
func (n *node) Renew()                                   { n.renewal.raise(n.host) }

func (n *node) Claim(_ context.Context, request *peer.ClaimRequest) (*peer.ClaimResponse, error) {
	to := n.cluster.nodes[request.GetTo()-1]
	if response, answered := ask(n.host, to.host, lease/2, true, func() *peer.ClaimResponse { return to.Answer(request) }); answered {
		return response, nil
	}
	return nil, errors.New("no answer")
}

// Deliver sends each update apart, so that any part of a round can go missing.
func (n *node) Deliver(_ context.Context, parcels []*replica.Parcel, patience time.Duration) {
	var done signal
	waiting := 0
	for _, parcel := range parcels {
		to := n.cluster.nodes[parcel.To-1]
		for i, update := range parcel.Updates {
			update.Data, update.Write.Meta = bytes.Clone(update.Data), bytes.Clone(update.Write.Meta)
			waiting++
			n.start(func() {
				result, answered := ask(n.host, to.host, patience, true, func() error {
					if update.Op == wire.OpFlush {
						return nil
					} else if n.rough && len(update.Data) > 0 && n.random.IntN(50) == 0 {
						return kvstore.ErrFull
					}
					return to.Follow(tier.Wait{}, &update, nil)
				})
				if answered {
					parcel.Results[i] = result
				}
				if waiting--; waiting == 0 {
					done.raise(n.host)
				}
			})
		}
	}
	done.await(n.host, time.Hour)
}

func (n *node) pin(key string) (engine.Pinned, error) { return n.Pin(tier.Wait{}, key, tier.Want{}) }

// lost reports whether the node's keys are gone, with any folder that had them.
func (n *node) lost() bool {
	return n.killed || n.heir != nil && (n.heir.lost() || n.heir.leaving && n.heir.heir == nil)
}

func (n *node) each(use func(key string, pinned engine.Pinned)) {
	_ = n.store.Walk(ctx, func(string) bool { return true }, func(page []kvstore.Entry) bool {
		for _, entry := range page {
			pinned, _ := n.engine.Pin(entry.Key, false)
			use(entry.Key, pinned)
			n.engine.Unpin(pinned)
		}
		return true
	})
}

// contents describes a node's keys in one partition.
func (n *node) contents(m *partition.Map, number int) (text string) {
	n.each(func(key string, pinned engine.Pinned) {
		if m.Of(key) == number {
			text += fmt.Sprintf("%s=%x@%v ", key, pinned.Value, pinned.Info.Generation)
		}
	})
	return text
}
