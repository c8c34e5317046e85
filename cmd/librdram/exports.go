package main

// #include "rdram.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"unsafe"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/kvstore"
)

// enter runs the work of a call from C, and turns its error into a status and a message.
func enter(message *C.char, work func() error) C.rdram_status {
	return report(guard(work), message)
}

var errNull = invalid("a pointer that the call needs is NULL")

//export goRelease
func goRelease(message *C.char, handle C.rdram_handle) C.rdram_status {
	return enter(message, func() error { return release(uint64(handle)) })
}

//export goConnect
func goConnect(message, addresses *C.char, options **C.char, timeout C.int64_t, handle *C.rdram_handle) C.rdram_status {
	return enter(message, func() error {
		if addresses == nil || handle == nil {
			return errNull
		}
		opts, credentials, err := parseOptions(options)
		if err != nil {
			return err
		}
		logOnce.Do(setUpLog)
		id, err := credentials.Identity(getenv)
		if err != nil {
			return invalid("%v", err)
		}
		ctx, cancel := withTimeout(auth.With(context.Background(), id), int64(timeout))
		defer cancel()
		c, err := client.Dial(ctx, C.GoString(addresses), opts...)
		if err == nil {
			*handle = C.rdram_handle(newHandle(c, func() { _ = c.Close() }))
		} else if !errors.Is(err, kvstore.ErrUnavailable) && !errors.Is(err, kvstore.ErrDenied) {
			err = invalid("%v", err)
		}
		return err
	})
}

// withClient is enter for a call on a client.
func withClient(message *C.char, handle C.rdram_handle, work func(*client.Client) error) C.rdram_status {
	return enter(message, func() error {
		c, err := lookUp[*client.Client](uint64(handle), "client")
		if err != nil {
			return err
		}
		return work(c)
	})
}

//export goPath
func goPath(message *C.char, handle C.rdram_handle, text *C.char, size C.size_t) C.rdram_status {
	return withClient(message, handle, func(c *client.Client) error {
		room, err := sliceOf((*byte)(unsafe.Pointer(text)), size)
		setText(room, c.Path().String())
		return err
	})
}

//export goAlloc
func goAlloc(message *C.char, handle C.rdram_handle, size C.size_t, data *C.uintptr_t, buffer *C.rdram_handle) C.rdram_status {
	return withClient(message, handle, func(c *client.Client) error {
		if data == nil || buffer == nil {
			return errNull
		} else if size > maxBytes {
			return fmt.Errorf("%w: a buffer of %d bytes", kvstore.ErrTooLarge, size)
		}
		b, err := c.Alloc(int(size))
		if err == nil {
			*data, *buffer = C.uintptr_t(memory.Address(b.Bytes())), C.rdram_handle(newHandle(b, b.Free))
		}
		return err
	})
}

//export goRegister
func goRegister(message *C.char, handle C.rdram_handle, data unsafe.Pointer, size C.size_t, buffer *C.rdram_handle) C.rdram_status {
	return withClient(message, handle, func(c *client.Client) error {
		memory, err := sliceOf((*byte)(data), size)
		if err != nil {
			return err
		} else if buffer == nil {
			return errNull
		}
		b, err := c.Register(memory)
		if err == nil {
			*buffer = C.rdram_handle(newHandle(b, b.Free))
		}
		return err
	})
}

//export goRun
func goRun(message *C.char, handle C.rdram_handle, first *C.rdram_op, count C.size_t, timeout C.int64_t) C.rdram_status {
	return enter(message, func() error {
		ops, err := sliceOf(first, count)
		if err != nil {
			return err
		}
		return run(context.Background(), uint64(handle), ops, int64(timeout))
	})
}

//export goQueueOpen
func goQueueOpen(message *C.char, handle *C.rdram_handle, fd *C.int) C.rdram_status {
	return enter(message, func() error {
		if handle == nil || fd == nil {
			return errNull
		}
		q, err := newQueue(C.RDRAM_MAX_PENDING)
		if err == nil {
			*handle, *fd = C.rdram_handle(newHandle(q, q.close)), C.int(q.fd)
		}
		return err
	})
}

func withQueue(message *C.char, handle C.rdram_handle, work func(*queue) error) C.rdram_status {
	return enter(message, func() error {
		q, err := lookUp[*queue](uint64(handle), "queue")
		if err != nil {
			return err
		}
		return work(q)
	})
}

//export goSubmit
func goSubmit(message *C.char, handle, clientHandle C.rdram_handle, first *C.rdram_op, count C.size_t, timeout C.int64_t, tag C.uint64_t) C.rdram_status {
	return withQueue(message, handle, func(q *queue) error {
		ops, err := sliceOf(first, count)
		if err != nil {
			return err
		}
		return q.submit(uint64(tag), func(ctx context.Context) error { return run(ctx, uint64(clientHandle), ops, int64(timeout)) })
	})
}

//export goCancel
func goCancel(message *C.char, handle C.rdram_handle, tag C.uint64_t) C.rdram_status {
	return withQueue(message, handle, func(q *queue) error {
		q.cancel(uint64(tag))
		return nil
	})
}

//export goCollect
func goCollect(message *C.char, handle C.rdram_handle, first *C.rdram_completion, capacity C.size_t, count *C.size_t) C.rdram_status {
	return withQueue(message, handle, func(q *queue) error {
		room, err := sliceOf(first, capacity)
		if err != nil {
			return err
		} else if count == nil {
			return errNull
		}
		for i, done := range q.collect(len(room)) {
			room[i].tag, room[i].status = C.uint64_t(done.tag), report(done.err, &room[i].message[0])
			*count++
		}
		return nil
	})
}
