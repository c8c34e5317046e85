package nodeconn

import (
	"encoding/binary"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/layout"
	"github.com/remotedram/remotedram/internal/protocol/request"
)

// A session sends one report at a time, of at most touchBatch reads, and gathers them for touchDelay.
// That bounds what reports cost, on both sides.
const touchBatch, touchDelay = 1024, 4 * time.Millisecond

// crowdedDelay follows a report that had no room for all. Reads that come so fast are only sampled anyway.
const crowdedDelay = 8 * touchDelay

// touches is the reads that a session has yet to report.
type touches struct {
	full atomic.Bool

	mu     sync.Mutex
	hashes []byte
	// due is set from the first of them until their report has been answered.
	due bool
}

// Touch tells the node, sooner or later, of a read that it has not seen. The more hits a record
// has, the fewer of its reads are reported, and those of the hottest cost nothing.
func (s *Session) Touch(h layout.Hash, hits uint8) {
	t := &s.touches
	if hits >= layout.MaxHits || t.full.Load() || uint8(rand.Uint32())&(layout.HitStride(hits)-1) != 0 {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.hashes) < 8*touchBatch {
		t.hashes = binary.LittleEndian.AppendUint64(t.hashes, uint64(h))
	} else {
		t.full.Store(true)
	}
	if !t.due {
		t.due = true
		time.AfterFunc(touchDelay, s.report)
	}
}

func (s *Session) report() {
	t := &s.touches
	t.mu.Lock()
	hashes := t.hashes
	t.hashes = make([]byte, 0, len(hashes))
	delay := touchDelay
	if t.full.Swap(false) {
		delay = crowdedDelay
	}
	t.mu.Unlock()
	if !s.acquire() {
		return
	}
	_, _ = s.Do(s.Control.Alive, &request.Touch{Hashes: hashes}, 0) // it is only advice
	s.Release()
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.due = len(t.hashes) > 0; t.due {
		time.AfterFunc(delay, s.report)
	}
}
