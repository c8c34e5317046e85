package node

import (
	"sync/atomic"
	"time"

	"github.com/remotedram/remotedram/proto"
)

// counts is what a node has done, and how fast of late.
type counts struct {
	reads, writes, writtenBytes atomic.Uint64
	rates                       atomic.Pointer[proto.Rates]

	// These are for sample alone.
	sampled time.Time
	totals  [4]uint64
}

func (c *counts) sample(copiedBytes uint64) {
	totals, seconds := [4]uint64{c.reads.Load(), c.writes.Load(), c.writtenBytes.Load(), copiedBytes}, time.Since(c.sampled).Seconds()
	rate := func(i int) uint64 { return uint64(float64(totals[i]-c.totals[i])/seconds + 0.5) }
	c.rates.Store(&proto.Rates{Reads: rate(0), Writes: rate(1), WrittenBytes: rate(2), CopiedBytes: rate(3)})
	c.sampled, c.totals = time.Now(), totals
}
