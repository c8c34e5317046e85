//go:build ucx

package ucx

import (
	"cmp"
	"slices"
	"sync"

	"github.com/remotedram/remotedram/internal/transport/ucx/binding"
)

// maxServed is how many sessions a worker takes before it retires. UCX numbers the endpoints between two workers in 16 bits,
// and remembers each peer for as long as the worker lasts.
const maxServed = 30_000

// workerPool has the few workers that all sessions on one NIC share. It creates them as sessions come.
type workerPool struct {
	context *binding.Context
	limit   int
	quirks  binding.Quirks
	// keepsIdle is whether a worker outlasts its sessions. One over TCP does not, so that its port is open only while it is used.
	keepsIdle bool

	// mu guards the fields below, and those of each sharedWorker.
	mu sync.Mutex
	// open has the workers that take new sessions. Any other has retired, and is closed with its last session.
	open []*sharedWorker
	// sessions counts those of the retired workers too.
	sessions int
}

// sharedWorker is a worker of a pool.
type sharedWorker struct {
	*binding.Worker
	pool *workerPool
	// sessions counts those that use the worker now, and served all that ever have.
	sessions, served int
}

// acquire returns the worker with the fewest sessions. The caller must release it.
func (p *workerPool) acquire() (*sharedWorker, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.open = slices.DeleteFunc(p.open, (*sharedWorker).Broken)
	hasIdle := slices.ContainsFunc(p.open, func(w *sharedWorker) bool { return w.sessions == 0 })
	if !hasIdle && len(p.open) < p.limit {
		// If there is no locked memory left for another worker, those that exist will do.
		created, err := p.context.NewWorker(p.quirks)
		if err == nil {
			p.open = append(p.open, &sharedWorker{Worker: created, pool: p})
		} else if len(p.open) == 0 {
			return nil, err
		}
	}
	w := slices.MinFunc(p.open, func(a, b *sharedWorker) int { return cmp.Compare(a.sessions, b.sessions) })
	p.sessions++
	w.sessions++
	w.served++
	if w.served == maxServed {
		w.retireLocked()
	}
	return w, nil
}

// retire keeps new sessions off a worker that the caller has acquired.
func (w *sharedWorker) retire() {
	w.pool.mu.Lock()
	defer w.pool.mu.Unlock()
	w.retireLocked()
}

func (w *sharedWorker) retireLocked() {
	w.pool.open = slices.DeleteFunc(w.pool.open, func(other *sharedWorker) bool { return other == w })
}

// release ends a session's use of the worker.
func (w *sharedWorker) release() {
	p := w.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	p.sessions--
	w.sessions--
	if w.sessions == 0 && (!p.keepsIdle || w.Broken() || !slices.Contains(p.open, w)) {
		w.retireLocked()
		w.Close()
	}
}

func (p *workerPool) sessionCount() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.sessions
}

// close closes the idle workers. Every session must have ended.
func (p *workerPool) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, w := range p.open {
		w.Close()
	}
	p.open = nil
}
