package node

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/remotedram/remotedram/internal/nodeconn"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/internal/testutil/seed"
	"github.com/remotedram/remotedram/internal/transport"
	"github.com/remotedram/remotedram/internal/transport/ucx"
	"github.com/remotedram/remotedram/kvstore"
)

// relayedSize is the size of a value that is relayed, and ends within a block.
const relayedSize = minRelayed + relayBlock + 1000

// copiesOf counts the places in a node's memory, in use or not, that start as these random bytes do.
func copiesOf(n *Node, random []byte) int { return bytes.Count(n.space.Bytes, random[:32]) }

// awaitOnBackups waits until all nodes but the first have received the start of these random bytes.
func (c *testCluster) awaitOnBackups(t *testing.T, random []byte) {
	t.Helper()
	for _, backup := range c.nodes[1:] {
		eventually(t, "the bytes to be relayed", func() bool { return copiesOf(backup, random) > 0 })
	}
}

// wantSentOnce checks that no round has uploaded a value that had been relayed.
func (c *testCluster) wantSentOnce(t *testing.T, random []byte) {
	t.Helper()
	for _, backup := range c.nodes[1:] {
		if copies := copiesOf(backup, random); copies != 1 {
			t.Errorf("a backup has received the value %d times", copies)
		}
	}
}

// relayedPut is a put that a test takes through its steps.
type relayedPut struct {
	*testing.T
	session        *nodeconn.Session
	releaseSession func()
	buffer         nodeconn.RemoteBuffer
	key            string
	// value is what the reservation will have once all of it is written.
	value []byte
}

// beginPut reserves memory for a value and writes the first half. It returns once the backups have some of that.
func (c *testCluster) beginPut(t *testing.T, key string, options ...kvstore.WriteOption) *relayedPut {
	t.Helper()
	p := &relayedPut{T: t, key: key, value: randomBytes(relayedSize)}
	p.session, p.releaseSession = c.openSession(t)
	reserve := &request.Reserve{Key: key, Options: request.NewWriteOptions(options...), Handle: p.session.NewHandle(), Size: relayedSize, Relay: true}
	reply, err := p.session.Do(t.Context(), reserve, reserve.Handle)
	must(t, err)
	if !reply.Relayed {
		t.Fatal("the value is not relayed")
	}
	p.buffer = nodeconn.RemoteBuffer{Handle: reserve.Handle, Addr: reply.Addr}
	p.write(0, relayedSize/2)
	c.awaitOnBackups(t, p.value)
	return p
}

// write sends a part of the value, and on a one-sided path tells the node so.
func (p *relayedPut) write(from, to int) {
	p.Helper()
	extent := nodeconn.Extent{RemoteBuffer: p.buffer, Offset: uint64(from), Buf: p.value[from:to]}
	must(p, p.session.Transfer(p.Context(), nodeconn.ToNode, []nodeconn.Extent{extent}))
	if p.session.Memory != nil {
		_, err := p.session.Do(p.Context(), &request.Filled{Handle: p.buffer.Handle, Offset: uint64(from), Size: uint64(to - from)}, 0)
		must(p, err)
	}
}

func (p *relayedPut) writeRest() { p.write(relayedSize/2, relayedSize) }

func (p *relayedPut) commit(size int) error {
	_, err := p.session.Do(p.Context(), &request.Commit{Handle: p.buffer.Handle, Size: uint64(size)}, 0)
	return err
}

var errTestEndsSession = errors.New("the test has ended the session")

