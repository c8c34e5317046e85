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

// task is a join or a collective call that runs in a goroutine. Python runs signal handlers only between calls into C,
// so it waits for a task in short calls, and can be interrupted between them. private.h describes the protocol.
type task struct {
	// done is closed once err is set.
	done chan struct{}
	err  error
}

// signalCheckInterval bounds one wait for a task, and so how late Python handles a signal.
const signalCheckInterval = 50 * time.Millisecond

// startTask starts work, stores the task's handle in state, and waits for it once. Releasing the handle cancels work
// and waits for it to return, so the caller's arguments must stay valid until then.
func startTask(state *C.rdram_private_task, timeoutMillis C.int64_t, work func(context.Context) error) error {
	// Without a timeout, stop does nothing, so the task needs a cancel function of its own.
	limited, stop := withTimeout(context.Background(), timeoutMillis)
	ctx, cancel := context.WithCancel(limited)
	t := &task{done: make(chan struct{})}
	go func() {
		defer close(t.done)
		defer stop()
		t.err = catchPanic(func() error { return work(ctx) })
	}()
	state.handle = newHandle(t, func() {
		cancel()
		<-t.done
	})
	return t.await(state)
}

// await waits for at most signalCheckInterval, and sets state.running. If the task is done, await returns its error,
// and puts into state what a status cannot express: whether the ranks disagreed, and which ranks failed.
func (t *task) await(state *C.rdram_private_task) error {
	select {
	case <-t.done:
		state.running = 0
	case <-time.After(signalCheckInterval):
		state.running = 1
		return nil
	}
	if errors.Is(t.err, collective.ErrMismatch) {
		state.mismatch = 1
	} else if rankErr, ok := errors.AsType[*collective.RankError](t.err); ok {
		state.count = C.int32_t(min(len(rankErr.Ranks), len(state.ranks)))
		for i := range state.count {
			state.ranks[i] = C.int32_t(rankErr.Ranks[i])
		}
	}
	return t.err
}

//export goAwaitTask
func goAwaitTask(message *C.char, state *C.rdram_private_task) C.rdram_status {
	return handleCall(message, func() error {
		return useHandle(state.handle, "task", func(t *task) error { return t.await(state) })
	})
}

//export goJoin
func goJoin(message *C.char, handle C.rdram_handle, join *C.rdram_private_join, state *C.rdram_private_task) C.rdram_status {
	return withHandle(message, handle, "client", func(c *client.Client) error {
		name, err := textOf(join.name)
		if err != nil {
			return err
		}
		return startTask(state, join.timeout_ms, func(ctx context.Context) error {
			g, err := collective.Join(ctx, c, name, int(join.size), int(join.rank),
				collective.WithScratch(int(join.scratch)), collective.WithLiveness(durationOf(join.liveness_ms)))
			if err == nil {
				join.group = newHandle(g, func() { _ = g.Close() })
			}
			return err
		})
	})
}

//export goGroupCall
func goGroupCall(message *C.char, handle C.rdram_handle, call *C.rdram_private_call, state *C.rdram_private_task) C.rdram_status {
	return withHandle(message, handle, "group", func(g *collective.Group) error {
		return startTask(state, call.timeout_ms, func(ctx context.Context) error { return callsByType[call.element](ctx, g, call) })
	})
}

// callsByType is indexed by rdram_private_call.element, in the order that private.h gives.
var callsByType = [...]func(context.Context, *collective.Group, *C.rdram_private_call) error{
	callOn[uint8], callOn[uint16], callOn[uint32], callOn[uint64], callOn[int8], callOn[int16], callOn[int32], callOn[int64],
	callOn[collective.Float16], callOn[collective.BFloat16], callOn[float32], callOn[float64],
}

// callOn makes a collective call on elements of type T. It does not check the buffers, which come only from the Python
// package.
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
