package main

// #include "rdram.h"
import "C"

import (
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/remotedram/remotedram/kvstore"
)

// handleEntry is an object that C refers to by a handle.
type handleEntry struct {
	object any
	// release frees the object. It runs once, and may run while other threads are still in calls on the object.
	release func()
}

var (
	// handles maps each live C.rdram_handle to its handleEntry.
	handles sync.Map
	// lastHandle only grows, so no handle is used twice.
	lastHandle atomic.Uint64
)

// newHandle registers an object, which stays reachable until C releases the handle.
func newHandle(object any, release func()) C.rdram_handle {
	handle := C.rdram_handle(lastHandle.Add(1))
	handles.Store(handle, handleEntry{object, release})
	return handle
}

// lookUp returns the object of a live handle, if it is a T. kind is the name of T in errors.
func lookUp[T any](handle C.rdram_handle, kind string) (object T, err error) {
	found, live := handles.Load(handle)
	if !live {
		return object, deadHandleError(handle)
	}
	object, ok := found.(handleEntry).object.(T)
	if !ok {
		return object, invalid("handle %d is not a %s", handle, kind)
	}
	return object, nil
}

// useHandle calls work with the object that [lookUp] finds.
func useHandle[T any](handle C.rdram_handle, kind string, work func(T) error) error {
	object, err := lookUp[T](handle, kind)
	if err != nil {
		return err
	}
	return work(object)
}

// releaseHandle removes a handle and frees its object. Releasing 0 does nothing.
func releaseHandle(handle C.rdram_handle) error {
	if found, live := handles.LoadAndDelete(handle); live {
		found.(handleEntry).release()
	} else if handle != 0 {
		return deadHandleError(handle)
	}
	return nil
}

// deadHandleError tells a handle that was released from a number that never was a handle.
func deadHandleError(handle C.rdram_handle) error {
	if handle == 0 || uint64(handle) > lastHandle.Load() {
		return invalid("%d is no handle", handle)
	}
	return fmt.Errorf("%w: handle %d was released", kvstore.ErrClosed, handle)
}
