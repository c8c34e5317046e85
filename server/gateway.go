package server

import (
	"context"
	"sync"

	"google.golang.org/grpc"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/compound"
	"github.com/remotedram/remotedram/internal/gateway/access"
	"github.com/remotedram/remotedram/internal/gateway/backing"
	"github.com/remotedram/remotedram/internal/gateway/keyvalue"
	"github.com/remotedram/remotedram/internal/gateway/tensorstore"
	"github.com/remotedram/remotedram/internal/node"
	grpcpath "github.com/remotedram/remotedram/internal/transport/grpc"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
	"github.com/remotedram/remotedram/proto/tsgrpc"
)

// gateway implements [node.Gateway] with an ordinary client of the node's cluster.
type gateway struct {
	*backing.Mover
	config *Config
	// alive ends when the node stops serving.
	alive     context.Context
	addresses string
	collector compound.Collector

	// mu guards client, which is dialled at its first use. It is held during the dial.
	mu     sync.Mutex
	client *client.Client
}

func (c *Config) newGateway(alive context.Context, addresses string) node.Gateway {
	g := &gateway{config: c, alive: alive, addresses: addresses}
	g.Mover = backing.NewMover(c.Memory, g.connect)
	return g
}

func (g *gateway) NewServer(guard *node.Guard, self node.Self, options ...grpc.ServerOption) *grpc.Server {
	// This comes after TensorStore's options, to raise their limit for the frames of the grpc path.
	options = append(options, grpc.MaxRecvMsgSize(max(grpcpath.MaxMessage, tensorstore.MaxMessage)))
	server := grpc.NewServer(append(tensorstore.ServerOptions(), options...)...)
	cluster := access.Cluster{Connect: g.connect, Callers: guard}
	tsgrpc.RegisterKvStoreServiceServer(server, tensorstore.NewService(cluster, g.config.ClockSkew))
	proto.RegisterStoreServer(server, keyvalue.NewService(cluster, self))
	return server
}

// connect returns the client, unless the node has stopped serving.
func (g *gateway) connect(ctx context.Context) (_ *client.Client, err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.alive.Err() != nil {
		return nil, kvstore.ErrUnavailable
	}
	if c := g.config; g.client == nil {
		// This client serves the fallback of others, so its own would call itself.
		g.client, err = client.Dial(ctx, g.addresses, client.WithTransport(c.Transport), client.WithHostMemory(), client.WithoutFallback(),
			client.WithIdleTimeout(node.IdleTimeout(c.SessionTimeout)),
			client.WithDevices(c.Devices...), client.WithUCXTransports(c.UCXTransports...), client.WithUCXWorkers(c.UCXWorkers))
	}
	return g.client, err
}

func (g *gateway) Put(ctx context.Context, key string, value []byte, options ...kvstore.WriteOption) (kvstore.Generation, error) {
	c, err := g.connect(ctx)
	if err != nil {
		return kvstore.Generation{}, err
	}
	return c.Put(ctx, key, value, options...)
}

func (g *gateway) Collect(keys node.HiddenKeys) {
	connect := func(ctx context.Context) (compound.Store, error) {
		c, err := g.connect(ctx)
		if err != nil {
			return nil, err
		}
		return c.Stored(), nil
	}
	g.collector.Run(g.alive, keys, connect, keys.Logger())
}

func (g *gateway) Uncommitted() (staged, retained uint64) { return g.collector.Uncommitted() }

// Close needs no lock, because the node calls it after all other calls have returned.
func (g *gateway) Close() {
	if g.client != nil {
		_ = g.client.Close() // It never fails.
	}
}
