package node

import (
	"context"
	"log/slog"
	"net"
	"time"

	"google.golang.org/grpc"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/base/memory"
	"github.com/remotedram/remotedram/internal/membership"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/internal/transport/ucx"
	"github.com/remotedram/remotedram/kvstore"
)

// Config describes a node. It has no defaults and is not checked: package server does both, and documents the
// fields that users set.
type Config struct {
	Listen, Advertise string
	// CheckAddress may refuse the address that Listen has turned out to mean.
	CheckAddress func(*net.TCPAddr) error

	Memory, MaxRegion, MaxHeld int64
	NUMA                       memory.NUMAPolicy
	SessionTimeout             time.Duration
	MaxSessions, MaxStreams    int
	CopyRate, ScrubRate        int64
	// Transport and UCX choose the paths to other nodes. UCX also says what the node offers.
	Transport string
	UCX       ucx.Preference

	Keyring                               *auth.Keyring
	ShmUsers                              auth.Users
	TensorStorePrefixes                   []string
	RequireEncryption, EmulateRDMA, Pprof bool

	// Store and Membership have the user's settings of those layers. The node fills in the rest. Without a
	// Store.Dir there is no data folder.
	Store      store.Config
	Membership membership.Config

	Logger *slog.Logger
}

// Gateway is the work that a node does as a client of its own cluster. That is built on package client, which lies
// above this one, so package server supplies it.
type Gateway struct {
	// ServerOptions are what the services of Register need of the node's gRPC server.
	ServerOptions []grpc.ServerOption
	// Register adds the service for stock TensorStore. The guard knows who makes each call.
	Register func(grpc.ServiceRegistrar, *Guard)
	// Put stores a value on whichever node is its key's primary.
	Put func(ctx context.Context, key string, value []byte, options ...kvstore.WriteOption) (kvstore.Generation, error)
}

// Limits of a node.
const (
	// MostSessions is the highest limit of sessions that a user may set.
	MostSessions = 1 << 16
	// spareConnections is room beside the clients' sessions for other nodes, for status and for handshakes.
	spareConnections = 4096
	// maxNodeSessions is for each worker of each node of the largest cluster, and of its own client.
	maxNodeSessions = 2 * ucx.MaxWorkers * clustermap.MaxMembers
	maxHeaders      = 16 << 10
	// maxHolds bounds one session's reservations, views, streams and pinned reads.
	maxHolds = 1 << 16
	// A node refuses to lend more of its memory in place while 1/quarantineShare of it is quarantined.
	quarantineShare = 2
)
