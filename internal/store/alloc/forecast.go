package alloc

import "time"

// Most pins last for one transfer. But a client may keep a view or a reservation for as long as it likes, or be stopped
// while it has one. Only a pin's age tells which kind it is. It counts as brief for briefPin, plus the time that its block
// takes at 50 MB/s.
const (
	briefPin        = 10 * time.Second
	briefPinPerByte = 20 * time.Nanosecond
)

// SetTime sets the clock by which pins age. The pool reads no clock itself, since that
// would slow down every pin. It is enough to call this about once a second.
func (p *Pool) SetTime(now time.Duration) { p.now = now }

// Forecast says whether a block that does not fit now may fit once the brief pins have ended.
type Forecast struct {
	// Contended is whether there is any brief pin.
	Contended bool
	// FitsBetweenPins is whether the block would fit between the other pins, if all that is not pinned were freed.
	FitsBetweenPins bool
	// Shortfall is how much more would have to be freed, if every new block that is pinned briefly were given back.
	Shortfall uint64
}

// Forecast returns the forecast for a block of n bytes. If that is to be an existing block after it has grown, growing is
// its address, and otherwise 0. The time that it takes rises with the number of pins.
func (p *Pool) Forecast(n, growing uint64) (f Forecast) {
	isLongLived := func(block uint64) bool {
		return block+headerSize != growing && p.now-p.pins[block].since > briefPin+time.Duration(p.size(block))*briefPinPerByte
	}
	// returning is the memory that is free again once the brief pins have ended, if their writes are given up.
	var returning uint64
	for block, entry := range p.pins {
		if block+headerSize == growing {
			returning += p.size(block)
		} else if !isLongLived(block) {
			f.Contended = true
			if entry.allocated || entry.freed {
				returning += p.size(block)
			}
		}
	}
	size := blockSize(n)
	f.FitsBetweenPins = len(p.stretches(size, isLongLived)) > 0
	f.Shortfall = p.Shortfall(size) - min(p.Shortfall(size), returning)
	return f
}
