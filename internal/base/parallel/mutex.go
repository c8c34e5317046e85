package parallel

import "sync"

// BriefMutex is a [sync.Mutex] that is mostly held for less than a microsecond. A goroutine that finds it locked keeps
// trying for a few microseconds before it sleeps, since to sleep and be woken takes far longer than such a hold. A sync.Mutex
// does not spin while other goroutines are ready to run, which on a busy node is always.
//
// A longer hold is safe, but each waiter then spins in vain first. The spinning shows in a CPU profile, not in a mutex profile.
type BriefMutex struct{ sync.Mutex }

// spinTries is how often Lock tries before it sleeps. A try that fails only reads.
const spinTries = 4000

// Lock locks m.
func (m *BriefMutex) Lock() {
	for range spinTries {
		if locked := m.TryLock(); locked {
			return
		}
	}
	m.Mutex.Lock()
}
