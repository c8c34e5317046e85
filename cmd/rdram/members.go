package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/proto"
)

// orderTime leaves a node room to wait for an election, or to start a quorum.
const orderTime = 2 * time.Minute

// order sends a request to the cluster, and then runs after with the address that took it.
func order(ctx context.Context, conn *connection, request *proto.AdminCommand, after func(context.Context, string, *proto.AdminResponse) error) error {
	return conn.with(ctx, func(ctx context.Context, store *client.Client) error {
		bounded, cancel := context.WithTimeout(ctx, orderTime)
		defer cancel()
		response, err := control.Call(bounded, store.Path().Address, proto.NodeClient.Admin, request)
		if err != nil {
			return err
		}
		return after(ctx, store.Path().Address, response)
	})
}

// checkNode refuses a name that is neither an address nor an incarnation.
func checkNode(name string) error {
	// An incarnation passes for a host's name, unless it is all digits.
	if _, err := parse.Address(name); err != nil && len(name) != 16 {
		return usageError{err}
	}
	return nil
}

func newDrain() *cobra.Command {
	var cancel, noWait bool
	command := &cobra.Command{
		Use:   "drain NODE",
		Short: "Move a node's keys to the other nodes",
		Long: "Move a node's keys to the other nodes, while all are served, and wait until it holds none.\n" +
			"It stays a member, with nothing, until it is removed or stopped. NODE is an address or an incarnation.",
		Example: "  rdram drain node3 && rdram remove node3",
		Args:    cobra.ExactArgs(1),
	}
	conn := connectionFlags(command)
	command.Flags().BoolVar(&cancel, "cancel", false, "let the node hold keys again")
	command.Flags().BoolVar(&noWait, "no-wait", false, "return once the drain has begun")
	command.RunE = action(func(ctx context.Context, args []string) error {
		if err := checkNode(args[0]); err != nil {
			return err
		}
		request := &proto.AdminCommand{Action: proto.AdminCommand_ACTION_DRAIN, Node: args[0]}
		if cancel {
			request.Action = proto.AdminCommand_ACTION_CANCEL_DRAIN
		}
		return order(ctx, conn, request, func(ctx context.Context, address string, response *proto.AdminResponse) error {
			if cancel || noWait {
				return nil
			}
			return awaitDrained(ctx, address, response.GetIncarnation())
		})
	})
	return command
}

func awaitDrained(ctx context.Context, address, incarnation string) error {
	var shown time.Time
	for begun := false; ; time.Sleep(100 * time.Millisecond) {
		status, err := control.Status(ctx, address)
		if err != nil {
			return fmt.Errorf("the drain goes on, but: %w", cmp.Or(ctx.Err(), err))
		} else if status.GetCluster().GetHealth() == "no quorum" {
			return errors.New("the drain has stopped, since the cluster has no quorum")
		}
		i := slices.IndexFunc(status.GetNodes(), func(node *proto.NodeStatus) bool { return node.GetIncarnation() == incarnation })
		if i < 0 {
			return errors.New("the node has left the cluster")
		}
		node := status.GetNodes()[i]
		switch state := node.GetState(); {
		case state == "drained":
			_, err := fmt.Printf("%s is drained\n", quote(node.GetAddress()))
			return err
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
	}
}

func newRemove() *cobra.Command {
	command := &cobra.Command{
		Use:   "remove NODE",
		Short: "Take a drained, stopped or dead node out of the cluster",
		Long: "Take a drained, stopped or dead node out of the cluster. If it is running, it then stops. This\n" +
			"never loses a key: a node that may have the last copy of one is refused. NODE is an address or an incarnation.",
		Args: cobra.ExactArgs(1),
	}
	conn := connectionFlags(command)
	command.RunE = action(func(ctx context.Context, args []string) error {
		if err := checkNode(args[0]); err != nil {
			return err
		}
		request := &proto.AdminCommand{Action: proto.AdminCommand_ACTION_REMOVE, Node: args[0]}
		return order(ctx, conn, request, func(context.Context, string, *proto.AdminResponse) error { return nil })
	})
	return command
}
