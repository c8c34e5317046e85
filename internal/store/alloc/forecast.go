package alloc

import (
	"slices"
	"time"
)

// Most pins last for one transfer. But a client may keep a view or a reservation for as long as it likes, or be stopped
// while it has one. Only a pin's age tells which kind it is. It counts as brief for briefPin, plus the time that its block
// takes at 50 MB/s.
const (
	briefPin        = 10 * time.Second
	briefPinPerByte = 20 * time.Nanosecond
)

// SetTime sets the clock by which pins age. The pool reads no clock itself, since that
// would slow down every pin. It is enough to call this about once a second.
func (p *Pool) SetTime(now time.Duration) { p.now.Store(int64(now)) }

// Forecast says whether a block that does not fit now may fit once the brief pins have ended.
type Forecast struct {
	// Contended is whether there is any brief pin.
	Contended bool
	// FitsBetweenPins is whether the block would fit between the other pins, if all that is not pinned were freed.
	FitsBetweenPins bool
	// Shortfall is how much more would have to be freed, if every new block that is pinned briefly were given back.
	Shortfall uint64
	// FitsNow is whether the block fits already, because nothing is pinned any more and enough is free.
	FitsNow bool
}

// Forecast returns the forecast for a block of n bytes. If that is to be an existing block after it has grown, growing is
// its address, and otherwise 0. The time that it takes rises with the number of pins.
func (p *Pool) Forecast(n, growing uint64) (f Forecast) {
	now := time.Duration(p.now.Load())
	// returning is the memory that is free again once the brief pins have ended, if their writes are given up.
	var returning uint64
	var longLived []pin
	pins, available := p.pinsAndAvailable()
	for _, entry := range pins {
		switch {
		case p.addrOf(entry.block, entry.size) == growing:
			returning += entry.size
		case now-entry.since > briefPin+time.Duration(entry.size)*briefPinPerByte:
			longLived = append(longLived, entry)
		default:
			f.Contended = true
			if entry.allocated || entry.freed {
				returning += entry.size
			}
		}
	}
	size := p.blockSize(n)
	f.FitsBetweenPins = len(p.stretches(size, longLived)) > 0
	shortfall := p.shortfallFrom(available, size)
	f.Shortfall = shortfall - min(shortfall, returning)
	f.FitsNow = len(pins) == 0 && shortfall == 0
	return f
}

// pinsAndAvailable returns all pins in the order of their blocks, and the bytes that are free or spare. The two agree: a
// block that is allocated or given back meanwhile is in exactly one of them. It takes mu, and each shard's lock in turn.
func (p *Pool) pinsAndAvailable() (pins []pin, available uint64) {
	p.mu.Lock()
	available = p.Available()
	for i := range p.shards {
		s := &p.shards[i]
		s.mu.Lock()
		pins = s.pins.appendTo(pins)
		available += s.spares.bytes
		s.mu.Unlock()
	}
	p.mu.Unlock()
	sortPins(pins)
	return pins, available
}

// FitsBetweenPins reports whether a block of n bytes would fit between the pinned blocks, if all others were freed. The
// block at the address growing, unless that is 0, is not in the way.
func (p *Pool) FitsBetweenPins(n, growing uint64) bool {
	var count, bytes uint64
	for i := range p.shards {
		s := &p.shards[i]
		s.mu.Lock()
		count += s.pins.count
		bytes += s.pins.bytes
		s.mu.Unlock()
	}
	// With few pins the answer follows from the totals: some stretch between them is at least as long as their mean.
	size := p.blockSize(n)
	if capacity := p.capacity.Load(); (capacity-min(capacity, bytes))/(count+1) >= size {
		return true
	}
	others := slices.DeleteFunc(p.allPins(), func(entry pin) bool { return p.addrOf(entry.block, entry.size) == growing })
	return len(p.stretches(size, others)) > 0
}
