package simulation

import (
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/remotedram/remotedram/internal/cluster/replica"
	"github.com/remotedram/remotedram/internal/control"
	"github.com/remotedram/remotedram/internal/engine"
	"github.com/remotedram/remotedram/internal/partition"
	"github.com/remotedram/remotedram/internal/plan"
	"github.com/remotedram/remotedram/internal/testbed/history"
	"github.com/remotedram/remotedram/internal/tier"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

const keys = 40

// client learns of new maps only now and then, and so often asks the wrong node.
type client struct {
	*host
	cluster *cluster
	m       *partition.Map
	leases  map[*node]*control.Lease
	seen    map[string]version
	id      uint64
	ops     *[]history.Op
	stopped bool
}

type version struct {
	value      uint64
	generation kvstore.Generation
	err        error
}

func (c *cluster) addClient(id uint64, ops *[]history.Op) *client {
	k := &client{host: c.newHost(), cluster: c, m: c.committed, leases: map[*node]*control.Lease{}, seen: map[string]version{}, id: id << 32, ops: ops}
	k.start(func() {
		for {
			k.wait(k.between(0, 3*lease))
			k.m = c.committed
		}
	})
	k.start(func() {
		for !k.stopped {
			k.wait(k.between(0, 20*time.Millisecond))
			k.step()
		}
	})
	return k
}

func (k *client) primary(key string) *node {
	if id := k.m.Partitions[k.m.Of(key)].Primary(); id != 0 {
		return k.cluster.nodes[id-1]
	}
	return nil
}

func (k *client) step() {
	key := fmt.Sprint(k.random.IntN(keys))
	switch n, action := k.primary(key), k.random.IntN(10); {
	case n == nil:
	case action < 4:
		k.readOneSided(n, key)
	case action < 6:
		call := k.now
		if v, answered := ask(k.host, n.host, lease/4, false, func() version { return n.versionOf(n.pin(key)) }); answered {
			k.saw(key, v, call)
		}
	default:
		k.write(n, key)
	}
}

func (n *node) versionOf(pinned engine.Pinned, err error) version {
	if errors.Is(err, kvstore.ErrNotFound) {
		return version{value: history.Absent}
	} else if err != nil {
		return version{err: err}
	}
	defer n.engine.Unpin(pinned)
	return version{value: binary.LittleEndian.Uint64(pinned.Value), generation: pinned.Info.Generation}
}

func (k *client) saw(key string, v version, call time.Duration) {
	if v.err == nil {
		k.seen[key] = v
		*k.ops = append(*k.ops, history.Op{Kind: history.Read, Key: key, Value: v.value, Call: int64(call), Return: int64(k.now)})
	}
}

// lease returns the latest from a node, and starts to renew it at the first call.
func (k *client) lease(n *node) *control.Lease {
	if k.leases[n] == nil {
		k.leases[n] = new(control.Lease)
		k.start(func() {
			for !n.dead {
				sent := k.Now()
				if loan, answered := ask(k.host, n.host, 4*lease, false, n.Lend); answered {
					k.leases[n] = k.leases[n].Next(&proto.Lease{Nanos: int64(loan.Duration), Tenure: loan.Tenure, Partitions: loan.Partitions}, sent)
				}
				k.wait(lease / 4)
			}
		})
	}
	return k.leases[n]
}

// readOneSided reads a node's memory whatever has become of the node, and may stall before and after.
func (k *client) readOneSided(n *node, key string) {
	stall := func() {
		if k.wait(0); k.random.IntN(100) == 0 {
			k.wait(k.between(0, 2*lease))
		}
	}
	call, began := k.now, k.lease(n)
	if !began.Partitions.Has(k.m.Of(key)) {
		return
	}
	stall()
	v := version{value: history.Absent}
	if pinned, presence := n.engine.Pin(key, false); presence == engine.Resident {
		v = n.versionOf(pinned, nil)
	}
	if stall(); k.lease(n).Covers(began, k.Now()) {
		k.saw(key, v, call)
	}
}

// write sends one round: key, and sometimes others of the same node.
func (k *client) write(n *node, key string) {
	ops, writes := []history.Op{}, []*replica.Write{}
	for i, first := 0, k.random.IntN(keys); i < 3; i++ {
		if other := fmt.Sprint((first + i) % keys); i > 0 && (other == ops[0].Key || k.primary(other) != n) {
			continue
		} else if i > 0 {
			key = other
		}
		k.id++
		op, w := history.Op{Kind: history.Write, Key: key, Value: k.id, Call: int64(k.now)}, &replica.Write{Key: key, Put: k.random.IntN(8) > 0}
		if !w.Put {
			op.Value = history.Absent
		}
		if seen := k.seen[key]; k.random.IntN(2) == 0 && seen.value > history.Absent {
			op.Kind, op.If, w.Terms = history.WriteIf, seen.value, plan.ForWrite(kvstore.IfGeneration(seen.generation))
		}
		ops, writes = append(ops, op), append(writes, w)
	}
	_, answered := ask(k.host, n.host, 2*lease, false, func() bool { return n.write(writes, ops) })
	for i, op := range ops {
		err := writes[i].Err
		op.Return, op.Unknown = int64(k.now), !answered || errors.Is(err, kvstore.ErrOutcomeUnknown)
		if op.Conflict = !op.Unknown && errors.Is(err, kvstore.ErrConflict); op.Unknown || op.Conflict || err == nil {
			*k.ops = append(*k.ops, op)
		}
	}
}

// write does as a node's handler does.
func (n *node) write(writes []*replica.Write, ops []history.Op) bool {
	var round []*replica.Write
	for i, w := range writes {
		if w.Put {
			if w.Room, w.Err = n.Reserve(tier.Wait{}, w.Key, 8, w.Terms); w.Err != nil {
				w.Put = false
				continue
			}
			w.Size = 8
			binary.LittleEndian.PutUint64(w.Room.Value, ops[i].Value)
		}
		if len(round) > 0 || !n.WriteAlone(w) {
			round = append(round, w)
		}
	}
	if len(round) > 0 {
		n.Write(ctx, round)
	}
	for _, w := range writes {
		if w.Put && w.Err != nil {
			n.engine.Abort(&w.Room)
		}
	}
	return true
}
