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

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/dustin/go-humanize"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/internal/membership"
	"github.com/remotedram/remotedram/internal/node"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/internal/transport/ucx"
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
	// Mode is "store", which refuses writes when there is no room, or "cache", which evicts. It is the
	// policy of the empty prefix in a cluster that this node starts. Default "store".
	Mode string
	// DataDir is a folder for the node alone. With one, cold values leave memory, and keys outlast the node.
	DataDir string
	// Disk is the most bytes that all the node's keys may take there. Default three quarters of the file system.
	Disk int64
	// Durability says when a write is acknowledged. With "replicated" that is once two nodes have it, or
	// once it is synced if its partition has one replica. With "sync" it is once every replica has synced
	// it. With "async" it waits for no sync, and with "none" a crash empties the folder. Default "replicated".
	Durability string
	// ScrubRate is the most bytes a second that the node reads from there to look for damage. Default 8 MiB.
	ScrubRate int64
	// MaxRegion limits how much memory is registered with a device at once. The node itself takes
	// 1 GiB or 1/128 of Memory, whichever is more, and less if the device needs that.
	MaxRegion int64
	// NUMA is "bind:LIST", "interleave:LIST" or "interleave", with a LIST such as "0,2-3".
	NUMA string
	// Devices names RDMA devices, as "mlx5_0" or "mlx5_0:1", or is "none". By
	// default every active one is used.
	Devices []string
	// EmulateRDMA offers the one-sided protocol through UCX's emulation over TCP, for development on a machine with
	// no RDMA device. The emulation checks no bounds, so the node then refuses to listen beyond loopback.
	EmulateRDMA bool
	// UCXTransports and UCXWorkers are as in the client, for the sessions that the node opens. It also offers only those transports.
	UCXTransports []string
	UCXWorkers    int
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
	// Replicas and Partitions are those of a cluster that this node starts. By default it has 1 replica
	// while it has one node, and 2 once it has more; and 4096 partitions, which suits up to 128 nodes.
	Replicas, Partitions int
	// StateDir is where a first node notes its cluster's other nodes, so that it joins them after a restart on the same port,
	// and where any node notes that its disk has failed. Default $XDG_STATE_HOME/remotedram, or else ~/.local/state/remotedram.
	StateDir string
	// Transport is the path to other nodes, as in the client. Default "auto".
	Transport string
	// CopyRate is the most bytes a second that the node sends to rebalance or re-replicate. Default 256 MiB.
	CopyRate int64

	// MaxSessions bounds those of clients. Default 4096.
	MaxSessions int
	// MaxStreams bounds the calls of stock TensorStore that are under way, and likewise those of operators, those of the stable
	// gRPC service, and its waits. Default 4096.
	MaxStreams int
	// MaxHeld bounds the bytes in one session's views, streams and reservations, unless it has just one. The
	// default is half of Memory for a limited token, and all of it for others.
	MaxHeld int64

	// Security is needed to listen beyond loopback.
	Security Security
	// Pprof serves profiles to admins, at /debug/pprof/NAME on the node's port.
	Pprof bool
	// Logger defaults to [slog.Default]. The node limits the rate of repeated lines before they reach it.
	Logger *slog.Logger

	// files is the file system of the data folder, and durability is Durability parsed.
	files      vfs.FS
	durability store.Durability
}

const (
	// minLease leaves time for a renewal.
	minLease = 100 * time.Millisecond
	// minDisk is enough for a few files.
	minDisk = 1 << 20
	// maxName keeps what gossip carries within its limit.
	maxName = 63
	// maxRegions bounds the regions that the node's memory is registered in.
	maxRegions = 4096
	// highestMaxSessions bounds what MaxSessions may be set to.
	highestMaxSessions = 1 << 16
)

