package collective

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/kvstore"
)

// keyMedium is the medium that works on every path, and through failovers. Each slot is a key, and the put of that key
// is the signal: its label is the shape followed by the step number.
type keyMedium struct {
	scratch *scratch
	rank    int
	// keys is indexed by slot and then by rank.
	keys [slots][]string
	// buffer is the outbox of every step. One is enough, because signal has stored it by the time that it returns.
	buffer *client.Buffer
}

func newKeyMedium(s *scratch, prefix string, rank int, l layout) (_ *keyMedium, err error) {
	k := &keyMedium{scratch: s, rank: rank}
	for slot := range k.keys {
		for rank := range l.ranks {
			k.keys[slot] = append(k.keys[slot], fmt.Sprintf("%sslot-%d-%d", prefix, rank, slot))
		}
	}
	k.buffer, err = s.client.Alloc(l.slotBytes)
	return k, err
}

func (k *keyMedium) outbox(uint64) []byte { return k.buffer.Bytes() }

func (k *keyMedium) signal(ctx context.Context, step uint64, s shape, length int) error {
	label := binary.LittleEndian.AppendUint64(make([]byte, shapeBytes), step)
	s.encode(label)
	return k.scratch.put(ctx, k.keys[step%slots][k.rank], k.buffer.Bytes()[:length], label, 3*k.scratch.liveness)
}

// hasStep reports whether a slot's key has the data of step, and not of an earlier step that used the slot.
func hasStep(info kvstore.Info, step uint64) bool {
	label := labelOf(info)
	return len(label) == shapeBytes+8 && binary.LittleEndian.Uint64(label[shapeBytes:]) == step
}

func (k *keyMedium) wait(ctx, ended context.Context, step uint64, shapes []shape) (missing []int, err error) {
	recordShape := func(rank int, info kvstore.Info) bool {
		arrived := hasStep(info, step)
		if arrived {
			shapes[rank] = decodeShape(labelOf(info))
		}
		return arrived
	}
	key := func(rank int) string { return k.keys[step%slots][rank] }
	waiter := keyWaiter{client: k.scratch.client, key: key, ranks: len(shapes), self: k.rank, watches: stepWatches, ready: recordShape}
	return waiter.await(ctx, ended)
}

// read checks each key's step again, because the key may have expired or been deleted since the wait.
func (k *keyMedium) read(ctx context.Context, step uint64, parts []part, _ bool) error {
	batch := make([]kvstore.Read, len(parts))
	for i, p := range parts {
		batch[i] = kvstore.Read{Key: k.keys[step%slots][p.rank], Dst: p.bytes, Options: []kvstore.ReadOption{kvstore.Range(int64(p.offset), int64(len(p.bytes))), onHost}}
	}
	_ = k.scratch.client.GetBatch(ctx, batch) // each read has its own error
	for i, read := range batch {
		if errors.Is(read.Err, kvstore.ErrNotFound) || read.Err == nil && !hasStep(read.Info, step) {
			return &RankError{Ranks: []int{parts[i].rank}, what: "wrote data that has since expired or been deleted"}
		}
		if read.Err != nil {
			return read.Err
		}
	}
	return nil
}

func (k *keyMedium) close() { k.buffer.Free() }

var onHost = kvstore.DstMemory(kvstore.MemoryHost)