func TestReplicasAgreeHoweverARelayedPutEnds(t *testing.T) {
	onClusters(t, clusterShape{nodes: 3, replicas: 3}, func(t *testing.T, c *testCluster) {
		dialed, key := c.dial(t), c.keysOn(1)[0]
		// Each ending returns the value that the key must have afterwards.
		for name, end := range map[string]func(*relayedPut) []byte{
			"committed": func(p *relayedPut) []byte {
				p.writeRest()
				must(p, p.commit(relayedSize))
				c.wantSentOnce(p.T, p.value)
				return p.value
			},
			"cancelled": func(p *relayedPut) []byte { //nolint:unparam // Nil means that no value is stored.
				p.session.ReleaseHandles(p.Context(), p.buffer.Handle)
				return nil
			},
			"refused by its condition": func(p *relayedPut) []byte {
				p.writeRest()
				_, err := dialed.Put(p.Context(), key, []byte("first"))
				must(p, err)
				if err := p.commit(relayedSize); !errors.Is(err, kvstore.ErrConflict) {
					p.Errorf("the commit returned %v", err)
				}
				return []byte("first")
			},
			"overwritten in part": func(p *relayedPut) []byte {
				p.writeRest()
				copy(p.value, randomBytes(100))
				p.write(0, 100)
				must(p, p.commit(relayedSize))
				return p.value
			},
			"committed short": func(p *relayedPut) []byte {
				p.writeRest()
				must(p, p.commit(relayedSize-1))
				return p.value[:relayedSize-1]
			},
			"its client dies": func(p *relayedPut) []byte { //nolint:unparam // Nil means that no value is stored.
				p.session.Control.End(errTestEndsSession)
				p.releaseSession()
				return nil
			},
			// A client with shared memory is not fenced until it releases its session, so the primary must keep the reservation.
			"its client is stopped": func(p *relayedPut) []byte { //nolint:unparam // Nil means that no value is stored.
				p.session.Control.End(errTestEndsSession)
				awaitNothingHeld(p.T, c.nodes[1:]...)
				p.releaseSession()
				return nil
			},
		} {
			t.Run(name, func(t *testing.T) {
				must(t, dialed.Delete(t.Context(), key))
				want := end(c.beginPut(t, key, kvstore.IfAbsent()))
				awaitNothingHeld(t, c.nodes...)
				c.wantOnReplicas(t, key, want)
			})
		}
	})
}

func TestAnUploadIsRelayedBeforeItsCommit(t *testing.T) {
	onClusters(t, clusterShape{nodes: 2, replicas: 2}, func(t *testing.T, c *testCluster) {
		c.dial(t)
		s, _ := c.openSession(t)
		key, value := c.keysOn(1)[0], randomBytes(relayedSize)
		// The parts end within blocks.
		uploads := []nodeconn.Upload{{Reserve: request.Reserve{Key: key, Size: relayedSize, Relay: true}, Parts: [][]byte{value[:300_000], value[300_000:]}}}
		must(t, s.Upload(t.Context(), uploads, func(_ int, refusal error) bool {
			t.Error(refusal)
			return true
		}))
		c.awaitOnBackups(t, value)
		_, err := s.Do(t.Context(), &request.Commit{Handle: uploads[0].Handle, Size: relayedSize}, 0)
		must(t, err)
		c.wantOnReplicas(t, key, value)
		c.wantSentOnce(t, value)
	})
}

// slowPayload is the payload of a bulk call. It calls beforeLast when the node asks for its last bytes, and fails if that does.
type slowPayload struct {
	transport.BulkTransfer
	rest       []byte
	beforeLast func() error
}

func (p *slowPayload) Remaining() int { return len(p.rest) }

func (p *slowPayload) Receive(into []byte) error {
	p.rest = p.rest[copy(into, p.rest):]
	if len(p.rest) > 0 {
		return nil
	}
	return p.beforeLast()
}

func TestABulkPutIsRelayedWhileItArrives(t *testing.T) {
	c := startCluster(t, "tcp", clusterShape{nodes: 2, replicas: 2})
	c.dial(t)
	key := c.keysOn(1)[0]
	var want []byte
	for _, failure := range []error{nil, transport.ErrPeerGone} {
		h, value := newTestHandler(t, c.nodes[0]), randomBytes(relayedSize)
		payload := &slowPayload{rest: value, beforeLast: func() error {
			c.awaitOnBackups(t, value)
			return failure
		}}
		frame := request.Append(nil, &request.Put{Write: request.Write{Key: key}}, compat.Max)
		_, deferred, err := h.Handle(frame, make([]byte, 0, 6*request.Overhead), payload)
		if !errors.Is(err, failure) {
			t.Fatalf("got %v, want %v", err, failure)
		}
		if failure == nil {
			answers := make(answerChannel, 1)
			deferred(answers)
			h.Flush()
			<-answers
			want = value
		}
		awaitNothingHeld(t, c.nodes...)
		c.wantOnReplicas(t, key, want)
	}
}

