package simulation

import (
	"encoding/binary"
	"errors"
	"slices"
	"time"

	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/replication"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/internal/store/memtable"
	"github.com/remotedram/remotedram/internal/testutil/history"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

const keys = 40

// client reads and writes random keys, and records what it sees in the history. It learns of new maps only now
// and then, and so often asks the wrong node.
type client struct {
	*host
	cluster *cluster
	m       *clustermap.Map
	leases  map[*node]*control.Lease
	seen    map[string]version
	id      uint64
	// lane and calls name its writes.
	lane, calls   uint64
	stopped, busy bool
}

// version is the outcome of a read.
type version struct {
	value      uint64
	generation kvstore.Generation
	err        error
}

func (c *cluster) addClient(id uint64) *client {
	k := &client{host: c.newHost(), cluster: c, m: c.committed, leases: map[*node]*control.Lease{}, seen: map[string]version{}, id: id << 32, lane: id << 32}
	k.start(func() {
		for {
			k.wait(k.between(0, 3*lease))
			k.m = c.committed
		}
	})
	k.start(func() {
		for !k.stopped {
			k.busy = true
			k.step()
			k.busy = false
			k.wait(k.between(0, 40*time.Millisecond))
		}
	})
	return k
}

func (k *client) primary(key string) *node {
	if id := k.m.Partitions[k.m.PartitionOf(key)].Primary(); id != 0 {
		return k.cluster.nodes[id-1]
	}
	return nil
}

// step does one random operation.
func (k *client) step() {
	key := k.cluster.keyName(k.random.IntN(keys))
	switch n, action := k.primary(key), k.random.IntN(10); {
	case n == nil:
	case action < 4:
		k.readOneSided(n, key)
	case action < 6:
		call := k.now
		if v, answered := ask(k.host, n.host, lease/4, false, func() version { return n.read(key) }); answered {
			k.saw(key, v, call)
		}
	case !k.cluster.isResting(key):
		k.write(n, key)
	}
}

// read sometimes tries the shortcut of a batch first.
func (n *node) read(key string) version {
	if n.random.IntN(2) == 0 {
		var info kvstore.Info
		data, _ := n.Primary.ReadShort([]string{key}, nil, 2*request.Overhead)
		switch answer, value, _, _ := request.CutAnswer(data, &info); answer {
		case request.Missing:
			return version{value: history.Absent}
		case request.Found:
			return version{value: binary.LittleEndian.Uint64(value), generation: info.Generation}
		}
	}
	return n.versionOf(n.Primary.Pin(store.Wait{Context: ctx}, key, store.ReadSpec{}))
}

// readAll reads each key of the partitions that are served, as soon as its primary has an answer.
func (k *client) readAll() map[string]version {
	versions, done := map[string]version{}, false
	k.start(func() {
		for i := range keys {
			key, call := k.cluster.keyName(i), k.now
			for range 100 {
				k.m = k.cluster.committed
				if k.m.Live(&k.m.Partitions[k.m.PartitionOf(key)]) == 0 {
					break
				}
				n := k.primary(key)
				v, answered := ask(k.host, n.host, lease, false, func() version { return n.read(key) })
				if !answered {
					v.err = request.ErrMoved
				}
				versions[key] = v
				k.saw(key, v, call)
				if !errors.Is(v.err, request.ErrRetry) {
					break
				}
				k.wait(lease / 10)
			}
		}
		done = true
	})
	k.cluster.runUntil(time.Hour, func() bool { return done })
	return versions
}

func (n *node) versionOf(pinned memtable.Pinned, err error) version {
	if errors.Is(err, kvstore.ErrNotFound) {
		return version{value: history.Absent}
	} else if err != nil {
		return version{err: err}
	}
	defer pinned.Unpin()
	return version{value: binary.LittleEndian.Uint64(pinned.Value), generation: pinned.Info.Generation}
}

// saw adds a read that began at call to the history, unless it failed.
func (k *client) saw(key string, v version, call time.Duration) {
	if v.err == nil {
		k.seen[key] = v
		k.cluster.ops = append(k.cluster.ops, history.Op{Kind: history.Read, Key: key, Value: v.value, Call: int64(call), Return: int64(k.now)})
	}
}

// lease returns the client's latest read lease from a node. The first call starts a task that renews it.
func (k *client) lease(n *node) *control.Lease {
	if k.leases[n] == nil {
		k.leases[n] = new(control.Lease)
		k.start(func() {
			for !n.dead && !k.stopped {
				sent := k.Now()
				if granted, answered := ask(k.host, n.host, 4*lease, false, n.GrantReadLease); answered {
					k.leases[n] = k.leases[n].Next(&proto.Lease{Nanos: int64(granted.Duration), LeaseEpoch: granted.LeaseEpoch, Partitions: granted.Partitions}, sent)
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
		k.wait(0)
		if k.random.IntN(100) == 0 {
			k.wait(k.between(0, 2*lease))
		}
	}
	call, began := k.now, k.lease(n)
	if !began.Partitions.Has(k.m.PartitionOf(key)) {
		return
	}
	stall()
	v := version{value: history.Absent}
	if pinned, presence := n.table.Pin(key, false); presence == memtable.Resident {
		v = n.versionOf(pinned, nil)
	}
	stall()
	if k.lease(n).Covers(began, k.Now()) {
		k.saw(key, v, call)
	}
}

// pending is a write that has no result yet.
type pending struct {
	history.Op
	index   uint32
	options request.WriteOptions
	// doubt is the map under which it was sent and got no sure answer, or nil.
	doubt *clustermap.Map
	done  bool
}

// writeTimeout is how long a write is repeated for.
const writeTimeout = 20 * lease

// write makes one call, as package client does: of key, and sometimes others of the same node.
func (k *client) write(n *node, key string) {
	var writes []*pending
	for i, first := 0, k.random.IntN(keys); i < 3; i++ {
		if other := k.cluster.keyName((first + i) % keys); i > 0 && (other == writes[0].Key || k.primary(other) != n || k.cluster.isResting(other)) {
			continue
		} else if i > 0 {
			key = other
		}
		k.id++
		w := &pending{Op: history.Op{Kind: history.Write, Key: key, Value: k.id, Call: int64(k.now)}, index: uint32(i)}
		if k.random.IntN(8) == 0 {
			w.Value = history.Absent
		}
		if seen := k.seen[key]; k.random.IntN(2) == 0 && seen.value > history.Absent {
			w.Kind, w.If, w.options = history.WriteIf, seen.value, request.NewWriteOptions(kvstore.IfGeneration(seen.generation))
		}
		writes = append(writes, w)
	}
	k.calls++
	attempt := request.Attempt{WriteID: request.WriteID{Lane: k.lane, Call: k.calls}}
	// Most calls give up soon, so that the load goes on. Only a write in doubt is followed to its end.
	timeout := writeTimeout
	if !k.cluster.mustLoseNothing {
		timeout = k.between(0, 4*lease)
	}
	for began := k.now; len(writes) > 0 && (attempt.Number == 0 || k.now-began < timeout); attempt.Number++ {
		if attempt.Number > 0 {
			k.wait(k.between(0, lease/10))
			k.m = k.cluster.committed
		}
		k.try(writes, attempt)
		writes = slices.DeleteFunc(writes, func(w *pending) bool { return w.done || w.doubt == nil && attempt.Number > 2 })
	}
	for _, w := range writes {
		if w.doubt != nil {
			k.conclude(w, kvstore.ErrOutcomeUnknown)
		}
	}
}

// try makes one attempt at the writes. It first asks about those in doubt, and then sends those that were not applied.
func (k *client) try(writes []*pending, attempt request.Attempt) {
	m := k.m
	attempt.MapVersion = m.Version
	var nodes []*node
	byNode := map[*node][]*pending{}
	for _, w := range writes {
		if id := m.Partitions[m.PartitionOf(w.Key)].Primary(); m.Up(id) {
			n := k.cluster.nodes[id-1]
			if byNode[n] == nil {
				nodes = append(nodes, n)
			}
			byNode[n] = append(byNode[n], w)
		}
	}
	for _, n := range nodes {
		var sendable []*pending
		for _, w := range byNode[n] {
			k.resolve(n, m, w, attempt)
			if !w.done && w.doubt == nil {
				sendable = append(sendable, w)
			}
		}
		if len(sendable) > 0 {
			k.deliver(n, m, sendable, attempt)
		}
	}
}

// resolve asks the primary whether a write in doubt was applied.
func (k *client) resolve(n *node, m *clustermap.Map, w *pending, attempt request.Attempt) {
	if w.doubt == nil {
		return
	}
	attempt.Index = w.index
	err, answered := ask(k.host, n.host, lease/2, false, func() error {
		_, err := n.Primary.Resolve(store.Wait{Context: ctx}, w.Key, attempt)
		return err
	})
	switch {
	case !answered:
	case err == nil:
		k.conclude(w, nil)
	case errors.Is(err, kvstore.ErrNotFound) && m.LastLossVersion > w.doubt.Version:
		k.conclude(w, kvstore.ErrOutcomeUnknown)
	case errors.Is(err, kvstore.ErrNotFound):
		w.doubt = nil
	}
}

// deliver sends writes to their primary. Those that get no sure answer are then in doubt.
func (k *client) deliver(n *node, m *clustermap.Map, writes []*pending, attempt request.Attempt) {
	var requests []*replication.Write
	var values []uint64
	for _, w := range writes {
		attempt.Index = w.index
		requests = append(requests, &replication.Write{Change: store.Change{Mutation: request.Mutation{Key: w.Key}}, Options: w.options, Attempt: attempt})
		values = append(values, w.Value)
	}
	_, answered := ask(k.host, n.host, lease/2, false, func() bool { return n.write(requests, values) })
	for i, w := range writes {
		switch err := requests[i].Err; {
		case !answered || errors.Is(err, kvstore.ErrOutcomeUnknown):
			w.doubt = m
		case !errors.Is(err, request.ErrRetry):
			k.conclude(w, err)
		}
	}
}

// conclude adds a write to the history, unless it has surely had no effect.
func (k *client) conclude(w *pending, err error) {
	w.done, w.Return = true, int64(k.now)
	w.Unknown, w.Conflict = errors.Is(err, kvstore.ErrOutcomeUnknown), errors.Is(err, kvstore.ErrConflict)
	if w.Unknown {
		k.lane++
	}
	if w.Unknown || w.Conflict || err == nil {
		k.cluster.ops = append(k.cluster.ops, w.Op)
	}
}

// putShort sometimes tries the shortcut of a batch, for a write that a client would send that way.
func (n *node) putShort(w *replication.Write, value uint64) (stored bool) {
	if value == history.Absent || !w.Options.IsZero() || w.Attempt.Number > 0 || n.random.IntN(2) == 0 {
		return false
	}
	puts := []replication.ShortPut{{Key: w.Key, Value: binary.LittleEndian.AppendUint64(nil, value), Index: w.Attempt.Index}}
	n.Primary.PutShort(puts, w.Attempt)
	w.Info.Generation = puts[0].Generation
	if !w.IsDelete() {
		n.cluster.noteValue(w.Info.Generation, puts[0].Value)
	}
	return !w.IsDelete()
}

// write does as a node's handler does.
func (n *node) write(writes []*replication.Write, values []uint64) bool {
	var round []*replication.Write
	for i, w := range writes {
		if stored := n.putShort(w, values[i]); stored {
			continue
		}
		if values[i] != history.Absent {
			w.Reservation, w.Err = n.Primary.Reserve(store.Wait{}, w.Key, 8, w.Options)
			if w.Err != nil {
				continue
			}
			w.SetValue(w.Reservation, 8)
			binary.LittleEndian.PutUint64(w.Value, values[i])
		}
		if len(round) > 0 || !n.Primary.TryWriteLocally(w) {
			round = append(round, w)
		}
	}
	switch {
	case len(round) == 0:
	case n.random.IntN(4) == 0:
		n.Primary.Write(ctx, round) // as large values do
	default:
		n.writeInSteps(round)
	}
	for _, w := range writes {
		if w.Err != nil {
			w.Reservation.Abort()
		}
	}
	return true
}

// roundCounts says how often writes in steps have taken each of their ways.
type roundCounts struct{ finishedAtOnce, finishedLater, leftOut int }

// writeInSteps does as a node's pipeline does. It pauses where a write would be queued, or passed to another goroutine.
func (n *node) writeInSteps(writes []*replication.Write) {
	counts := &n.cluster.rounds
	n.wait(n.between(0, time.Millisecond))
	var round *replication.Round
	n.mustNotWait(func() { round = n.Primary.BeginRound(writes) })
	waiting := slices.DeleteFunc(slices.Clone(writes), func(w *replication.Write) bool { return w.Stage != replication.MustWait })
	counts.leftOut += len(waiting)
	var written signal
	n.start(func() {
		n.Primary.Write(ctx, waiting)
		written.raise(n.host)
	})
	if len(round.Batches) > 0 {
		n.Send(ctx, round.Batches, round.Timeout)
	}
	var finished bool
	n.mustNotWait(func() { finished = round.TryFinish() })
	if !finished {
		counts.finishedLater++
		n.wait(n.between(0, time.Millisecond))
		round.Finish(ctx)
		hasNotFailed := func(w *replication.Write) bool { return w.Stage != replication.InRound || w.Err == nil }
		n.Primary.Retry(ctx, slices.DeleteFunc(slices.Clone(writes), hasNotFailed))
	} else if len(round.Batches) > 0 {
		counts.finishedAtOnce++
	}
	written.await(n.host, time.Hour)
}
