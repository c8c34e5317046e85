package store

// Waiter is told of one key's next change.
type Waiter struct {
	Key string
	// Changed is called at most once, under the store's lock. It must not block.
	Changed func()
}

// AddWaiter has w told of the first change that becomes readable from now on.
func (s *Store) AddWaiter(w *Waiter) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.waiters == nil {
		s.waiters = map[string]map[*Waiter]bool{}
	}
	if s.waiters[w.Key] == nil {
		s.waiters[w.Key] = map[*Waiter]bool{}
	}
	s.waiters[w.Key][w] = true
}

// RemoveWaiter undoes Notify, if w has not been told yet.
func (s *Store) RemoveWaiter(w *Waiter) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if delete(s.waiters[w.Key], w); len(s.waiters[w.Key]) == 0 {
		delete(s.waiters, w.Key)
	}
}

func (s *Store) tellWaiters(key string) {
	for w := range s.waiters[key] {
		w.Changed()
	}
	delete(s.waiters, key)
}
