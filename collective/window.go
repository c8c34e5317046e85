package collective

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/base/random"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/transport"
)

// window is the medium of ranks that all share one node's memory. It is a reservation that the ranks' sessions have in
// common, and that is never committed. Once attached, it needs nothing more from the node, which may even die.
//
// The first page starts with a random ID, by which ranks check that they have the same window. Then each rank has a
// region, which only that rank writes:
//
//	offset 0         a counter: the last step that the rank has signalled
//	offset 64        the shape of each slot, 64 bytes apart
//	offset pageSize  the slots
//
// A rank signals by setting its counter, after it has written the slot and the shape. Waiters spin on the counter
// briefly, and then sleep on it with a futex.
type window struct {
	reservation *client.Reservation
	// bytes is the reservation from its first page boundary on.
	bytes       []byte
	id          uint64
	rank, ranks int
	// stride is the size of a rank's region.
	stride, slotBytes int
	spinner           transport.Spinner
}

const (
	pageSize = 4096
	// maxWindowRanks is the size of the largest group that tries to use a window.
	maxWindowRanks = 256
	// maxWindowSlot keeps a slot small enough to stay in a core's cache.
	maxWindowSlot = 256 << 10
	// maxSleep bounds one sleep on a counter, and so how late a rank notices that its call was cancelled.
	maxSleep = 20 * time.Millisecond
)

// attachWindow maps the window of this name, which the first rank to ask for it creates. It returns nil if the group is
// too large, or if no node on this host has room for the window. The group then uses keys.
func attachWindow(ctx context.Context, c *client.Client, name string, rank, ranks, slotBytes int) *window {
	if ranks > maxWindowRanks {
		return nil
	}
	w := &window{rank: rank, ranks: ranks, slotBytes: min(slotBytes, maxWindowSlot), spinner: transport.Spinner{SingleWaiter: true}}
	w.stride = pageSize + slots*w.slotBytes
	var err error
	// One page is for the ID, and the other leaves room to align the start.
	w.reservation, err = c.Reserve(ctx, name, int64(2*pageSize+ranks*w.stride), request.Window)
	if err != nil {
		return nil
	}
	w.bytes, _ = w.reservation.Bytes() // a window is mapped from the start, so this cannot fail
	w.bytes = w.bytes[-memory.Address(w.bytes)%pageSize:]
	// A new window is all zeros. The first rank to get here chooses its ID, which is never 0.
	id := &memory.ElementsOf[atomic.Uint64](w.bytes[:8])[0]
	id.CompareAndSwap(0, random.ID())
	w.id = id.Load()
	return w
}

// region returns the part of the window that a rank writes.
func (w *window) region(rank int) []byte { return w.bytes[pageSize+rank*w.stride:][:w.stride] }

func (w *window) slot(rank int, step uint64) []byte {
	return w.region(rank)[pageSize+int(step%slots)*w.slotBytes:][:w.slotBytes:w.slotBytes]
}

// label returns where a rank stores the shape of a step.
func (w *window) label(rank int, step uint64) []byte {
	return w.region(rank)[cellAlign*(1+step%slots):]
}

func (w *window) outbox(step uint64) []byte { return w.slot(w.rank, step) }

func (w *window) signal(_ context.Context, step uint64, s shape, _ int) error {
	s.encode(w.label(w.rank, step))
	memory.CounterAt(w.region(w.rank)).Set(uint32(step))
	return nil
}

func (w *window) wait(ctx, ended context.Context, step uint64, shapes []shape) (missing []int, _ error) {
	for rank := range w.ranks {
		if rank == w.rank {
			continue
		}
		if w.await(ctx, ended, memory.CounterAt(w.region(rank)), step) {
			shapes[rank] = decodeShape(w.label(rank, step))
		} else {
			missing = append(missing, rank)
		}
	}
	return missing, nil
}

// await waits until a rank's counter has reached step, and reports whether it has. The counter has 32 bits and wraps
// around, so it is compared by difference.
func (w *window) await(ctx, ended context.Context, counter *memory.Counter, step uint64) bool {
	var seen uint32
	reached := func() bool {
		seen = counter.Load()
		return int32(seen-uint32(step)) >= 0
	}
	for arrived := w.spinner.Spin(reached); !arrived; arrived = reached() {
		sleep := maxSleep
		if deadline, bounded := ctx.Deadline(); bounded {
			sleep = min(sleep, time.Until(deadline))
		}
		if ctx.Err() != nil || ended.Err() != nil || sleep <= 0 {
			return reached()
		}
		counter.Sleep(seen, sleep)
	}
	return true
}

func (w *window) read(_ context.Context, step uint64, parts []part, mayAlias bool) error {
	for i, p := range parts {
		if src := w.slot(p.rank, step)[p.offset:][:len(p.bytes)]; mayAlias {
			parts[i].bytes = src
		} else {
			copy(p.bytes, src)
		}
	}
	return nil
}

// close releases this rank's use of the window. w may be nil.
func (w *window) close() {
	if w != nil {
		w.reservation.Abort()
	}
}
