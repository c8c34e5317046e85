// Package server runs a remotedram node inside any Go program.
//
// The package has a node's options, their defaults and their checks. It wires the internal layers together, and
// has no other logic.
package server

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"google.golang.org/grpc"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/gateway/tensorstore"
	"github.com/remotedram/remotedram/internal/node"
	grpcpath "github.com/remotedram/remotedram/internal/transport/grpc"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto/tsgrpc"
)

// Node is a running node.
type Node struct {
	config Config
	node   *node.Node

	// mu guards the node's client of its own cluster, which is dialled at its first use.
	mu     sync.Mutex
	client *client.Client
}

// Start gets a node's memory and returns once it takes clients. A node that is alone serves by then. One of several
// goes on looking for the others, and clients wait for that. ctx bounds only the start.
func Start(ctx context.Context, config Config) (*Node, error) {
	inner, err := config.nodeConfig()
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrConfig, err)
	}
	n := &Node{config: config}
	n.node, err = node.Open(ctx, inner)
	if err != nil {
		return nil, err
	}
	err = n.node.Run(ctx, node.Gateway{
		ServerOptions: append(tensorstore.ServerOptions(), grpc.MaxRecvMsgSize(max(grpcpath.MaxMessage, tensorstore.MaxMessage))),
		Register: func(services grpc.ServiceRegistrar, guard *node.Guard) {
			tsgrpc.RegisterKvStoreServiceServer(services, tensorstore.NewService(n.ownClient, guard, config.ClockSkew))
		},
		Put: n.put,
	})
	if err != nil {
		return nil, errors.Join(err, n.Close())
	}
	return n, nil
}

// ownClient returns the node's client of its own cluster, for work on keys that other nodes may have.
func (n *Node) ownClient(ctx context.Context) (_ *client.Client, err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	addresses, running := n.node.OwnAddresses()
	if !running {
		return nil, kvstore.ErrUnavailable
	}
	if c := &n.config; n.client == nil {
		n.client, err = client.Dial(ctx, addresses, client.WithTransport(c.Transport), client.WithHostMemory(),
			client.WithDevices(c.Devices...), client.WithUCXTransports(c.UCXTransports...), client.WithUCXWorkers(c.UCXWorkers))
	}
	return n.client, err
}

func (n *Node) put(ctx context.Context, key string, value []byte, options ...kvstore.WriteOption) (kvstore.Generation, error) {
	c, err := n.ownClient(ctx)
	if err != nil {
		return kvstore.Generation{}, err
	}
	return c.Put(ctx, key, value, options...)
}

// Addr returns the address to give to clients, as HOST:PORT.
func (n *Node) Addr() string { return n.node.Addr() }

// Leave hands the node's partitions to the other nodes, while it goes on serving, and takes it out of the cluster.
// If no other node is staying, or there is no quorum, it does nothing. Close the node afterwards.
func (n *Node) Leave(ctx context.Context) error { return n.node.Leave(ctx) }

// Removed is closed once the node is no longer part of its cluster, and so of no more use.
func (n *Node) Removed() <-chan struct{} { return n.node.Removed() }

// Failed is closed if the node's disk fails for good. The node has then stopped serving, and Close says why.
func (n *Node) Failed() <-chan struct{} { return n.node.Failed() }

// Reload reads the files of tokens and certificates again. It ends the sessions and calls of tokens that are gone
// or changed. After an error the node goes on with what it had.
func (n *Node) Reload() error { return n.node.Reload() }

// Close ends all sessions, saves every key to the data folder if there is one, and frees the memory. Unless the node
// has left, its cluster takes that for a crash. Close may be repeated.
func (n *Node) Close() error {
	err := n.node.Close()
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.client != nil {
		_ = n.client.Close() // it never fails
	}
	return err
}
