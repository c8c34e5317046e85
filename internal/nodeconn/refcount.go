package nodeconn

import (
	"sync"
	"sync/atomic"
)

// refCount frees a resource once its owner has retired it and its last user has released it. It takes no lock.
type refCount struct {
	count   atomic.Int64
	retired atomic.Bool
	free    func()
}

// init counts the owner as the first user. The count may reach zero again when an acquire fails, so free is guarded.
func (r *refCount) init(free func()) {
	r.count.Store(1)
	r.free = sync.OnceFunc(free)
}

// acquire adds a user and returns true, unless the resource is retired.
func (r *refCount) acquire() bool {
	// Counting first means that retire either sees this user, or is seen here.
	r.count.Add(1)
	if r.retired.Load() {
		r.release()
		return false
	}
	return true
}

// inUse reports whether there is a user besides the owner.
func (r *refCount) inUse() bool { return r.count.Load() > 1 }

// retain adds a user, even after retire. The caller must be a user already.
func (r *refCount) retain() { r.count.Add(1) }

func (r *refCount) release() {
	if r.count.Add(-1) == 0 {
		r.free()
	}
}

// retire ends the owner's use, and makes every later acquire fail. Call it once.
func (r *refCount) retire() {
	r.retired.Store(true)
	r.release()
}
