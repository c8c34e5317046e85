// Command rdram runs a remotedram node, and reads and writes one.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/internal/base/version"
	"github.com/remotedram/remotedram/internal/transport/ucx"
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

func run(ctx context.Context) int {
	command, err := newRoot().ExecuteContextC(ctx)
	if err == nil {
		return 0
	} else if errors.Is(err, errShown) {
		return exitFailed
	}
	if ctx.Err() != nil && errors.Is(err, context.Canceled) && !errors.Is(err, kvstore.ErrOutcomeUnknown) {
		err = failure{errors.New("interrupted")}
	}
	fmt.Fprintln(os.Stderr, "rdram:", escapeControls(err.Error()))
	switch {
	case !errors.As(err, new(failure)) || errors.As(err, new(usageError)):
		fmt.Fprintf(os.Stderr, "Run '%s --help' for usage.\n", command.CommandPath())
		return exitUsage
	case errors.Is(err, kvstore.ErrNotFound):
		return exitNotFound
	default:
		return exitFailed
	}
}

// errShown is a failure that the output has explained.
var errShown = errors.New("see the output")

// failure is an error from a command's work. Every other error is cobra's, about the command line.
type failure struct{ error }

func (f failure) Unwrap() error { return f.error }

// usageError is a mistake in the command line that only the command can see.
type usageError struct{ error }

// action adapts a command's work to cobra.
func action(work func(ctx context.Context, args []string) error) func(*cobra.Command, []string) error {
	return func(command *cobra.Command, args []string) error {
		if err := work(command.Context(), args); err != nil {
			return failure{err}
		}
		return nil
	}
}

func newRoot() *cobra.Command {
	root := &cobra.Command{
		Use:   "rdram",
		Short: "A key-value store in remote DRAM",
		Long: "A key-value store in remote DRAM, read and written by RDMA or shared memory.\n\n" +
			"Each flag can also come from --config, or from a variable: --memory of serve is RDRAM_MEMORY, --addr is\n" +
			"RDRAM_ADDR, and any flag is RDRAM_COMMAND_FLAG. A token is RDRAM_TOKEN, and never a flag.\n\n" +
			"Exit codes: 0 done, 1 failed, 2 wrong usage, 3 key not found.",
		Version:           version.String(),
		SilenceErrors:     true,
		SilenceUsage:      true,
		PersistentPreRunE: func(command *cobra.Command, _ []string) error { return applySettings(command) },
	}
	root.PersistentFlags().String("config", os.Getenv("RDRAM_CONFIG"), "a YAML file of flags' values (RDRAM_CONFIG)")
	for _, command := range []*cobra.Command{newPut(), newGet(), newStat(), newWait(), newLs(), newRm(), newPolicy()} {
		refuseURLs(command)
		root.AddCommand(command)
	}
	root.AddCommand(newServe(), newCp(), newStatus(), newFlush(), newBackup(), newRestore(), newDrain(), newRemove(), newReplicas(),
		newAcceptLoss(), newSecrets(), newToken(), newProxy(), newDoctor(), newBench(), newDemo(), newVersion())
	return root
}

func newVersion() *cobra.Command {
	return &cobra.Command{
		Use:   "version",
		Short: "Print the versions of rdram and UCX",
		Args:  cobra.NoArgs,
		RunE: action(func(context.Context, []string) error {
			library := "without UCX"
			if ucx.Built {
				library = "UCX " + ucx.Version()
			}
			_, err := fmt.Printf("rdram %s (%s, %s)\n", version.String(), library, runtime.Version())
			return err
		}),
	}
}
