package main

import (
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/remotedram/remotedram/kvstore"
)

// lent is an object that C holds by a handle.
type lent struct {
	object any
	end    func()
}

var (
	handles    sync.Map
	lastHandle atomic.Uint64
)

func newHandle(object any, end func()) uint64 {
	handle := lastHandle.Add(1)
	handles.Store(handle, lent{object, end})
	return handle
}

func lookUp[T any](handle uint64, kind string) (object T, err error) {
	found, live := handles.Load(handle)
	if !live {
		return object, notLive(handle)
	}
	object, right := found.(lent).object.(T)
	if !right {
		return object, invalid("handle %d is not a %s", handle, kind)
	}
	return object, nil
}

func release(handle uint64) error {
	if found, live := handles.LoadAndDelete(handle); live {
		found.(lent).end()
	} else if handle != 0 {
		return notLive(handle)
	}
	return nil
}

func notLive(handle uint64) error {
	if handle == 0 || handle > lastHandle.Load() {
		return invalid("%d is no handle", handle)
	}
	return fmt.Errorf("%w: handle %d was released", kvstore.ErrClosed, handle)
}
