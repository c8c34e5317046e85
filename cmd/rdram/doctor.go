package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/cli/doctor"
)

// newDoctor returns `rdram doctor`. Package doctor has the checks. --memory has the same short name as the flag of serve,
// so with the same settings the host is checked for the node that would really run on it.
func newDoctor() *cobra.Command {
	var memory int64
	command := &cobra.Command{
		Use:   "doctor",
		Short: "Find what would make a node fail or run slowly, and say how to fix it",
		Long: "Check this host's limits, memory, RDMA devices, UCX and accelerators; then the cluster, and each\n" +
			"node's clock and the path to it. Run it as the same user, and in the same job or container, as the node\n" +
			"or client that you want to check. It exits with 1 if a check fails.\n\n" +
			"With --fabric it tests the network to the node at --addr instead of checking every node. Within a minute it\n" +
			"measures gets and puts, compares them with the link's rate, and interrupts some. It writes only keys of its\n" +
			"own, under " + doctor.KeyPrefix + ", and removes them. Paste its output into a bug report.",
		Example: "  rdram doctor --memory 64GiB\n  rdram doctor --addr node1\n  rdram doctor --fabric --addr node1",
		Args:    cobra.NoArgs,
	}
	flagOf(command, &memory, positiveSize, "memory", "size", "1GiB", "check for a node with this much memory on this host")
	markShared(command.Flags())
	conn := connectionFlags(command)
	asJSON := command.Flags().Bool("json", false, "print one JSON object per line")
	fabric := command.Flags().Bool("fabric", false, "run gets, puts and faults between this host and the node at --addr")
	var job doctor.VictimJob
	command.Flags().TextVar(&job, victimFlag, job, "the process that --fabric starts and kills")
	_ = command.Flags().MarkHidden(victimFlag) // the flag exists
	command.RunE = action(func(ctx context.Context, _ []string) error {
		if job.Key != "" {
			return runVictim(ctx, conn, job)
		}
		host := doctor.ThisHost(uint64(memory), conn.ucx.Devices)
		cluster, err := examineCluster(ctx, conn, *fabric)
		if err != nil {
			return err
		}
		findings := slices.Concat(host.Check(), host.CheckUCX(), doctor.CheckAccelerators(), cluster)
		for _, f := range findings {
			if *asJSON {
				err = printJSON(os.Stdout, f)
				continue
			}
			text := fmt.Sprintf("%-4s  %-11s  %s\n", f.Level, f.Check, strings.ReplaceAll(f.Text, "\n", "; "))
			if f.Fix != "" {
				text += fmt.Sprintf("%19sfix: %s\n", "", f.Fix)
			}
			err = printf("%s", text)
		}
		if slices.ContainsFunc(findings, func(f doctor.Finding) bool { return f.Level == doctor.Failure }) {
			return errShown
		}
		return err
	})
	return command
}

// victimFlag makes `rdram doctor` the client that the test of the fabric kills.
const victimFlag = "victim"

// victimCommand returns this program with the user's own flags, so that it connects as this process does.
func victimCommand(ctx context.Context, job doctor.VictimJob) *exec.Cmd {
	text, _ := job.MarshalText() // it never fails
	return exec.CommandContext(ctx, "/proc/self/exe", append(slices.Clone(os.Args[1:]), "--"+victimFlag, string(text))...)
}

func runVictim(ctx context.Context, conn *connection, job doctor.VictimJob) error {
	conn.addresses, conn.transport = job.Address, job.Transport
	return conn.with(ctx, func(ctx context.Context, store *client.Client) error { return job.Run(ctx, store, os.Stdout) })
}

// examineCluster runs the checks of the cluster, or else the test of the fabric. A cluster that cannot be reached is a
// finding, not an error. It is only a warning if nothing listens at the default address and the user may want to check just
// this host.
func examineCluster(ctx context.Context, conn *connection, fabric bool) ([]doctor.Finding, error) {
	// Check the flags here, because the connection below replaces some of them.
	if err := conn.check(); err != nil {
		return nil, usageError{err}
	}
	// Find the nodes over gRPC, which always works, since the user's choice of transport may be what is wrong.
	found := make(chan []doctor.Finding, 1)
	err := conn.viaGRPC().with(ctx, func(ctx context.Context, store *client.Client) error {
		if address := store.Path().Address; fabric {
			found <- doctor.Fabric{Address: address, Devices: conn.ucx.Devices, Options: conn.options(), Victim: victimCommand}.Check(ctx)
		} else {
			found <- doctor.CheckCluster(ctx, address, conn.ucx.Devices, conn.options())
		}
		return nil
	})
	switch {
	case err == nil:
		return <-found, nil
	case errors.As(err, new(usageError)) || ctx.Err() != nil:
		return nil, err
	case !fabric && conn.addresses == defaultAddress && errors.Is(err, syscall.ECONNREFUSED):
		return []doctor.Finding{doctor.Unreachable(doctor.Warning, fmt.Errorf("no node is at %s, so only this host was checked", defaultAddress))}, nil
	default:
		return []doctor.Finding{doctor.Unreachable(doctor.Failure, err)}, nil
	}
}
