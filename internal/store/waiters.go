package store

// Waiter is told of one key's next change.
type Waiter struct {
	Key string
	// Changed is called at most once, under the store's lock. It must not block or use the store.
	Changed func()
}

// AddWaiter has w told of the first change of its key that becomes readable from now on.
func (s *Store) AddWaiter(w *Waiter) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.waiters[w.Key] == nil {
		s.waiters[w.Key] = map[*Waiter]bool{}
	}
	s.waiters[w.Key][w] = true
}

// RemoveWaiter undoes [Store.AddWaiter]. It does nothing if w has been told already.
func (s *Store) RemoveWaiter(w *Waiter) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.waiters[w.Key], w)
	if len(s.waiters[w.Key]) == 0 {
		delete(s.waiters, w.Key)
	}
}
