package nodeconn

import (
	"sync"
	"sync/atomic"
)

// refCount frees something once its owner has retired it and its last user has let go.
type refCount struct {
	count   atomic.Int64
	retired atomic.Bool
	free    func()
}

func (r *refCount) init(free func()) {
	r.count.Store(1)
	r.free = sync.OnceFunc(free)
}

// acquire adds a user, unless the thing is retired.
func (r *refCount) acquire() bool {
	if r.count.Add(1); r.retired.Load() {
		r.release()
		return false
	}
	return true
}

// inUse reports whether there is a user besides the owner.
func (r *refCount) inUse() bool { return r.count.Load() > 1 }

// retain adds a user on behalf of one that exists.
func (r *refCount) retain() { r.count.Add(1) }

func (r *refCount) release() {
	if r.count.Add(-1) == 0 {
		r.free()
	}
}

func (r *refCount) retire() {
	r.retired.Store(true)
	r.release()
}
