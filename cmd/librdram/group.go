package main

// #include "rdram.h"
// #include "private.h"
import "C"

import (
	"context"
	"errors"
	"time"
	"unsafe"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/collective"
	"github.com/remotedram/remotedram/internal/base/memory"
)

// task is a join or a call.
type task struct {
	done chan struct{}
	err  error
}

// signalTime is how long Python may miss a signal.
const signalTime = 50 * time.Millisecond

func startTask(state *C.rdram_private_task, timeoutMillis C.int64_t, work func(context.Context) error) error {
	limited, stop := withTimeout(context.Background(), int64(timeoutMillis))
	ctx, cancel := context.WithCancel(limited)
	t := &task{done: make(chan struct{})}
	go func() {
		defer close(t.done)
		defer stop()
		t.err = guard(func() error { return work(ctx) })
	}()
	state.handle = C.rdram_handle(newHandle(t, func() {
		cancel()
		<-t.done
	}))
	return t.await(state)
}

// await also tells what a status cannot.
func (t *task) await(state *C.rdram_private_task) error {
	select {
	case <-t.done:
	case <-time.After(signalTime):
		state.running = 1
		return nil
	}
	if state.running = 0; errors.Is(t.err, collective.ErrMismatch) {
		state.mismatch = 1
	} else if culprits, ok := errors.AsType[*collective.RankError](t.err); ok {
		for i, rank := range culprits.Ranks[:min(len(culprits.Ranks), len(state.ranks))] {
			state.ranks[i], state.count = C.int32_t(rank), C.int32_t(i+1)
		}
	}
	return t.err
}

//export goAwaitTask
func goAwaitTask(message *C.char, state *C.rdram_private_task) C.rdram_status {
	return enter(message, func() error {
		t, err := lookUp[*task](uint64(state.handle), "task")
		if err != nil {
			return err
		}
		return t.await(state)
	})
}

//export goJoin
func goJoin(message *C.char, handle C.rdram_handle, join *C.rdram_private_join, state *C.rdram_private_task) C.rdram_status {
	return withClient(message, handle, func(c *client.Client) error {
		name, err := textOf(join.name)
		if err != nil {
			return err
		}
		return startTask(state, join.timeout_ms, func(ctx context.Context) error {
			g, err := collective.Join(ctx, c, name, int(join.size), int(join.rank),
				collective.WithScratch(int(join.scratch)), collective.WithLiveness(durationOf(join.liveness_ms)))
			if err == nil {
				join.group = C.rdram_handle(newHandle(g, func() { _ = g.Close() }))
			}
			return err
		})
	})
}

//export goGroupCall
func goGroupCall(message *C.char, handle C.rdram_handle, call *C.rdram_private_call, state *C.rdram_private_task) C.rdram_status {
	return enter(message, func() error {
		g, err := lookUp[*collective.Group](uint64(handle), "group")
		if err != nil {
			return err
		}
		return startTask(state, call.timeout_ms, func(ctx context.Context) error { return callsByType[call.element](ctx, g, call) })
	})
}

// callsByType is in the order that private.h gives.
var callsByType = [...]func(context.Context, *collective.Group, *C.rdram_private_call) error{
	callOn[uint8], callOn[uint16], callOn[uint32], callOn[uint64], callOn[int8], callOn[int16], callOn[int32], callOn[int64],
	callOn[collective.Float16], callOn[collective.BFloat16], callOn[float32], callOn[float64],
}

func callOn[T collective.Number](ctx context.Context, g *collective.Group, call *C.rdram_private_call) error {
	elements := func(b C.rdram_bytes) []T { return memory.ElementsOf[T](unsafe.Slice((*byte)(b.data), b.size)) }
	dst, src, reduction := elements(call.dst), elements(call.src), collective.Reduction(call.reduction)
	switch call.operation {
	case C.RDRAM_PRIVATE_BROADCAST:
		return collective.Broadcast(ctx, g, dst, int(call.root))
	case C.RDRAM_PRIVATE_ALL_GATHER:
		return collective.AllGather(ctx, g, dst, src)
	case C.RDRAM_PRIVATE_REDUCE_SCATTER:
		return collective.ReduceScatter(ctx, g, dst, src, reduction)
	case C.RDRAM_PRIVATE_ALL_REDUCE:
		return collective.AllReduce(ctx, g, dst, reduction)
	default:
		return g.Barrier(ctx)
	}
}
