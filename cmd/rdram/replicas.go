package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/internal/protocol/clustermap"
	"github.com/remotedram/remotedram/proto"
)

func newReplicas() *cobra.Command {
	command := &cobra.Command{
		Use:   "replicas [COUNT]",
		Short: "Show or change how many copies each key has",
		Long: "Show how many copies each key should have, or change that while all keys are served. The nodes\n" +
			"then make or drop copies in the background, and `rdram status` shows how far they are. Once the\n" +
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
		return order(ctx, conn, request, awaitMap)
	})
	return command
}

func showReplicas(ctx context.Context, conn *connection) error {
	status, err := askStatus(ctx, conn)
	if err != nil {
		return err
	}
	count := status.GetCluster().GetReplicas()
	if count == 0 {
		return errors.New("this node has not joined a cluster; see `rdram status`")
	}
	_, err = fmt.Println(count)
	return err
}