// complete fills in the defaults and checks the result.
func (c *Config) complete() (numa memory.NUMAPolicy, err error) {
	c.Memory = cmp.Or(c.Memory, 1<<30)
	c.MaxRegion = cmp.Or(c.MaxRegion, c.Memory)
	c.Lease = cmp.Or(c.Lease, 1500*time.Millisecond)
	c.SessionTimeout = cmp.Or(c.SessionTimeout, max(10*time.Second, 2*c.Lease))
	c.ClockSkew = cmp.Or(c.ClockSkew, 250*time.Millisecond)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	c.MaxSessions, c.MaxStreams = cmp.Or(c.MaxSessions, 4096), cmp.Or(c.MaxStreams, 4096)
	switch {
	case c.MaxSessions < 0 || c.MaxSessions > highestMaxSessions || c.MaxStreams < 0 || c.MaxHeld < 0:
		return numa, fmt.Errorf("a limit is negative, or that of sessions is above %d", highestMaxSessions)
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
	var listenErr, numaErr error
	c.Listen, listenErr = parse.Address(cmp.Or(c.Listen, parse.DefaultPort))
	numa, numaErr = memory.ParseNUMA(c.NUMA)
	return numa, cmp.Or(listenErr, c.completeStorage(), c.completeCluster(), new(c.ucx()).Check(), numaErr)
}

func (c *Config) ucx() ucx.Preference {
	return ucx.Preference{Devices: c.Devices, Transports: c.UCXTransports, Workers: c.UCXWorkers, HostMemory: true}
}

// completeStorage is the part of complete for the mode and the data folder.
func (c *Config) completeStorage() (err error) {
	if c.Mode != "" {
		var root clustermap.Policy
		if err := root.SetMode(c.Mode); err != nil {
			return err
		}
		c.Mode = root.Mode()
	}
	c.files = cmp.Or(c.files, vfs.Default)
	c.durability, err = store.ParseDurability(cmp.Or(c.Durability, "replicated"))
	if err != nil {
		return err
	}
	c.ScrubRate = cmp.Or(c.ScrubRate, 8<<20)
	switch {
	case c.DataDir == "" && (c.Disk != 0 || c.Durability != "" && c.durability != store.None):
		return errors.New("a disk size or a durability needs a data folder; see --data-dir")
	case c.Disk != 0 && c.Disk < minDisk:
		return fmt.Errorf("a disk of %d bytes is under %s", c.Disk, humanize.IBytes(minDisk))
	case c.ScrubRate < 0:
		return fmt.Errorf("scrub rate %d is negative", c.ScrubRate)
	}
	return nil
}

// completeCluster is the part of complete for finding or starting a cluster.
func (c *Config) completeCluster() (err error) {
	if len(c.Join) == 0 {
		c.BootstrapExpect = cmp.Or(c.BootstrapExpect, 1)
	}
	if c.BootstrapExpect > 0 {
		c.Partitions = cmp.Or(c.Partitions, 4096)
	}
	c.Cluster, c.CopyRate = cmp.Or(c.Cluster, "default"), cmp.Or(c.CopyRate, 256<<20)
	switch {
	case !isName(c.Cluster) || !isName(c.Zone):
		return fmt.Errorf("cluster %q and zone %q must each be at most %d bytes of plain text", c.Cluster, c.Zone, maxName)
	case c.BootstrapExpect < 0 || c.BootstrapExpect > clustermap.MaxMembers:
		return fmt.Errorf("%d nodes to expect is not between 1 and %d", c.BootstrapExpect, clustermap.MaxMembers)
	case c.Replicas < 0 || c.Replicas > clustermap.MaxReplicas:
		return fmt.Errorf("%d replicas is not between 1 and %d", c.Replicas, clustermap.MaxReplicas)
	case c.Partitions < 0 || c.Partitions > clustermap.MaxPartitions:
		return fmt.Errorf("%d partitions is not between 1 and %d", c.Partitions, clustermap.MaxPartitions)
	case c.CopyRate < 0:
		return fmt.Errorf("copy rate %d is negative", c.CopyRate)
	}
	c.Transport, err = parse.Transport(c.Transport)
	if err != nil {
		return err
	}
	if len(c.Join) > 0 {
		c.Join, err = parse.Addresses(strings.Join(c.Join, ","))
		if err != nil {
			return err
		}
	}
	if c.Advertise == "" {
		return nil
	}
	c.Advertise, err = parse.Address(c.Advertise)
	if err != nil {
		return err
	}
	if host, _, _ := net.SplitHostPort(c.Advertise); len(host) > 253 || net.ParseIP(host).IsUnspecified() {
		return fmt.Errorf("nobody could reach this node at %s", c.Advertise)
	}
	return nil
}

// isName reports whether text may name a cluster or a zone.
func isName(text string) bool {
	return len(text) <= maxName && utf8.ValidString(text) && !strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) })
}

// nodeConfig completes the config, and returns it in the form that the layers take.
func (c *Config) nodeConfig() (node.Config, error) {
	numa, err := c.complete()
	if err != nil {
		return node.Config{}, err
	}
	shmUsers, err := auth.FindUsers(c.Security.ShmUsers)
	if err != nil {
		return node.Config{}, fmt.Errorf("%w to share memory with", err)
	}
	keyring, err := c.Security.keyring(len(c.Join) == 0 && c.BootstrapExpect == 1)
	return node.Config{
		Listen: c.Listen, Advertise: c.Advertise, CheckAddress: func(a *net.TCPAddr) error { return c.checkExposure(a, keyring) },
		Memory: c.Memory, MaxRegion: c.MaxRegion, MaxHeld: c.MaxHeld, NUMA: numa,
		SessionTimeout: c.SessionTimeout, MaxSessions: c.MaxSessions, MaxStreams: c.MaxStreams,
		CopyRate: c.CopyRate, ScrubRate: c.ScrubRate, Transport: c.Transport, UCX: c.ucx(),
		Keyring: keyring, ShmUsers: shmUsers, TensorStorePrefixes: c.Security.TensorStorePrefixes,
		RequireEncryption: c.Security.RequireEncryption, EmulateRDMA: c.EmulateRDMA, Pprof: c.Pprof,
		NewGateway: c.newGateway, Logger: c.Logger,
		Store: store.Config{Files: c.files, Dir: c.DataDir, Cluster: c.Cluster, Durability: c.durability, Limit: c.Disk},
		Membership: membership.Config{
			Name: c.Cluster, Zone: c.Zone, Join: c.Join, Expect: c.BootstrapExpect, Replicas: c.Replicas, Partitions: c.Partitions,
			Lease: c.Lease, Mode: c.Mode, StateDir: cmp.Or(c.StateDir, membership.DefaultStateDir()),
		},
	}, err
}
