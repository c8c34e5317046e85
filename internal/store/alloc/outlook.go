package alloc

import (
	"slices"
	"time"
)

// Most holds last for one transfer, but a client may keep a view or a reservation for as long
// as it likes, or be stopped with one. Only its age tells which kind a hold is. It counts as
// brief for briefHold, plus the time that its block takes at 50 MB/s.
const (
	briefHold        = 10 * time.Second
	briefHoldPerByte = 20 * time.Nanosecond
)

// SetTime sets the clock by which holds age. The pool reads no clock itself, since that
// would slow down every hold. It is enough to call this about once a second.
func (p *Pool) SetTime(now time.Duration) { p.now = now }

// Outlook says whether a block that finds no room now may find some once the brief holds have ended.
type Outlook struct {
	// Contended is whether there is any brief hold.
	Contended bool
	// Spans is whether the block would fit between the other holds, if all that is not held were freed.
	Spans bool
	// Shortfall is how much more would have to be freed, if every new block that is held briefly were given back.
	Shortfall uint64
}

// Outlook returns that of a block of n bytes. If that is to be an existing one after it has
// grown, growing is its address, and otherwise 0. The time it takes rises with the number of holds.
func (p *Pool) Outlook(n, growing uint64) Outlook {
	var outlook Outlook
	var returning uint64
	lasting := []uint64{p.top}
	for block, h := range p.holds {
		size := p.size(block)
		switch {
		case block+tagSize == growing:
			returning += size
		case p.now-h.since > briefHold+time.Duration(size)*briefHoldPerByte:
			lasting = append(lasting, block)
		default:
			outlook.Contended = true
			if h.allocated || h.freed {
				returning += size
			}
		}
	}
	slices.Sort(lasting)
	size, start := blockSize(n), uint64(bottom)
	for _, block := range lasting {
		outlook.Spans = outlook.Spans || block-start >= size
		start = block + p.size(block)
	}
	shortfall := p.Shortfall(size)
	outlook.Shortfall = shortfall - min(shortfall, returning)
	return outlook
}
