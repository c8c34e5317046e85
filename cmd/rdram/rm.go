package main

import (
	"context"
	"errors"
	"slices"

	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/kvstore"
)

func newRm() *cobra.Command {
	var condition kvstore.WriteOption
	var prefix, all bool
	command := &cobra.Command{
		Use:     "rm KEY...",
		Short:   "Delete keys; a missing key is no error",
		Example: "  rdram rm run7/weights\n  rdram rm --prefix run7/",
		Args: func(command *cobra.Command, args []string) error {
			switch {
			case all:
				return cobra.NoArgs(command, args)
			case prefix && slices.Contains(args, ""):
				return errors.New("an empty prefix would delete every key; use --all for that")
			default:
				return cobra.MinimumNArgs(1)(command, args)
			}
		},
	}
	conn := connectionFlags(command)
	generationFlag(command, &condition, kvstore.IfGeneration)
	command.Flags().BoolVar(&prefix, "prefix", false, "delete every key that starts with KEY")
	command.Flags().BoolVar(&all, "all", false, "delete every key")
	command.MarkFlagsMutuallyExclusive("prefix", "all", "if-generation")
	command.ValidArgsFunction = func(command *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
		return conn.completeKey(command, nil, typed)
	}
	command.RunE = action(func(ctx context.Context, keys []string) error {
		return conn.with(ctx, func(ctx context.Context, store *client.Client) (err error) {
			if all {
				return store.DeleteRange(ctx, "", "")
			}
			for _, key := range keys {
				if prefix {
					err = store.DeleteRange(ctx, key, kvstore.PrefixEnd(key))
				} else {
					err = store.Delete(ctx, key, condition)
				}
				if err != nil {
					return about("rm", key, err)
				}
			}
			return nil
		})
	})
	return command
}