// A handle is valid only in one worker's session. If a round took another than the relay, the backup would need room for two copies.
func TestAValueTakesItsRoomOnceWithSeveralUCXWorkers(t *testing.T) {
	if !ucx.Built {
		t.Skip(ucx.ErrNotBuilt)
	}
	c := startCluster(t, "ucx", clusterShape{nodes: 2, replicas: 2, ucxWorkers: 2})
	dialed, key := c.dial(t), c.keysOn(1)[0]
	eventually(t, "the second worker's session", func() bool {
		_, err := dialed.Put(t.Context(), key, nil)
		must(t, err)
		first, second := c.nodes[0].peers.streamTo(c.nodes[1].id()).conn.LiveSession(), c.nodes[0].peers.streamTo(c.nodes[1].id()).conn.LiveSession()
		defer first.Release()
		defer second.Release()
		return first != second
	})
	value := randomBytes(testMemory * 5 / 8)
	_, err := dialed.Put(t.Context(), key, value, kvstore.Whole())
	must(t, err)
	c.wantOnReplicas(t, key, value)
}

// The map may change while a reservation waits for memory.
func TestOnlyAKeysPrimaryRelaysIt(t *testing.T) {
	c := startCluster(t, "tcp", clusterShape{nodes: 3, replicas: 3})
	c.dial(t)
	m, reservation := c.nodes[0].replicator.Map(), &store.Reservation{Value: make([]byte, relayedSize)}
	for key := "k"; len(key) < 50; key += "k" {
		r := c.nodes[0].peers.startRelay(key, new(request.WriteOptions), reservation, false)
		r.stop()
		if isPrimary := m.Partitions[m.PartitionOf(key)].Primary() == c.nodes[0].id(); isPrimary != (r != nil) {
			t.Fatalf("the node is the primary: %v; it relays: %v", isPrimary, r != nil)
		}
	}
}

// The test writes at random to a value of few blocks, and models a backup that takes each block as soon as it is ready.
func TestARelayStopsOrSendsOnlyFinalBytes(t *testing.T) {
	random := rand.New(rand.NewPCG(seed.Of(t), 0))
	memory := make([]byte, 6*relayBlock)
	var stopped, completed int
	for range 2000 {
		// Most places are at the edge of a block or next to it.
		place := func(limit int) int {
			near := random.IntN(limit/relayBlock+2)*relayBlock + []int{0, 0, 0, -1, 1, random.IntN(relayBlock)}[random.IntN(6)]
			return min(max(near, 0), limit)
		}
		size := max(place(len(memory)), 1)
		r := &relay{value: memory[:size], ready: make([]bool, (size+relayBlock-1)/relayBlock)}
		r.alive, r.cancel = context.WithCancel(t.Context())
		var sent []int
		var changedSentBlock bool
		for writes := random.IntN(5); writes > 0 && !changedSentBlock; writes-- {
			a, b := place(size), place(size)
			from, to := min(a, b), max(a, b)
			r.arrived(uint64(from), uint64(to-from))
			for block := range r.ready {
				start, end := block*relayBlock, min((block+1)*relayBlock, size)
				changedSentBlock = changedSentBlock || slices.Contains(sent, block) && max(from, start) < min(to, end)
				if from <= start && end <= to {
					sent = append(sent, block)
				}
			}
			if changedSentBlock != (r.alive.Err() != nil) || !changedSentBlock && !slices.Equal(r.order, sent) {
				t.Fatalf("after a write from %d to %d of %d bytes, blocks %v are ready, want %v; the relay has ended: %v, want %v",
					from, to, size, r.order, sent, r.alive.Err() != nil, changedSentBlock)
			}
		}
		if changedSentBlock {
			stopped++
		} else if len(sent) > 0 {
			completed++
			wantExtentsOf(t, r, sent)
		}
		r.stop()
	}
	if min(stopped, completed) < 100 {
		t.Errorf("%d relays were stopped and %d were not, which shows too little", stopped, completed)
	}
}

// wantExtentsOf checks that the extents of blocks have each of them once, in its own place, and nothing else.
func wantExtentsOf(t *testing.T, r *relay, blocks []int) {
	t.Helper()
	var got []int
	for _, e := range r.extentsOf(blocks, nodeconn.RemoteBuffer{}) {
		end := int(e.Offset) + len(e.Buf)
		if &e.Buf[0] != &r.value[e.Offset] || e.Offset%relayBlock != 0 || end%relayBlock != 0 && end != len(r.value) {
			t.Fatalf("blocks %v have an extent of %d bytes at %d", blocks, len(e.Buf), e.Offset)
		}
		for offset := int(e.Offset); offset < end; offset += relayBlock {
			got = append(got, offset/relayBlock)
		}
	}
	if !slices.Equal(got, slices.Sorted(slices.Values(blocks))) {
		t.Fatalf("the extents of blocks %v have blocks %v", blocks, got)
	}
}
