package main

// #include "rdram.h"
// #include "group.h"
import "C"

import (
	"context"
	"errors"
	"unsafe"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/collective"
	"github.com/remotedram/remotedram/internal/memory"
)

// blame tells what a status cannot.
func blame(err error, fault *C.rdram_private_fault) error {
	if fault.mismatch, fault.count = 0, 0; errors.Is(err, collective.ErrMismatch) {
		fault.mismatch = 1
	} else if culprits, ok := errors.AsType[*collective.RankError](err); ok {
		for i, rank := range culprits.Ranks[:min(len(culprits.Ranks), len(fault.ranks))] {
			fault.ranks[i], fault.count = C.int32_t(rank), C.int32_t(i+1)
		}
	}
	return err
}

//export goJoin
func goJoin(message *C.char, handle C.rdram_handle, join *C.rdram_private_join, fault *C.rdram_private_fault) C.rdram_status {
	return withClient(message, handle, func(c *client.Client) error {
		ctx, cancel := withTimeout(context.Background(), int64(join.timeout_ms))
		defer cancel()
		name, err := textOf(join.name)
		if err != nil {
			return err
		}
		g, err := collective.Join(ctx, c, name, int(join.size), int(join.rank),
			collective.WithScratch(int(join.scratch)), collective.WithLiveness(durationOf(join.liveness_ms)))
		if err == nil {
			join.group = C.rdram_handle(newHandle(g, func() { _ = g.Close() }))
		}
		return blame(err, fault)
	})
}

//export goGroupCall
func goGroupCall(message *C.char, handle C.rdram_handle, call *C.rdram_private_call, fault *C.rdram_private_fault) C.rdram_status {
	return enter(message, func() error {
		g, err := lookUp[*collective.Group](uint64(handle), "group")
		if err != nil {
			return blame(err, fault)
		}
		ctx, cancel := withTimeout(context.Background(), int64(call.timeout_ms))
		defer cancel()
		return blame(callsByType[call.element](ctx, g, call), fault)
	})
}

// callsByType is in the order that group.h gives.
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
