package collective

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/kvstore"
)

// keyed is the medium that works on any path, and through failovers. A slot is a key, and its
// put is the signal: the value's label has the step and the shape.
type keyed struct {
	scratch *scratch
	rank    int
	// keys has each slot's, by rank.
	keys   [slots][]string
	buffer *client.Buffer
}

func newKeyed(s *scratch, folder string, rank int, l layout) (_ *keyed, err error) {
	k := &keyed{scratch: s, rank: rank}
	for slot := range k.keys {
		for rank := range l.ranks {
			k.keys[slot] = append(k.keys[slot], fmt.Sprintf("%sslot-%d-%d", folder, rank, slot))
		}
	}
	k.buffer, err = s.store.Alloc(l.slotBytes)
	return k, err
}

func (k *keyed) outbox(uint64) []byte { return k.buffer.Bytes() }

func (k *keyed) signal(ctx context.Context, step uint64, s shape, length int) error {
	label := binary.LittleEndian.AppendUint64(make([]byte, shapeBytes), step)
	s.encode(label)
	return k.scratch.put(ctx, k.keys[step%slots][k.rank], k.buffer.Bytes()[:length], label, 3*k.scratch.liveness)
}

func isOfStep(info kvstore.Info, step uint64) bool {
	label := labelOf(info)
	return len(label) == shapeBytes+8 && binary.LittleEndian.Uint64(label[shapeBytes:]) == step
}

func (k *keyed) wait(ctx, ended context.Context, step uint64, shapes []shape) (missing []int, err error) {
	return roll{k.scratch.store, k.keys[step%slots], k.rank, fewWatches, func(rank int, info kvstore.Info) bool {
		arrived := isOfStep(info, step)
		if arrived {
			shapes[rank] = decodeShape(labelOf(info))
		}
		return arrived
	}}.await(ctx, ended)
}

func (k *keyed) read(ctx context.Context, step uint64, parts []part, _ bool) error {
	batch := make([]kvstore.Read, len(parts))
	for i, p := range parts {
		batch[i] = kvstore.Read{Key: k.keys[step%slots][p.rank], Dst: p.bytes, Options: []kvstore.ReadOption{kvstore.Range(int64(p.offset), int64(len(p.bytes))), onHost}}
	}
	_ = k.scratch.store.GetBatch(ctx, batch) // each has its own error
	for i, read := range batch {
		if errors.Is(read.Err, kvstore.ErrNotFound) || read.Err == nil && !isOfStep(read.Info, step) {
			return &RankError{Ranks: []int{parts[i].rank}, what: "wrote data that has since expired or been deleted"}
		} else if read.Err != nil {
			return read.Err
		}
	}
	return nil
}

func (k *keyed) close() { k.buffer.Free() }

var onHost = kvstore.DstMemory(kvstore.MemoryHost)
