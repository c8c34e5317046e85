package server

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/dustin/go-humanize"

	"github.com/remotedram/remotedram/internal/memory"
	"github.com/remotedram/remotedram/internal/parse"
	"github.com/remotedram/remotedram/internal/partition"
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
	// Lease is how long a node serves without hearing from a quorum, so a failover
	// takes a little longer. A node on a fixed port waits that long before it starts
	// a cluster, in case it replaces one whose clients still read; so it must not be
	// less than that one's. A cluster keeps the Lease that it started with. Default 1.5 s.
	Lease time.Duration
	// SessionTimeout is how long either side waits for a silent other. It is at
	// least Lease. Default 10 s, or twice Lease if that is more.
	SessionTimeout time.Duration
	// ClockSkew is how far the clocks of stock TensorStore clients may lag the
	// node's. One that lags more may serve stale data from its cache. Default 250 ms.
	ClockSkew time.Duration

	// Cluster is the name that all its nodes must have. Default "default".
	Cluster string
	// Join has addresses of the cluster's nodes. It may include this one's, and some that are not up.
	Join []string
	// BootstrapExpect is how many nodes must have found each other to start a new
	// cluster. With Join the default is never to start one, and without it 1.
	BootstrapExpect int
	// Advertise is the address that clients and other nodes reach this one at. With port 0
	// it has that of Listen. The default is Listen, or for a wildcard the host's first address.
	Advertise string
	// Zone names what may fail together, such as a rack. Replicas go to different ones.
	Zone string
	// Replicas and Partitions are fixed when a cluster starts. The defaults are 2, or 1 for
	// a cluster that starts with one node; and 4096, which suits up to 128 nodes.
	Replicas, Partitions int
	// Transport is the path to other nodes, as in the client. Default "auto".
	Transport string
	// CopyRate is the most bytes a second that the node sends to rebalance or re-replicate. Default 256 MiB.
	CopyRate int64

	// Logger defaults to [slog.Default].
	Logger *slog.Logger
}

// minLease leaves time for a renewal.
const minLease = 100 * time.Millisecond

// complete fills in the defaults and checks the result.
func (c *Config) complete() (numa memory.NUMAPolicy, err error) {
	c.Memory = cmp.Or(c.Memory, 1<<30)
	c.MaxRegion = cmp.Or(c.MaxRegion, c.Memory)
	c.Lease = cmp.Or(c.Lease, 1500*time.Millisecond)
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
	if err := c.completeCluster(); err != nil {
		return numa, err
	}
	return memory.ParseNUMA(c.NUMA)
}

func (c *Config) completeCluster() (err error) {
	if len(c.Join) == 0 {
		c.BootstrapExpect = cmp.Or(c.BootstrapExpect, 1)
	}
	if c.BootstrapExpect > 0 {
		c.Replicas, c.Partitions = cmp.Or(c.Replicas, min(c.BootstrapExpect, 2)), cmp.Or(c.Partitions, 4096)
	}
	c.Cluster, c.CopyRate = cmp.Or(c.Cluster, "default"), cmp.Or(c.CopyRate, 256<<20)
	switch {
	case !isName(c.Cluster) || !isName(c.Zone):
		return fmt.Errorf("cluster %q and zone %q must each be at most %d bytes of plain text", c.Cluster, c.Zone, maxName)
	case c.BootstrapExpect < 0 || c.BootstrapExpect > partition.MaxMembers:
		return fmt.Errorf("%d nodes to expect is not between 1 and %d", c.BootstrapExpect, partition.MaxMembers)
	case c.Replicas < 0 || c.Replicas > partition.MaxReplicas:
		return fmt.Errorf("%d replicas is not between 1 and %d", c.Replicas, partition.MaxReplicas)
	case c.Partitions < 0 || c.Partitions > partition.MaxPartitions:
		return fmt.Errorf("%d partitions is not between 1 and %d", c.Partitions, partition.MaxPartitions)
	case c.CopyRate < 0:
		return fmt.Errorf("copy rate %d is negative", c.CopyRate)
	}
	if c.Transport, err = parse.Transport(c.Transport); err != nil {
		return err
	}
	if len(c.Join) > 0 {
		if c.Join, err = parse.Addresses(strings.Join(c.Join, ",")); err != nil {
			return err
		}
	}
	if c.Advertise == "" {
		return nil
	}
	if c.Advertise, err = parse.Address(c.Advertise); err != nil {
		return err
	}
	if host, _, _ := net.SplitHostPort(c.Advertise); len(host) > 253 || net.ParseIP(host).IsUnspecified() {
		return fmt.Errorf("nobody could reach this node at %s", c.Advertise)
	}
	return nil
}

// maxName keeps what gossip carries within its limit.
const maxName = 63

func isName(text string) bool {
	return len(text) <= maxName && utf8.ValidString(text) && !strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) })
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
