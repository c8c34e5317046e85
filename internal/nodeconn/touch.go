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

// A node does not see one-sided reads, but needs to know which keys are in use when it chooses what to evict or spill.
// So a session reports a sample of them, in Touch requests. It gathers reads for touchDelay, and has one report of at
// most maxTouches reads under way at a time. That bounds what reports cost, on both sides.
const maxTouches, touchDelay = 1024, 4 * time.Millisecond

// fullTouchDelay is the longer delay after a report that was full. Reads that come so fast are only sampled anyway.
const fullTouchDelay = 8 * touchDelay

// touches has the reads that a session has yet to report.
type touches struct {
	// full is set once a read has not fitted in the next report. Later reads then skip the lock.
	full atomic.Bool

	mu sync.Mutex // guards the fields below
	// hashes has 8 bytes for each read.
	hashes []byte
	// due is whether a report is scheduled or under way.
	due bool
}

// Touch tells the node, sooner or later, of a one-sided read. hits is the count in the record that was read. The more
// hits a record has, the fewer of its reads are reported, and those of the hottest records cost nothing.
func (s *Session) Touch(h layout.Hash, hits uint8) {
	t := &s.touches
	if hits >= layout.MaxHits || t.full.Load() || uint8(rand.Uint32())&(layout.HitStride(hits)-1) != 0 {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.hashes) < 8*maxTouches {
		t.hashes = binary.LittleEndian.AppendUint64(t.hashes, uint64(h))
	} else {
		t.full.Store(true)
	}
	if !t.due {
		t.due = true
		time.AfterFunc(touchDelay, s.sendTouches)
	}
}

// sendTouches sends one report, and schedules the next if more reads have come meanwhile.
func (s *Session) sendTouches() {
	t := &s.touches
	t.mu.Lock()
	hashes := t.hashes
	t.hashes = make([]byte, 0, len(hashes))
	delay := touchDelay
	if t.full.Swap(false) {
		delay = fullTouchDelay
	}
	t.mu.Unlock()
	if !s.acquire() {
		return
	}
	_, _ = s.Do(s.Control.Alive, &request.Touch{Hashes: hashes}, 0) // a lost report does no harm
	s.Release()
	t.mu.Lock()
	defer t.mu.Unlock()
	t.due = len(t.hashes) > 0
	if t.due {
		time.AfterFunc(delay, s.sendTouches)
	}
}
