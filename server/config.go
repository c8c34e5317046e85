package server

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/remotedram/remotedram/internal/memory"
	"github.com/remotedram/remotedram/internal/parse"
)

// ErrConfig marks an error in a [Config] itself, as opposed to one in getting what it asks for.
var ErrConfig = errors.New("invalid configuration")

// Config sets up a node. The zero value of each field is its default.
type Config struct {
	// Listen is the node's one address. Port 0 picks a free one. Default 127.0.0.1:7400.
	Listen string
	// Memory is the bytes for values, keys and index together, rounded down to a
	// multiple of 2 MiB. Default 1 GiB.
	Memory int64
	// MaxRegion is the most memory to register with a device at once. By default
	// it is as much as the device takes.
	MaxRegion int64
	// NUMA is "bind:LIST", "interleave:LIST" or "interleave", with a LIST such as "0,2-3".
	NUMA string
	// Devices names RDMA devices, as "mlx5_0" or "mlx5_0:1", or is "none". By
	// default every active one is used.
	Devices []string
	// Lease is how long a client may read without hearing from the node. A node
	// on a fixed port waits that long at its start, in case it replaces one whose
	// clients still read; so it must not be less than that node's. Default 2 s.
	Lease time.Duration
	// SessionTimeout is how long either side waits for a silent other. It is at
	// least Lease. Default 10 s, or twice Lease if that is more.
	SessionTimeout time.Duration
	// ClockSkew is how far the clocks of stock TensorStore clients may lag the
	// node's. One that lags more may serve stale data from its cache. Default 250 ms.
	ClockSkew time.Duration
	// Logger defaults to [slog.Default].
	Logger *slog.Logger
}

const minLease = 10 * time.Millisecond

// complete fills in the defaults and checks the result.
func (c *Config) complete() (numa memory.NUMAPolicy, err error) {
	c.Memory = cmp.Or(c.Memory, 1<<30)
	c.MaxRegion = cmp.Or(c.MaxRegion, c.Memory)
	c.Lease = cmp.Or(c.Lease, 2*time.Second)
	c.SessionTimeout = cmp.Or(c.SessionTimeout, max(10*time.Second, 2*c.Lease))
	c.ClockSkew = cmp.Or(c.ClockSkew, 250*time.Millisecond)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	switch {
	case c.Memory < memory.PageSize || c.Memory > memory.MaxSize:
		return numa, fmt.Errorf("memory of %d bytes is not between %s and %s", c.Memory,
			humanize.IBytes(memory.PageSize), humanize.IBytes(memory.MaxSize))
	case c.MaxRegion < memory.PageSize || c.Memory/c.MaxRegion > maxRegions:
		return numa, fmt.Errorf("a region of %d bytes is under %s, or would make more than %d of them",
			c.MaxRegion, humanize.IBytes(memory.PageSize), maxRegions)
	case c.Lease < minLease || c.SessionTimeout < c.Lease:
		return numa, fmt.Errorf("lease %v is not between %v and the session timeout, %v", c.Lease, minLease, c.SessionTimeout)
	case c.ClockSkew < 0 || c.ClockSkew > time.Hour:
		return numa, fmt.Errorf("clock skew %v is not between 0 and an hour", c.ClockSkew)
	}
	c.Memory -= c.Memory % memory.PageSize
	c.MaxRegion -= c.MaxRegion % memory.PageSize
	if c.Listen, err = parse.Address(cmp.Or(c.Listen, parse.DefaultPort)); err != nil {
		return numa, err
	}
	return memory.ParseNUMA(c.NUMA)
}

// Limits of a node.
const (
	maxRegions = 4096
	// maxSessions counts ended sessions too, until they are fenced.
	maxSessions = 4096
	// maxConnections leaves room beside the sessions for status and for handshakes.
	maxConnections = 2 * maxSessions
	// maxHolds bounds one session's reservations, views, streams and pinned reads.
	maxHolds = 1 << 16
	// A node refuses to lend more of its memory in place while 1/quarantineShare of it is quarantined.
	quarantineShare = 2
	// maxStreams bounds the gRPC streams of one connection.
	maxStreams = 256
)
