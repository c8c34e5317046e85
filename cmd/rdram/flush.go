package main

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/kvstore"
)

func newFlush() *cobra.Command {
	command := &cobra.Command{
		Use:   "flush",
		Short: "Wait until the data folders have every write so far",
		Long: "Wait until the data folders have synced every write so far, so that it outlasts a power cut.\n" +
			"That does nothing on a node that has none, or whose durability is none. It fails while any key\n" +
			"is lost, until that key is written again or `rdram accept-loss` gives it up.",
		Args: cobra.NoArgs,
	}
	conn := connectionFlags(command)
	command.RunE = action(func(ctx context.Context, _ []string) error { return conn.with(ctx, flush) })
	return command
}

// flush answers for the writes of all clients. The client's own Flush knows only
// whether its own writes were lost, and this process has made none.
func flush(ctx context.Context, store *client.Client) error {
	if err := store.Flush(ctx); err != nil {
		return err
	}
	status, err := control.Status(ctx, store.Path().Address)
	if err != nil {
		return fmt.Errorf("flushed, but cannot tell whether keys are lost: %w", err)
	}
	count := status.GetCluster().GetLostKeys()
	if count == 0 {
		return nil
	}
	what := fmt.Sprintf("%d keys have lost their latest values", count)
	if names := lostKeyNames(status); len(names) > 0 {
		what += ": " + someKeys(names, count)
	}
	return fmt.Errorf("%w: %s; write them again, or run `rdram accept-loss`", kvstore.ErrDataLost, what)
}
