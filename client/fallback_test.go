package client_test

import (
	"context"
	"errors"
	"net"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/internal/protocol/stable"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
	"github.com/remotedram/remotedram/server"
)

// The tests in this file use stand-ins for nodes of another release. Those in tests/upgrade use real ones.

// refusingNode shares no version of the protocol with any client.
type refusingNode struct{ proto.UnimplementedNodeServer }

func (refusingNode) Map(context.Context, *proto.MapRequest) (*proto.MapResponse, error) {
	return nil, status.Error(codes.OutOfRange, "upgrade the client")
}

// strayStore is the stable service of a node that no cluster has accepted.
type strayStore struct{ proto.UnimplementedStoreServer }

func (strayStore) Nodes(context.Context, *proto.NodesRequest) (*proto.NodesResponse, error) {
	return new(proto.NodesResponse), nil
}

// serveOutOfRange starts a refusingNode with a stable service, and returns its address.
func serveOutOfRange(t *testing.T, store proto.StoreServer) string {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	s := grpc.NewServer()
	proto.RegisterNodeServer(s, refusingNode{})
	proto.RegisterStoreServer(s, store)
	go func() { _ = s.Serve(listener) }() // It ends with Stop.
	t.Cleanup(s.Stop)
	return listener.Addr().String()
}

func TestDialPassesOverSeedsThatTheClusterHasRefused(t *testing.T) {
	var seeds []string
	for range 8 {
		seeds = append(seeds, serveOutOfRange(t, strayStore{}))
	}
	node := testutil.TCP.Start(t, server.Config{Memory: 8 << 20})
	seeds = append(seeds, node.Addr())
	for range 5 {
		c := testutil.TCP.Dial(t, strings.Join(seeds, ","))
		put(t, c, "k", 1, 100)
	}
}

func TestASeedThatTheClusterHasRefusedIsNoReasonToFallBack(t *testing.T) {
	node := testutil.TCP.Start(t, server.Config{Memory: 8 << 20})
	c := testutil.TCP.Dial(t, node.Addr()+","+serveOutOfRange(t, strayStore{}), client.WithoutFallback())
	must(t, node.Close())
	<-c.RefreshMap()

	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	_, err := c.Stat(ctx, "k")
	if errors.Is(err, compat.ErrMismatch) || c.Path().Name != "tcp" {
		t.Errorf("during an outage the path is %v, and a call gives %v", c.Path(), err)
	}
}

// restartingStore cuts each wait off after a while, as a node does that is restarted. It answers the first that comes after its deadline.
type restartingStore struct {
	proto.UnimplementedStoreServer
	deadline time.Time
}

func (restartingStore) Nodes(context.Context, *proto.NodesRequest) (*proto.NodesResponse, error) {
	return &proto.NodesResponse{Cluster: 1, Leased: true}, nil
}

func (restartingStore) Get(*proto.GetRequest, proto.Store_GetServer) error {
	return stable.EncodeError(kvstore.ErrNotFound, kvstore.Info{})
}

func (s restartingStore) Wait(context.Context, *proto.WaitRequest) (*proto.Info, error) {
	if time.Now().After(s.deadline) {
		return new(proto.Info), nil
	}
	time.Sleep(2 * time.Second)
	return nil, status.Error(codes.Unavailable, "the connection is closed")
}

func TestAWaitOnTheFallbackLastsThroughAQuickRollingRestart(t *testing.T) {
	// The restarts go on for longer than a call waits for a node.
	address := serveOutOfRange(t, restartingStore{deadline: time.Now().Add(14 * time.Second)})
	c := testutil.GRPC.Dial(t, address)
	_, err := c.Wait(t.Context(), "k", kvstore.Generation{})
	must(t, err)
}
