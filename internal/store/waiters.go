package store

// OnChange calls changed once, at the first change of key that becomes readable from now on, unless stop is called first.
// changed runs under the store's lock, so it must not block or use the store. stop may also be called after it has run.
func (s *Store) OnChange(key string, changed func()) (stop func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.waiters[key] == nil {
		s.waiters[key] = map[*func()]bool{}
	}
	// Functions cannot be compared, so the address of this one stands for it.
	s.waiters[key][&changed] = true
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.waiters[key], &changed)
		if len(s.waiters[key]) == 0 {
			delete(s.waiters, key)
		}
	}
}
