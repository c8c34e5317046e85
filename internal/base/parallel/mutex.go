package parallel

import "sync"

// BriefMutex is a [sync.Mutex] for critical sections of well under a microsecond. A goroutine that finds it locked keeps
// trying for a few microseconds before it sleeps. A sync.Mutex does not while other goroutines are ready to run, which on a
// busy node is always. But to sleep and be woken takes far longer than such a section.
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
