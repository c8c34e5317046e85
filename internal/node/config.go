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
	"github.com/remotedram/remotedram/internal/store"
	"github.com/remotedram/remotedram/internal/transport/ucx"
	"github.com/remotedram/remotedram/kvstore"
)

// Config describes a node. It has no defaults and is not checked: package server does both, and documents the fields that
// users set.
type Config struct {
	Listen, Advertise string
	// CheckAddress may refuse the address that Listen has resolved to.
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

	// Store and Membership have the user's settings for those layers, and the node fills in the rest. Without a Store.Dir
	// there is no data folder.
	Store      store.Config
	Membership membership.Config

	// NewGateway returns the node's gateway. alive ends when the node stops serving, and addresses is what a client dials to
	// reach the node.
	NewGateway func(alive context.Context, addresses string) Gateway
	Logger     *slog.Logger
}

// Gateway does the work for which a node is a client of its own cluster. That work is built on package client and those in
// internal/gateway, which this one does not import, so package server supplies it.
type Gateway interface {
	Buckets
	// NewServer returns a gRPC server with these options that has the stable service and the one for stock TensorStore. They
	// learn from the guard who makes each call.
	NewServer(guard *Guard, self Self, options ...grpc.ServerOption) *grpc.Server
	// Put stores a value on whichever node is its key's primary.
	Put(ctx context.Context, key string, value []byte, options ...kvstore.WriteOption) (kvstore.Generation, error)
	// Collect deletes the garbage among the node's hidden keys, again and again, until the node stops serving.
	Collect(HiddenKeys)
	// Uncommitted returns the bytes that Collect has last spared for writers, and for readers.
	Uncommitted() (staged, retained uint64)
	// Close is called once no other call is under way.
	Close()
}
