package main

import (
	"context"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/kvstore"
)

func newWait() *cobra.Command {
	var seen kvstore.Generation
	var asJSON bool
	command := &cobra.Command{
		Use:   "wait KEY",
		Short: "Wait until a key exists or changes, and print its generation",
		Long: "Wait until a key exists, or with --changed-from until it has another generation, and print that.\n" +
			"It exits with 3 if the change is that the key is gone, and with 1 at --timeout.",
		Example: "  rdram wait run7/done --timeout 1h\n  generation=$(rdram wait config --changed-from \"$generation\")",
		Args:    cobra.ExactArgs(1),
	}
	conn := connectionFlags(command)
	flagOf(command, &seen, func(text string) (kvstore.Generation, error) {
		if strings.TrimSpace(text) == "" {
			return kvstore.Generation{}, nil
		}
		return parseGeneration(text)
	}, "changed-from", "hex", "", "the generation that you have seen, as this command or stat prints it; empty for no value")
	command.Flags().BoolVar(&asJSON, "json", false, "print JSON, as stat does")
	command.ValidArgsFunction = conn.completeKey
	command.RunE = action(func(ctx context.Context, args []string) error {
		return conn.with(ctx, func(ctx context.Context, store *client.Client) error {
			info, err := store.Wait(ctx, args[0], seen)
			if err != nil {
				return about("wait for", args[0], err)
			} else if asJSON {
				return printEntryJSON(os.Stdout, kvstore.Entry{Key: args[0], Info: info})
			}
			_, err = fmt.Println(info.Generation)
			return err
		})
	})
	return command
}
