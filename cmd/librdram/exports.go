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

// handleCall runs the work of a call from C. It returns the status of work's error, and writes the error's text to
// message, which is the calling thread's buffer for rdram_last_error.
//
// Each exported function below implements the function of rdram.h with the matching name, which documents it.
func handleCall(message *C.char, work func() error) C.rdram_status {
	return reportError(catchPanic(work), message)
}

// withHandle is handleCall for a call on the object that a handle names. kind is the object's name in errors.
func withHandle[T any](message *C.char, handle C.rdram_handle, kind string, work func(T) error) C.rdram_status {
	return handleCall(message, func() error { return useHandle(handle, kind, work) })
}

var errNull = invalid("a pointer that the call needs is NULL")

//export goRelease
func goRelease(message *C.char, handle C.rdram_handle) C.rdram_status {
	return handleCall(message, func() error { return releaseHandle(handle) })
}

//export goConnect
func goConnect(message, addresses *C.char, options **C.char, timeout C.int64_t, handle *C.rdram_handle) C.rdram_status {
	return handleCall(message, func() error {
		if addresses == nil || handle == nil {
			return errNull
		}
		opts, credentials, err := parseOptions(options)
		if err != nil {
			return err
		}
		setUpLog()
		id, err := credentials.Identity(getenv)
		if err != nil {
			return invalid("%v", err)
		}
		ctx, cancel := withTimeout(auth.With(context.Background(), id), timeout)
		defer cancel()
		c, err := client.Dial(ctx, C.GoString(addresses), opts...)
		if err == nil {
			*handle = newHandle(c, func() { _ = c.Close() })
		} else if !errors.Is(err, kvstore.ErrUnavailable) && !errors.Is(err, kvstore.ErrDenied) {
			// Any other failure to dial is put down to the addresses or the options.
			err = invalid("%v", err)
		}
		return err
	})
}

//export goPath
func goPath(message *C.char, handle C.rdram_handle, text *C.char, size C.size_t) C.rdram_status {
	return withHandle(message, handle, "client", func(c *client.Client) error {
		dst, err := sliceOf((*byte)(unsafe.Pointer(text)), size)
		setText(dst, c.Path().String())
		return err
	})
}

//export goAlloc
func goAlloc(message *C.char, handle C.rdram_handle, size C.size_t, data *C.uintptr_t, buffer *C.rdram_handle) C.rdram_status {
	return withHandle(message, handle, "client", func(c *client.Client) error {
		if data == nil || buffer == nil {
			return errNull
		}
		if size > maxBytes {
			return fmt.Errorf("%w: a buffer of %d bytes", kvstore.ErrTooLarge, size)
		}
		b, err := c.Alloc(int(size))
		if err == nil {
			*data, *buffer = C.uintptr_t(memory.Address(b.Bytes())), newHandle(b, b.Free)
		}
		return err
	})
}

//export goRegister
func goRegister(message *C.char, handle C.rdram_handle, data unsafe.Pointer, size C.size_t, buffer *C.rdram_handle) C.rdram_status {
	return withHandle(message, handle, "client", func(c *client.Client) error {
		bytes, err := sliceOf((*byte)(data), size)
		if err != nil {
			return err
		}
		if buffer == nil {
			return errNull
		}
		b, err := c.Register(bytes)
		if err == nil {
			*buffer = newHandle(b, b.Free)
		}
		return err
	})
}

//export goRun
func goRun(message *C.char, handle C.rdram_handle, first *C.rdram_op, count C.size_t, timeout C.int64_t) C.rdram_status {
	return handleCall(message, func() error {
		ops, err := sliceOf(first, count)
		if err != nil {
			return err
		}
		return run(context.Background(), handle, ops, timeout)
	})
}

//export goQueueOpen
func goQueueOpen(message *C.char, handle *C.rdram_handle, fd *C.int) C.rdram_status {
	return handleCall(message, func() error {
		if handle == nil || fd == nil {
			return errNull
		}
		q, err := newQueue(C.RDRAM_MAX_PENDING)
		if err == nil {
			*handle, *fd = newHandle(q, q.close), C.int(q.fd)
		}
		return err
	})
}

//export goSubmit
func goSubmit(message *C.char, handle, clientHandle C.rdram_handle, first *C.rdram_op, count C.size_t, timeout C.int64_t, tag C.uint64_t) C.rdram_status {
	return withHandle(message, handle, "queue", func(q *queue) error {
		ops, err := sliceOf(first, count)
		if err != nil {
			return err
		}
		return q.submit(uint64(tag), func(ctx context.Context) error { return run(ctx, clientHandle, ops, timeout) })
	})
}

//export goCancel
func goCancel(message *C.char, handle C.rdram_handle, tag C.uint64_t) C.rdram_status {
	return withHandle(message, handle, "queue", func(q *queue) error {
		q.cancel(uint64(tag))
		return nil
	})
}

//export goCollect
func goCollect(message *C.char, handle C.rdram_handle, first *C.rdram_completion, capacity C.size_t, count *C.size_t) C.rdram_status {
	return withHandle(message, handle, "queue", func(q *queue) error {
		dst, err := sliceOf(first, capacity)
		if err != nil {
			return err
		}
		if count == nil {
			return errNull
		}
		for i, done := range q.collect(len(dst)) {
			dst[i].tag, dst[i].status = C.uint64_t(done.tag), reportError(done.err, &dst[i].message[0])
			*count++ // entry.c has set it to 0
		}
		return nil
	})
}
