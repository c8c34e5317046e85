package monitor

import (
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/remotedram/remotedram/proto"
)

// Reason is why a caller was refused.
type Reason uint8

// The reasons. The first is about credentials, and each of the others is a limit.
const (
	RefusedAccess Reason = iota
	RefusedConnections
	RefusedSessions
	RefusedStreams
	RefusedHandles
	RefusedHeldBytes
	RefusedQuarantine
	RefusedWaiting
)

// reasonLabels has the name of each Reason in metrics and logs.
var reasonLabels = [...]string{"access", "connections", "sessions", "streams", "holds", "held_bytes", "quarantine", "waiting"}

// Counters counts what a node has done. After Init it is safe for concurrent use.
type Counters struct {
	Reads, Writes, WrittenBytes atomic.Uint64
	// StableCalls counts the calls of the stable gRPC service that use keys.
	StableCalls atomic.Uint64
	// FullReplies counts the requests that were refused for lack of room.
	FullReplies atomic.Uint64
	Blocks      BlockCounters
	// Rates is the result of the latest Sample, or nil.
	Rates atomic.Pointer[proto.Rates]
	// Waits has the durations of the frames that could not be answered at once.
	Waits prometheus.Histogram
	// ReloadFailed is whether the latest reload of tokens and certificates failed.
	ReloadFailed atomic.Bool

	logger   *slog.Logger
	refusals [len(reasonLabels)]atomic.Uint64
	// totals has the counts at the latest Sample, in the order of the fields of proto.Rates.
	totals [4]uint64
}

// Init prepares the counters. Refusals are logged to logger.
func (c *Counters) Init(logger *slog.Logger) {
	c.logger = logger
	c.Waits = prometheus.NewHistogram(prometheus.HistogramOpts{
		Name: "remotedram_wait_seconds", Help: "Time taken by requests that waited for a backup, the disk or room.",
		Buckets: prometheus.ExponentialBuckets(25e-6, 4, 10),
	})
}

// Refuse counts and logs that a client has been refused with err. It returns err.
func (c *Counters) Refuse(r Reason, client string, err error) error {
	total := c.refusals[r].Add(1)
	c.logger.Warn("refused", "client", client, "reason", reasonLabels[r], "error", err, "total", total)
	return err
}

// Sample sets Rates to the averages over the time that has elapsed since the previous call. copiedBytes is the total
// that the node has sent to learners. Only one goroutine may call it.
func (c *Counters) Sample(copiedBytes uint64, elapsed time.Duration) {
	totals := [4]uint64{c.Reads.Load(), c.Writes.Load(), c.WrittenBytes.Load(), copiedBytes}
	rate := func(i int) uint64 { return uint64(float64(totals[i]-c.totals[i])/elapsed.Seconds() + 0.5) }
	c.Rates.Store(&proto.Rates{Reads: rate(0), Writes: rate(1), WrittenBytes: rate(2), CopiedBytes: rate(3)})
	c.totals = totals
}
