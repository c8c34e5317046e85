package main

import (
	"context"
	"fmt"
	"math"
	"os"
	"runtime"

	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/internal/base/version"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/internal/transport/ucx"
	"github.com/remotedram/remotedram/proto"
)

// This file has the commands that show the versions of this program, and of a cluster's protocol.

// releaseJSON is the output of `rdram version --json`. Scripts depend on these names.
type releaseJSON struct {
	Version     string         `json:"version"`
	ProtocolMin compat.Version `json:"protocol_min"`
	ProtocolMax compat.Version `json:"protocol_max"`
	// UCX is empty in a build without it.
	UCX string `json:"ucx"`
	Go  string `json:"go"`
}

func newVersion() *cobra.Command {
	command := &cobra.Command{
		Use:   "version",
		Short: "Print the versions of rdram, its protocol and UCX",
		Args:  cobra.NoArgs,
	}
	asJSON := command.Flags().Bool("json", false, "print JSON")
	command.RunE = action(func(context.Context, []string) error {
		v := releaseJSON{Version: version.String(), ProtocolMin: compat.Min, ProtocolMax: compat.Max, Go: runtime.Version()}
		library := "without UCX"
		if ucx.Built {
			v.UCX = ucx.Version()
			library = "UCX " + v.UCX
		}
		if *asJSON {
			return printJSON(os.Stdout, v)
		}
		return printf("rdram %s (%s, %s, %v)\n", v.Version, library, v.Go, compat.Own())
	})
	return command
}

// newProtocol returns `rdram protocol`. With an argument, it waits until every node has the new map.
func newProtocol() *cobra.Command {
	command := &cobra.Command{
		Use:   "protocol [VERSION|auto]",
		Short: "Show or choose the version of the protocol that the cluster uses",
		Long: "Show the version of the protocol that the cluster uses. It rises by itself once every node has been\n" +
			"upgraded, and nodes of the earlier release can then no longer join. To go back to that release, or to\n" +
			"keep the way back open, name a version that it speaks. The cluster keeps that one until you name auto.",
		Example: fmt.Sprintf("  rdram protocol\n  rdram protocol %d\n  rdram protocol auto", compat.Min),
		Args:    cobra.MaximumNArgs(1),
	}
	conn := connectionFlags(command)
	command.RunE = action(func(ctx context.Context, args []string) error {
		if len(args) == 0 {
			return showProtocol(ctx, conn)
		}
		request := &proto.AdminCommand{Action: proto.AdminCommand_ACTION_SET_PROTOCOL}
		if args[0] != "auto" {
			number, err := positiveCount(args[0])
			if err != nil || number > math.MaxInt32 {
				return usageError{fmt.Errorf("the version must be a number such as %d, or auto, not %.100q", compat.Min, args[0])}
			}
			request.Protocol = uint32(number)
		}
		return sendAdmin(ctx, conn, request, awaitMap)
	})
	return command
}

// showProtocol prints the number alone, for scripts.
func showProtocol(ctx context.Context, conn *connection) error {
	status, err := askStatus(ctx, conn)
	if err != nil {
		return err
	}
	active := status.GetCluster().GetProtocol()
	if active == 0 {
		return control.ErrNotJoined
	}
	return printf("%d\n", active)
}
