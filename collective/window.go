package collective

import (
	"context"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/base/memory"
	callplan "github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/transport"
)

// window is the medium of ranks that share one node's memory. It needs nothing more of that node, not even that it lives.
//
//	its first page: a random number, by which ranks know that they have the same window
//	for each rank, a page: the counter of its steps; from byte 64, the shape of each slot
//	               and then its slots
type window struct {
	room                *client.Reservation
	bytes               []byte
	id                  uint64
	rank, ranks, stride int
	slotBytes           int
	spinner             transport.Spinner
}

const (
	page = 4096
	// maxTogether is the most ranks that try to share a window.
	maxTogether = 256
	// windowSlot is small enough to stay in a core's cache.
	windowSlot = 256 << 10
	// napTime is how long a sleeping rank may miss that its call was cancelled.
	napTime = 20 * time.Millisecond
)

// attachWindow returns nil if there is no node on this host that has room for one.
func attachWindow(ctx context.Context, store *client.Client, name string, rank, ranks, slotBytes int) *window {
	w := &window{rank: rank, ranks: ranks, slotBytes: min(slotBytes, windowSlot), spinner: transport.Spinner{Alone: true}}
	w.stride = page + slots*w.slotBytes
	var err error
	if ranks > maxTogether {
		return nil
	} else if w.room, err = store.Reserve(ctx, name, int64(2*page+ranks*w.stride), callplan.Window); err != nil {
		return nil
	}
	w.bytes, _ = w.room.Bytes() // a window has them from the start
	w.bytes = w.bytes[-memory.Address(w.bytes)%page:]
	id := &memory.ElementsOf[atomic.Uint64](w.bytes[:8])[0]
	id.CompareAndSwap(0, rand.Uint64()|1)
	w.id = id.Load()
	return w
}

func (w *window) of(rank int) []byte { return w.bytes[page+rank*w.stride:][:w.stride] }

func (w *window) slot(rank int, step uint64) []byte {
	return w.of(rank)[page+int(step%slots)*w.slotBytes:][:w.slotBytes:w.slotBytes]
}

func (w *window) label(rank int, step uint64) []byte { return w.of(rank)[cellAlign*(1+step%slots):] }

func (w *window) outbox(step uint64) []byte { return w.slot(w.rank, step) }

func (w *window) signal(_ context.Context, step uint64, s shape, _ int) error {
	s.encode(w.label(w.rank, step))
	memory.CounterAt(w.of(w.rank)).Set(uint32(step))
	return nil
}

func (w *window) wait(ctx, ended context.Context, step uint64, shapes []shape) (missing []int, _ error) {
	for rank := range w.ranks {
		if rank == w.rank {
			continue
		} else if w.await(ctx, ended, memory.CounterAt(w.of(rank)), step) {
			shapes[rank] = decodeShape(w.label(rank, step))
		} else {
			missing = append(missing, rank)
		}
	}
	return missing, nil
}

func (w *window) await(ctx, ended context.Context, counter *memory.Counter, step uint64) bool {
	var seen uint32
	reached := func() bool {
		seen = counter.Load()
		return int32(seen-uint32(step)) >= 0
	}
	for arrived := w.spinner.Spin(reached); !arrived; arrived = reached() {
		nap := napTime
		if deadline, bounded := ctx.Deadline(); bounded {
			nap = min(nap, time.Until(deadline))
		}
		if ctx.Err() != nil || ended.Err() != nil || nap <= 0 {
			return reached()
		}
		counter.Sleep(seen, nap)
	}
	return true
}

func (w *window) read(_ context.Context, step uint64, parts []part, mayLend bool) error {
	for i, p := range parts {
		if there := w.slot(p.rank, step)[p.offset:][:len(p.bytes)]; mayLend {
			parts[i].bytes = there
		} else {
			copy(p.bytes, there)
		}
	}
	return nil
}

func (w *window) close() {
	if w != nil {
		w.room.Abort()
	}
}
