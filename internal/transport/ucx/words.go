//go:build ucx

package ucx

import (
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/base/random"
	"github.com/remotedram/remotedram/internal/transport/ucx/binding"
	"github.com/remotedram/remotedram/proto"
)

// An rkey outlives its session. On transports without a connection for each peer, such as DC and EFA's SRD, a client can still
// read the node's memory after the node has closed its endpoint, and has reused what the session had pinned. So each session
// has a word of the node's memory, which the node clears before it frees anything. After a read of pinned memory the client
// reads the word. If it is unchanged, the pin has lasted through that read.

const wordSize = 8

// wordTable has the words of a node's sessions. It grows a page at a time.
type wordTable struct {
	nics []*nic

	// mu guards the fields below.
	mu    sync.Mutex
	pages []*wordPage
	free  []*word
}

// wordPage is memory for words, with a registration for each NIC.
type wordPage struct {
	mapping       *memory.Mapping
	registrations []*binding.Registration
}

// word is one session's word.
type word struct {
	table *wordTable
	cell  *atomic.Uint64
	// regions describes it for each NIC.
	regions []*proto.Region
}

// take returns a word with a new value, which is not 0.
func (t *wordTable) take() (*word, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.free) == 0 {
		if err := t.growLocked(); err != nil {
			return nil, err
		}
	}
	w := t.free[len(t.free)-1]
	t.free = t.free[:len(t.free)-1]
	w.cell.Store(random.ID())
	return w, nil
}

// clear tells the client that its session has ended, and gives the word back.
func (w *word) clear() {
	w.cell.Store(0)
	w.table.mu.Lock()
	defer w.table.mu.Unlock()
	w.table.free = append(w.table.free, w)
}

func (t *wordTable) growLocked() error {
	mapping, err := memory.Anonymous(os.Getpagesize())
	if err != nil {
		return err
	}
	page := &wordPage{mapping: mapping}
	words, err := t.cut(page)
	if err != nil {
		page.close()
		return memory.ExplainPin(uint64(len(mapping.Bytes)), err)
	}
	t.pages, t.free = append(t.pages, page), words
	return nil
}

// cut registers a page, and returns its words.
func (t *wordTable) cut(page *wordPage) (words []*word, _ error) {
	for _, n := range t.nics {
		registration, err := n.context.Register(page.mapping.Bytes)
		if err != nil {
			return nil, err
		}
		page.registrations = append(page.registrations, registration)
	}
	for cell := range slices.Chunk(page.mapping.Bytes, wordSize) {
		w := &word{table: t, cell: (*atomic.Uint64)(unsafe.Pointer(&cell[0]))}
		for _, registration := range page.registrations {
			region, err := describe(cell, registration)
			if err != nil {
				return nil, err
			}
			w.regions = append(w.regions, region)
		}
		words = append(words, w)
	}
	return words, nil
}

func (p *wordPage) close() {
	for _, registration := range p.registrations {
		registration.Close()
	}
	_ = p.mapping.Close()
}

// close takes no lock, because no session is left.
func (t *wordTable) close() {
	for _, page := range t.pages {
		page.close()
	}
}
