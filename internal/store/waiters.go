package store

import (
	"sync"
	"sync/atomic"

	"github.com/zeebo/xxh3"
)

// waiters has the callbacks of [Store.OnChange], in stripes by their keys' hashes.
type waiters struct {
	// keys counts the keys that have any, so that a write need not look while there are none.
	keys    atomic.Int64
	stripes [64]waiterStripe
}

type waiterStripe struct {
	// mu guards byKey. Functions cannot be compared, so the address of each stands for it.
	mu    sync.Mutex
	byKey map[string]map[*func()]bool
}

// lock returns a key's stripe, locked.
func (w *waiters) lock(key string) *waiterStripe {
	stripe := &w.stripes[xxh3.HashString(key)%uint64(len(w.stripes))]
	stripe.mu.Lock()
	return stripe
}

// OnChange calls changed once, when a change of key becomes readable from now on, unless stop is called first. A change
// that has only just become readable may cause the call too. changed runs under a lock, so it must not block or use the
// store. stop may also be called after it has run.
func (s *Store) OnChange(key string, changed func()) (stop func()) {
	w := &s.waiters
	stripe := w.lock(key)
	defer stripe.mu.Unlock()
	if stripe.byKey == nil {
		stripe.byKey = map[string]map[*func()]bool{}
	}
	if stripe.byKey[key] == nil {
		stripe.byKey[key] = map[*func()]bool{}
		w.keys.Add(1)
	}
	stripe.byKey[key][&changed] = true
	return func() {
		stripe.mu.Lock()
		defer stripe.mu.Unlock()
		callbacks := stripe.byKey[key]
		delete(callbacks, &changed)
		if callbacks != nil && len(callbacks) == 0 {
			delete(stripe.byKey, key)
			w.keys.Add(-1)
		}
	}
}

// notify calls the callbacks of a key whose change has become readable. Whoever has registered too late for that sees the
// change when it looks at the key.
func (w *waiters) notify(key string) {
	if w.keys.Load() == 0 {
		return
	}
	stripe := w.lock(key)
	defer stripe.mu.Unlock()
	if callbacks := stripe.byKey[key]; callbacks != nil {
		for changed := range callbacks {
			(*changed)()
		}
		delete(stripe.byKey, key)
		w.keys.Add(-1)
	}
}
