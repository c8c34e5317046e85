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
	return conn.with(ctx, func(ctx context.Context, store *client.Client) error {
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
	m, _, err := control.FetchMap(ctx, address)
	if err != nil {
		return fmt.Errorf("the change is made, but some nodes may not follow it yet: %w", err)
	}
	bounded, cancel := context.WithTimeout(ctx, clustermap.WithClockMargin(m.Lease))
	defer cancel()
	// A node sends its map only if that is newer than the version in the request.
	newer := control.NewMapRequest(m.Cluster, response.GetMapVersion()-1)
	parallel.Each(len(m.Members), func(i int) {
		for member := m.Members[i]; !member.Down && bounded.Err() == nil; {
			answer, _ := control.Call(bounded, member.Address, proto.NodeClient.Map, newer)
			if len(answer.GetMap()) > 0 {
				return
			}
			_ = retry.Sleep(bounded, 2*time.Millisecond)
		}
	})
	return ctx.Err()
}
