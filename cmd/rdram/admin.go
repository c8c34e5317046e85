package main

import (
	"context"
	"fmt"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto"
)

// This file has what all admin commands share. An admin command is a request to change the cluster map, which any node
// passes on to the leader. The leader answers once the change is committed, but the nodes act on it later, as the new
// map reaches them. So most commands go on to wait for the effect, which lets a script rely on it in its next line.
// members.go, policy.go and loss.go have the commands.

// adminTimeout bounds one admin command. It leaves the node time to wait for an election, or to force a new quorum.
const adminTimeout = 2 * time.Minute

// sendAdmin sends an admin command to the cluster through any node. If the command is accepted, it calls after with
// that node's address and the response, usually to wait for the command's effect. adminTimeout does not cover after.
func sendAdmin(ctx context.Context, conn *connection, request *proto.AdminCommand, after func(context.Context, string, *proto.AdminResponse) error) error {
	return conn.withAnyPath(ctx, func(ctx context.Context, store *client.Client) error {
		bounded, cancel := context.WithTimeout(ctx, adminTimeout)
		defer cancel()
		response, err := control.Call(bounded, store.Path().Address, proto.NodeClient.Admin, request)
		if err != nil {
			return err
		}
		return after(ctx, store.Path().Address, response)
	})
}

// awaitMap waits until every live member has the version of the map that an admin command produced, so that the next
// command of a script sees the change on any node. It waits for one lease at most: by then a member that still lacks
// the map has lost its lease, and serves nothing.
func awaitMap(ctx context.Context, address string, response *proto.AdminResponse) error {
	status, err := control.Status(ctx, address)
	if err != nil {
		return fmt.Errorf("the change is made, but some nodes may not follow it yet: %w", err)
	}
	bounded, cancel := context.WithTimeout(ctx, leaseWait(status.GetCluster()))
	defer cancel()
	parallel.Each(len(status.GetNodes()), func(i int) {
		node := status.GetNodes()[i]
		isDown := node.GetState() == "down" || node.GetState() == "stopped"
		for version := node.GetMapVersion(); !isDown && version < response.GetMapVersion() && bounded.Err() == nil; {
			_ = retry.Sleep(bounded, 2*time.Millisecond)
			answer, _ := control.Call(bounded, node.GetAddress(), proto.NodeClient.Status, &proto.StatusRequest{Alone: true})
			if len(answer.GetNodes()) > 0 {
				version = answer.GetNodes()[0].GetMapVersion()
			}
		}
	})
	return ctx.Err()
}

// leaseWait returns how long it takes until every lease that runs now has ended.
func leaseWait(cluster *proto.ClusterStatus) time.Duration {
	return clustermap.WithClockMargin(time.Duration(cluster.GetLeaseNanos()))
}

// clusterStatus returns the status of the cluster that a client is connected to. Unlike the map, it is there in every release.
func clusterStatus(ctx context.Context, store *client.Client) (*proto.ClusterStatus, error) {
	status, err := control.Status(ctx, store.Path().Address)
	if err == nil && status.GetCluster().GetMapVersion() == 0 {
		return nil, control.ErrNotJoined
	}
	return status.GetCluster(), err
}
