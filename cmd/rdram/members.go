package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/internal/base/retry"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto"
)

// This file has the admin commands that change a cluster's nodes and its number of replicas.

// oneNode checks that the arguments are one node, named by its address or by its incarnation.
var oneNode = cobra.MatchAll(cobra.ExactArgs(1), func(_ *cobra.Command, args []string) error {
	// An incarnation has 16 hex digits. It parses as a host name, unless it happens to have no letter.
	if _, err := parse.Address(args[0]); err != nil && len(args[0]) != 16 {
		return err
	}
	return nil
})

// newDrain returns `rdram drain`. The cluster does the draining, and the command only starts it and watches. It follows
// the node by the incarnation in the response, whichever way the user named it.
func newDrain() *cobra.Command {
	command := &cobra.Command{
		Use:   "drain NODE",
		Short: "Move a node's keys to the other nodes",
		Long: "Move a node's keys to the other nodes, and wait until it has none. All keys are served meanwhile.\n" +
			"It stays an empty member until it is removed or stopped. NODE is an address or an incarnation.",
		Example: "  rdram drain node3 && rdram remove node3",
		Args:    oneNode,
	}
	conn := connectionFlags(command)
	cancel := command.Flags().Bool("cancel", false, "stop draining, and let the node take keys again")
	noWait := command.Flags().Bool("no-wait", false, "return once the drain has begun")
	command.RunE = action(func(ctx context.Context, args []string) error {
		request := &proto.AdminCommand{Action: proto.AdminCommand_ACTION_DRAIN, Node: args[0]}
		if *cancel {
			request.Action = proto.AdminCommand_ACTION_CANCEL_DRAIN
		}
		return sendAdmin(ctx, conn, request, func(ctx context.Context, address string, response *proto.AdminResponse) error {
			if *cancel || *noWait {
				return nil
			}
			return awaitDrained(ctx, address, response.GetIncarnation())
		})
	})
	return command
}

// awaitDrained polls the status until the node with this incarnation is drained, and prints progress every two
// seconds. It fails if the drain cannot finish. Interrupting it does not stop the drain.
func awaitDrained(ctx context.Context, address, incarnation string) error {
	var shown time.Time
	// The status may lag behind the command, so "up" means that the drain was cancelled only once it has begun.
	for begun := false; ; {
		status, err := control.Status(ctx, address)
		if err != nil {
			return fmt.Errorf("the drain goes on, but: %w", cmp.Or(ctx.Err(), err))
		}
		if status.GetCluster().GetHealth() == "no quorum" {
			return errors.New("the drain has stopped, since the cluster has no quorum")
		}
		i := slices.IndexFunc(status.GetNodes(), func(node *proto.NodeStatus) bool { return node.GetIncarnation() == incarnation })
		if i < 0 {
			return errors.New("the node has left the cluster")
		}
		node := status.GetNodes()[i]
		switch state := node.GetState(); {
		case state == "drained":
			return printf("%s is drained\n", quote(node.GetAddress()))
		case state == "down", state == "stopped", state == "up" && begun:
			return fmt.Errorf("the drain has ended, since %s is %s", node.GetAddress(), state)
		case state == "draining":
			begun = true
		}
		if time.Since(shown) > 2*time.Second {
			shown = time.Now()
			fmt.Printf("%s has %d partitions left\n", quote(node.GetAddress()), node.GetPartitions())
			for _, problem := range status.GetCluster().GetProblems() {
				fmt.Println(" ", escapeControls(problem))
			}
		}
		_ = retry.Sleep(ctx, pollInterval)
	}
}

// newRemove returns `rdram remove`. The leader decides whether the removal could lose a key, so nothing is checked here.
func newRemove() *cobra.Command {
	command := &cobra.Command{
		Use:   "remove NODE",
		Short: "Take a drained, stopped or dead node out of the cluster",
		Long: "Take a drained, stopped or dead node out of the cluster. If it is running, it then stops. This\n" +
			"never loses a key: a node that may have the last copy of a key is refused. NODE is an address or an incarnation.",
		Args: oneNode,
	}
	conn := connectionFlags(command)
	command.RunE = action(func(ctx context.Context, args []string) error {
		request := &proto.AdminCommand{Action: proto.AdminCommand_ACTION_REMOVE, Node: args[0]}
		return sendAdmin(ctx, conn, request, func(context.Context, string, *proto.AdminResponse) error { return nil })
	})
	return command
}

// newReplicas returns `rdram replicas`. With a count, it waits until every node has the new map, but not for the copying
// that follows.
func newReplicas() *cobra.Command {
	command := &cobra.Command{
		Use:   "replicas [COUNT]",
		Short: "Show or change how many copies each key has",
		Long: "Show how many copies each key should have, or change that while all keys are served. The nodes\n" +
			"then make or drop copies in the background, and `rdram status` shows their progress. Once the\n" +
			"number has been set, it no longer follows the size of the cluster.",
		Example: "  rdram replicas\n  rdram replicas 3",
		Args:    cobra.MaximumNArgs(1),
	}
	conn := connectionFlags(command)
	command.RunE = action(func(ctx context.Context, args []string) error {
		if len(args) == 0 {
			return showReplicas(ctx, conn)
		}
		count, err := positiveCount(args[0])
		if err != nil || count > clustermap.MaxReplicas {
			return usageError{fmt.Errorf("the number of replicas must be between 1 and %d, not %.100q", clustermap.MaxReplicas, args[0])}
		}
		request := &proto.AdminCommand{Action: proto.AdminCommand_ACTION_SET_REPLICAS, Replicas: uint32(count)}
		return sendAdmin(ctx, conn, request, awaitMap)
	})
	return command
}

// showReplicas prints the number alone, for scripts. A node that is in no cluster reports 0.
func showReplicas(ctx context.Context, conn *connection) error {
	status, err := askStatus(ctx, conn)
	if err != nil {
		return err
	}
	count := status.GetCluster().GetReplicas()
	if count == 0 {
		return control.ErrNotJoined
	}
	return printf("%v\n", count)
}
