// Command rdram runs a remotedram node, reads and writes keys, and administers a cluster. docs/cli.md is its manual.
//
// Each subcommand has a constructor, such as newGet, that returns a cobra command with its flags; newRoot lists them
// all. Before a command runs, applySettings fills the flags that the command line left out from the environment and the
// config file. A command that talks to a cluster gets its shared flags from connectionFlags, and does its work inside
// connection.with, which dials and closes the client. To add a command, copy newWait and list it in newRoot.
//
// All commands keep to these rules:
//
//   - The exit code is 0 for success, 1 for a failure, 2 for wrong usage and 3 for a key that is not found. The
//     function run derives it from the error.
//   - Keys, values and text from nodes may contain anything, so they reach a terminal only through the escaping in
//     output.go.
//   - A local file is replaced only once its new content is complete (see replaceFile).
//
// The files, by job:
//
//   - Command line: main.go, flags.go, settings.go and url.go. connect.go turns the flags into a client.
//   - Keys: read.go, write.go, backup*.go, versions*.go and cp.go. They move bytes with transfer.go and file.go.
//   - Administration: admin.go sends the commands of members.go, policy.go and loss.go. status.go and status_text.go
//     show the result.
//   - Servers: serve.go runs a node, proxy.go serves stock TensorStore, and secrets.go makes their credentials.
//   - Diagnosis: doctor.go, bench.go, demo.go and demo_cluster.go.
//
// Work that needs nothing of cobra is in the packages under internal/cli.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/internal/base/version"
	_ "github.com/remotedram/remotedram/internal/transport/ucx/nohooks" // for a quick start
	"github.com/remotedram/remotedram/kvstore"
)

const (
	exitFailed   = 1
	exitUsage    = 2
	exitNotFound = 3
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// A second signal ends the process at once.
	context.AfterFunc(ctx, stop)
	os.Exit(run(ctx))
}

// run executes the command line, prints any error, and returns the exit code.
func run(ctx context.Context) int {
	command, err := newRoot().ExecuteContextC(ctx)
	if err == nil {
		return 0
	}
	if errors.Is(err, errShown) {
		return exitFailed
	}
	if ctx.Err() != nil && errors.Is(err, context.Canceled) && !errors.Is(err, kvstore.ErrOutcomeUnknown) {
		// A write whose outcome is unknown keeps its own error, because the user must know that it may have applied.
		err = failure{errors.New("interrupted")}
	}
	printError(err)
	switch {
	// An error that is not a failure came from cobra or applySettings, before the command's work began.
	case !errors.As(err, new(failure)) || errors.As(err, new(usageError)):
		fmt.Fprintf(os.Stderr, "Run '%s --help' for usage.\n", command.CommandPath())
		return exitUsage
	case errors.Is(err, kvstore.ErrNotFound):
		return exitNotFound
	default:
		return exitFailed
	}
}

// errShown makes a command exit with 1 and print nothing more, because its output has explained the failure.
var errShown = errors.New("see the output")

// failure marks an error that came from a command's work. Any other error is about the command line or the settings,
// and counts as wrong usage.
type failure struct{ error }

func (f failure) Unwrap() error { return f.error }

// usageError marks a mistake in the command line that cobra cannot detect, so that it counts as wrong usage although a
// command's work returned it.
type usageError struct{ error }

// action adapts a command's work to cobra's RunE, and marks its errors as failures.
func action(work func(ctx context.Context, args []string) error) func(*cobra.Command, []string) error {
	return func(command *cobra.Command, args []string) error {
		if err := work(command.Context(), args); err != nil {
			return failure{err}
		}
		return nil
	}
}

// newRoot returns the tree of all commands. cobra prints no errors itself, because run must escape them first.
func newRoot() *cobra.Command {
	root := &cobra.Command{
		Use:   "rdram",
		Short: "A key-value store in remote DRAM",
		Long: "A key-value store in remote DRAM, read and written by RDMA or shared memory.\n\n" +
			"Any flag can also be set in the --config file, or by the variable RDRAM_COMMAND_FLAG. The flags of serve and\n" +
			"the connection flags have short names too, such as RDRAM_MEMORY and RDRAM_ADDR. There is no flag for a\n" +
			"token: use RDRAM_TOKEN or --token-file.\n\n" +
			"Exit codes: 0 done, 1 failed, 2 wrong usage, 3 key not found.",
		Version:           version.String(),
		SilenceErrors:     true,
		SilenceUsage:      true,
		PersistentPreRunE: func(command *cobra.Command, _ []string) error { return applySettings(command) },
	}
	root.PersistentFlags().String("config", os.Getenv("RDRAM_CONFIG"), "a YAML file with values for flags (RDRAM_CONFIG)")
	// The commands in this loop take keys or prefixes as arguments.
	for _, command := range []*cobra.Command{newPut(), newGet(), newStat(), newWait(), newLs(), newRm(), newPolicy(), newRefresh(), newFlush(), newVersions()} {
		refuseURLs(command)
		root.AddCommand(command)
	}
	root.AddCommand(newServe(), newCp(), newStatus(), newBackup(), newRestore(), newDrain(), newRemove(), newReplicas(), newProtocol(),
		newAcceptLoss(), newSecrets(), newToken(), newProxy(), newDoctor(), newBench(), newDemo(), newVersion())
	return root
}
