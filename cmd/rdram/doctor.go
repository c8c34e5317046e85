package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/cli/doctor"
	"github.com/remotedram/remotedram/internal/transport/ucx"
)

func newDoctor() *cobra.Command {
	var memory int64
	var asJSON bool
	command := &cobra.Command{
		Use:   "doctor",
		Short: "Find what would make a node fail or run slowly, and say how to fix it",
		Long: "Check this host's limits, memory, RDMA devices, UCX and accelerators; then the cluster, and the clock of and the\n" +
			"path to each node. Run it as the user, and in the job or container, of the node or client. It exits with 1 if a check fails.",
		Example: "  rdram doctor --memory 64GiB\n  rdram doctor --addr node1",
		Args:    cobra.NoArgs,
	}
	flagOf(command, &memory, positiveSize, "memory", "size", "1GiB", "the memory of a node on this host")
	share(command.Flags())
	conn := connectionFlags(command)
	command.Flags().BoolVar(&asJSON, "json", false, "print a JSON object to a line")
	command.RunE = action(func(ctx context.Context, _ []string) error {
		host := doctor.ThisHost(uint64(memory), conn.ucx.Devices)
		cluster, err := examineCluster(ctx, conn)
		if err != nil {
			return err
		}
		findings := slices.Concat(host.Check(), host.CheckUCX(), doctor.CheckAccelerators(), cluster)
		for _, f := range findings {
			if asJSON {
				err = printJSON(os.Stdout, f)
			} else if _, err = fmt.Printf("%-4s  %-11s  %s\n", f.Level, f.Check, escapeControls(strings.ReplaceAll(f.Text, "\n", "; "))); f.Fix != "" {
				fmt.Printf("%19sfix: %s\n", "", f.Fix)
			}
		}
		if slices.ContainsFunc(findings, func(f doctor.Finding) bool { return f.Level == doctor.Failure }) {
			return errShown
		}
		return err
	})
	return command
}

func examineCluster(ctx context.Context, conn *connection) ([]doctor.Finding, error) {
	if err := conn.check(); err != nil {
		return nil, usageError{err}
	}
	// The path that always works finds the nodes, even if the chosen one is what is wrong.
	entry, found := *conn, make(chan []doctor.Finding, 1)
	entry.transport, entry.ucx = "grpc", ucx.Preference{Devices: []string{ucx.NoDevices}}
	err := entry.with(ctx, func(ctx context.Context, store *client.Client) error {
		found <- doctor.CheckCluster(ctx, store.Path().Address, conn.ucx.Devices, conn.options())
		return nil
	})
	switch {
	case err == nil:
		return <-found, nil
	case errors.As(err, new(usageError)) || ctx.Err() != nil:
		return nil, err
	case conn.addresses == defaultAddress && errors.Is(err, syscall.ECONNREFUSED):
		return []doctor.Finding{doctor.Unreachable(doctor.Warning, fmt.Errorf("no node is at %s, so only this host was checked", defaultAddress))}, nil
	default:
		return []doctor.Finding{doctor.Unreachable(doctor.Failure, err)}, nil
	}
}
